"""Any model of the `timm` library as a backbone."""

import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from dsanet_mmdet.compat.hub_weights import DEFAULT_FILE, SCHEME, HubFile
from dsanet_mmdet.errors import UserError, suggest_nearest

MODEL_NAME = re.compile(r'\w+(\.[\w-]+)*')  # With a colon in it, timm would fetch a config from elsewhere.
HUB = 'hf://timm/'
TOKEN_STRIDE = 16


def import_timm() -> ModuleType:
    """Return the optional `timm` module, or raise an error that says how to install it."""
    try:
        import timm
    except ImportError as error:
        raise UserError('This backbone needs timm: pip install timm') from error
    return timm


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Gives one feature map for each stride. A plain vision transformer has just one, so a pyramid is made of it.

    Args:
        model_name: timm's name, such as 'resnet50.a1_in1k'.
        strides: Those of the maps.
        norm_eval: Keeps the statistics of batch norms as they were pretrained.
        init_cfg: Its `checkpoint` is `hf://timm/NAME`, or a copy of that model's file.
    """

    def __init__(
        self,
        model_name: str,
        strides: Sequence[int] = (8, 16, 32),
        norm_eval: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.model_name, self.norm_eval = model_name, norm_eval
        reductions = _get_stage_strides(model_name)
        self.patch = reductions[0] if len(set(reductions)) == 1 else None
        if self.patch:
            self.options: dict[str, Any] = dict(out_indices=[-1], dynamic_img_size=True)
        elif missing := set(strides).difference(reductions):
            raise UserError(f'timm/{model_name} has no features at a stride of {min(missing)}. Choose another model.')
        else:
            last_at = {stride: index for index, stride in enumerate(reductions)}
            self.options = dict(out_indices=[last_at[stride] for stride in strides])
            self.options |= {'strict_img_size': False} if model_name.startswith('swin') else {}
        self.model = self._create_model()
        widths = self.model.feature_info.channels()
        self.pyramid = nn.ModuleList(_build_resampler(widths[0], stride) for stride in strides) if self.patch else None
        self.out_channels: list[int] = widths * len(strides) if self.patch else widths

    def init_weights(self) -> None:
        if source := (self.init_cfg or {}).get('checkpoint'):
            # timm knows how the names in its files differ from those of a model that only gives features.
            if source.startswith(SCHEME):
                filename = self.model.pretrained_cfg.get('hf_hub_filename') or DEFAULT_FILE
                source = str(HubFile.parse(source, filename).download())
            overlay = dict(file=source, custom_load=source.endswith('.npz'))
            pretrained = self._create_model(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
            self.load_state_dict({**self.state_dict(), **{f'model.{key}': value for key, value in pretrained.items()}})

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return (B, C, H / s, W / s) for each stride s. H and W of `x` (B, 3, H, W) are multiples of 32."""
        if self.patch and self.patch != TOKEN_STRIDE:
            x = F.interpolate(x, [side // TOKEN_STRIDE * self.patch for side in x.shape[-2:]], mode='bilinear')
        maps = self.model(x)
        if self.pyramid is not None:
            return tuple(resample(maps[0]) for resample in self.pyramid)
        is_channels_last = getattr(self.model, 'output_fmt', None) == 'NHWC'
        return tuple(feature.permute(0, 3, 1, 2) if is_channels_last else feature for feature in maps)

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        for module in self.modules() if self.norm_eval else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def _create_model(self, **options: Any) -> Any:
        return import_timm().create_model(self.model_name, features_only=True, **self.options, **options)


def _get_stage_strides(name: str) -> list[int]:
    """Return the stride of each stage of the timm model `name`."""
    timm = import_timm()
    if not MODEL_NAME.fullmatch(name) or not timm.is_model(name):
        raise UserError(f'timm has no model {name!r}. The nearest name is {suggest_nearest(name, timm.list_models())}.')
    try:
        with torch.device('meta'):
            return [stage['reduction'] for stage in timm.create_model(name, features_only=True).feature_info.info]
    except RuntimeError as error:
        raise UserError(f'timm/{name} cannot give feature maps ({error}). Choose another model.') from error


def _build_resampler(width: int, stride: int) -> nn.Module:
    """Return a layer that resamples tokens of `width` channels to `stride`, as in ViTDet (arXiv 2203.16527)."""
    if stride < TOKEN_STRIDE:
        return nn.ConvTranspose2d(width, width, TOKEN_STRIDE // stride, TOKEN_STRIDE // stride)
    return nn.MaxPool2d(stride // TOKEN_STRIDE)
