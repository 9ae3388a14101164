"""The checkpoint format: mmengine's layout, with only tensors and plain values in it, and `meta['dsanet']`."""

import pickle
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from mmengine.runner import CheckpointLoader

from dsanet_mmdet import __version__
from dsanet_mmdet.data.preprocessing import PreprocessingConfig
from dsanet_mmdet.errors import UserError, suggest_nearest
from dsanet_mmdet.runs.downloads import load_safely
from dsanet_mmdet.runs.record import ModelRecord
from dsanet_mmdet.runs.shared import read_shared_meta
from dsanet_mmdet.runs.zoo import load_zoo_index

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    source: str
    content: dict  # It always has a 'state_dict' and a 'meta'.
    record: ModelRecord | None = None  # A stock checkpoint has none.
    conditions: dict[str, Any] = field(default_factory=dict)  # What must stay the same to resume it

    @property
    def classes(self) -> list[str]:
        """The class names, or an empty list if the file has none."""
        meta = self.content['meta']
        stock = (meta.get('dataset_meta') or {}).get('classes') or meta.get('CLASSES')
        return list(self.record.classes if self.record else stock or ())


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Read the file or URL `source`, in any released format or mmengine's, without running code from it."""
    if '://' not in (source := str(source)) and not Path(source).expanduser().is_file():
        cause = 'is a directory without a run. Name a checkpoint' if Path(source).is_dir() else 'does not exist'
        if not Path(source).exists() and re.fullmatch(r'[\w-]+_[\w-]+', source) and load_zoo_index():
            cause += f", and the nearest name in mmdet's model zoo is {suggest_nearest(source, load_zoo_index())}"
        raise UserError(f'The checkpoint {source} {cause}.')
    try:
        with load_safely():
            content = CheckpointLoader.load_checkpoint(source, map_location='cpu', logger='silent')
    except UserError:
        raise
    except Exception as error:  # A damaged file can fail anywhere in the unpickler.
        raise UserError(_explain_read_error(source, error)) from error
    content = content if isinstance(content, dict) and 'state_dict' in content else {'state_dict': content}
    weights, meta = content['state_dict'], content.setdefault('meta', {})
    if not isinstance(weights, dict) or not any(isinstance(value, torch.Tensor) for value in weights.values()):
        raise UserError(f'{source} holds no model weights. Pass a checkpoint such as epoch_12.pth.')
    meta.update(read_shared_meta(source))
    meta.pop('config', None)  # `Runner.resume` would execute it.
    if 'dsanet' not in meta:
        return Checkpoint(source, content)
    try:
        ours = _migrate_format_1(meta['dsanet']) if meta['dsanet']['format_version'] == 1 else meta['dsanet']
        if (version := ours['format_version']) != FORMAT_VERSION:
            raise UserError(
                f'{source} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.'
            )
        record = ModelRecord(**{**ours['record'], 'viewing': PreprocessingConfig(**ours['record'].get('viewing', {}))})
        return Checkpoint(source, content, record, ours['conditions'])
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The model's record in {source} is damaged ({error}). Copy it again.") from error


def build_checkpoint_entry(record: ModelRecord, conditions: dict[str, Any]) -> dict:
    """Return the value of `meta['dsanet']`, for a model's `record` and the resume `conditions`."""
    versions = {'format_version': FORMAT_VERSION, 'package_version': __version__}
    return convert_to_primitives({**versions, 'record': asdict(record), 'conditions': conditions})


def convert_to_primitives(value: Any, without_directories: bool = False) -> Any:
    """Return a copy of `value` made of tensors and built-in types. `without_directories` shortens absolute paths."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.detach().to('cpu', copy=True) if isinstance(value, torch.Tensor) else value.tolist()
    if isinstance(value, str | PurePath):
        return PurePath(value).name if without_directories and PurePath(value).is_absolute() else str(value)
    if isinstance(value, Mapping):
        return {
            convert_to_primitives(key): convert_to_primitives(item, without_directories and key != 'classes')
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(
            convert_to_primitives(item, without_directories) for item in value
        )
    # Pure-Python configs hold classes instead of their names.
    return value if isinstance(value, bool | int | float) else getattr(value, '__name__', None)


def _explain_read_error(source: str, error: Exception) -> str:
    refused = re.search(r"GLOBAL (\S+)|(getattr\(.*\))|but got <class '(.*)'>", str(error))
    if refused and isinstance(error, pickle.UnpicklingError | ValueError):
        return (
            f'{source} holds code or Python objects ({refused[refused.lastindex or 0]}), and only tensors and plain '
            'values are read. If you trust the file, save its state_dict alone and pass that.'
        )
    if '://' in source:
        return f'{source} did not deliver a whole checkpoint ({error}). Try again, or download it and pass the file.'
    return f'{source} is truncated, damaged or not a checkpoint. Copy it again, or use an earlier epoch.'


def _migrate_format_1(old: dict) -> dict:
    classes = tuple(old['classes'] or ())
    record = {name: old[name] for name in ('scope', 'model', 'test_pipeline', 'score_threshold')}
    record |= {'classes': classes, 'category_ids': tuple(old['category_ids'] or range(len(classes)))}
    return {'format_version': 2, 'record': record, 'conditions': {'iterations an epoch': old['epoch_length']}}
