"""Counts a model's parameters and arithmetic."""

from typing import Any, NamedTuple

import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dsanet_mmdet.errors import translate_config_errors


class Complexity(NamedTuple):
    parameters: int
    multiply_adds: int  # What OpenMMLab and both papers call FLOPs


def measure_complexity(cfg: Config, height: int, width: int) -> Complexity:
    """Count the parameters of the model in `cfg`, and its multiply-adds for one image of `height` × `width`.

    That covers convolutions and matrix products, but not a RoI head.

    The model really runs, on the CPU, because DINO and others select features by their values.
    """
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')), translate_config_errors('model'):
        model = MODELS.build(cfg.model).eval().requires_grad_(False)
    image, size = torch.zeros(1, 3, height, width), (height, width)
    samples = [DetDataSample(metainfo=dict(img_shape=size, pad_shape=size, batch_input_shape=size))]
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.torchvision.deform_conv2d: _count_deform_conv})
    with counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():  # The counter omits the CPU's fused attention.
        if hasattr(model, 'roi_head'):
            features = model.extract_feat(image)
            if model.with_rpn:
                model.rpn_head.predict(features, samples, rescale=False)
        else:
            model(image, samples if isinstance(model, BaseDetector) else None, mode='tensor')
    return Complexity(sum(weight.numel() for weight in model.parameters()), counter.get_total_flops() // 2)


def _count_deform_conv(input_shape: torch.Size, weight_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * out_shape.numel() * weight_shape[1:].numel()
