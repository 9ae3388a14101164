"""All that is needed, besides its weights, to use a trained model.

A record that was read from a file is untrusted data. A registry imports whatever dotted name it is given, and some
mmcv options go through `eval`. So its text must match `SAFE_TEXT`, and every type must already be registered.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, TRANSFORMS, DefaultScope, Registry

from dsanet_mmdet.compat.registry_imports import UnregisteredType, forbid_imports_by_name
from dsanet_mmdet.data.preprocessing import PreprocessingConfig
from dsanet_mmdet.errors import UserError, translate_config_errors
from dsanet_mmdet.evaluation.operating_point import Thresholds
from dsanet_mmdet.models.timm_backbone import MODEL_NAME
from dsanet_mmdet.nested import iter_sections

SCOPES = (None, 'mmdet', 'mmengine', 'mmpretrain')
SAFE_TEXT = re.compile(r'((mmdet|mmpretrain)\.)?[\w +-]*')
# They would download or read other files, and the checkpoint's own weights replace those anyway.
REMOVED_KEYS = ('init_cfg', 'pretrained', 'checkpoint_path', 'backend_args', 'file_client_args')


@dataclass(frozen=True)
class ModelRecord:
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # Each class's id in the training data
    scope: str | None
    model: dict  # Its config, with the data preprocessor
    test_pipeline: list[dict] | None
    score_threshold: float | None = None  # The one with the best F1 in validation
    viewing: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    held_out: tuple[str, ...] = ()  # Checksums of the sets of which it saw only the training part
    class_thresholds: tuple[float, ...] = ()  # Likewise from validation

    @property
    def thresholds(self) -> Thresholds | None:
        if not self.score_threshold:
            return None
        return Thresholds(self.score_threshold, self.class_thresholds or (self.score_threshold,) * len(self.classes))

    def build(self, registry: Registry, settings: dict, source: str) -> Any:
        """Build `settings`, a part of this record, with `registry`. No code from the file `source` is run."""
        settings = self._sanitize_config(settings, source)
        try:
            with (
                forbid_imports_by_name(),
                DefaultScope.overwrite_default_scope(self.scope),
                translate_config_errors(source),
            ):
                return registry.build(settings)
        except UnregisteredType as error:
            raise UserError(
                f'{source} needs the type {error.args[0]!r}, which is not registered. If it is your own, import its '
                'module first, and use the Python API.'
            ) from None

    def validate_settings(self, source: str) -> 'ModelRecord':
        """Return a record that is safe for a runner to build. `source` names the file in errors."""
        with torch.device('meta'):
            self.build(MODELS, self.model, source)
        for step in self.test_pipeline or ():
            self.build(TRANSFORMS, step, source)
        steps = [self._sanitize_config(step, source) for step in self.test_pipeline or ()]
        return replace(self, model=self._sanitize_config(self.model, source), test_pipeline=steps)

    def _sanitize_config(self, settings: dict, source: str) -> ConfigDict:
        settings = ConfigDict(settings).copy()
        for section in iter_sections(settings):
            for name in REMOVED_KEYS:
                section.pop(name, None)
            refused = [
                text
                for key, value in section.items()
                for text in _collect_strings(value)
                if not (MODEL_NAME if key == 'model_name' else SAFE_TEXT).fullmatch(text)
            ]
            refused += [key for key in section if not SAFE_TEXT.fullmatch(str(key))]
            refused += [scope for scope in (section.get('_scope_'), self.scope) if scope not in SCOPES]
            nms = [section[name] for name in ('nms', 'nms_cfg') if isinstance(section.get(name), dict)]
            refused += [kind['type'] for kind in nms if kind.get('type', 'nms') not in ('nms', 'soft_nms')]
            if refused:
                raise UserError(f'{source} is refused: its stored config has {refused[0]!r}, which could run code.')
        return settings


def _collect_strings(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for item in value for text in _collect_strings(item)]
    return [value] if isinstance(value, str) else []
