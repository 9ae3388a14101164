"""`--backbone` and `--pretrained`."""

import torch
from mmengine.config import Config

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.timm_backbone import HUB, TimmBackbone, import_timm
from dsanet_mmdet.nested import get_type_name, iter_sections

STAGE_STRIDES = (4, 8, 16, 32)
TRANSFORMER_LR = 3e-5  # A higher rate destroys the pretrained features.


def use_timm(cfg: Config, name: str) -> None:
    """Replace the backbone of `cfg` with the timm model `name`, and adapt the neck and the input normalisation."""
    if not name.startswith('timm/'):
        raise UserError(f'--backbone takes timm/NAME, such as timm/resnet50.a1_in1k. Got {name}.')
    name, old = name.removeprefix('timm/'), cfg.model.get('backbone') or {}
    necks = (neck for neck in iter_sections(cfg.model.get('neck')) if isinstance(neck.get('in_channels'), list | tuple))
    if (neck := next(necks, None)) is None or 'proposer' in cfg.model:
        raise UserError('--backbone needs a config with a feature pyramid, and without DETR. Leave the config out.')
    strides = STAGE_STRIDES[-len(neck['in_channels']) :][neck.get('start_level', 0) :]
    strides = old['strides'] if get_type_name(old) == TimmBackbone.__name__ else strides
    with torch.device('meta'):
        backbone = TimmBackbone(name, strides)
        _refuse_unless_any_size(backbone)
    if not (weights := import_timm().get_pretrained_cfg(name)):
        raise UserError(f'timm has no pretrained weights for {name}. Choose another model.')
    cfg.model.backbone = dict(
        type=TimmBackbone.__name__,
        model_name=name,
        strides=strides,
        norm_eval=old.get('norm_eval', False),
        init_cfg=dict(type='Pretrained', checkpoint=f'{HUB}{name.partition(".")[0]}.{weights.tag}'.rstrip('.')),
    )
    neck.update({'in_channels': backbone.out_channels} | ({'start_level': 0} if 'start_level' in neck else {}))
    mean, std = ([round(255 * value, 3) for value in values] for values in (weights.mean, weights.std))
    cfg.model.data_preprocessor.update(mean=mean, std=std, bgr_to_rgb=True, pad_size_divisor=32)
    if backbone.patch and 'adam' in get_type_name(optimizer := cfg.optim_wrapper.optimizer).lower():
        keys = cfg.optim_wrapper.setdefault('paramwise_cfg', {}).setdefault('custom_keys', {})
        keys.setdefault('backbone.model', dict(lr_mult=min(TRANSFORMER_LR / optimizer.lr, 1)))
        keys.setdefault('backbone.pyramid', dict(lr_mult=1))


def use_weights(cfg: Config, source: str) -> None:
    """Initialize the backbone of `cfg` from `source`, which is a file, a URL or 'none'."""
    for part in filter(None, (cfg.model.backbone, cfg.model.get('proposer'))):
        part.init_cfg = None if source == 'none' else dict(type='Pretrained', checkpoint=source)
    if source == 'none':
        # Random weights must not be frozen, nor statistics that were never gathered.
        unfrozen = dict(frozen_stages=-1, norm_eval=False)
        cfg.model.backbone.update({name: value for name, value in unfrozen.items() if name in cfg.model.backbone})


def _refuse_unless_any_size(backbone: TimmBackbone) -> None:
    try:
        backbone.eval()(torch.empty(1, 3, 288, 352))
    except (AssertionError, RuntimeError) as error:
        raise UserError(f'timm/{backbone.model_name} cannot take images of any size ({error}).') from error
