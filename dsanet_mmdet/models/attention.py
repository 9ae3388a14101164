"""Registers the attention modules. A custom type is built from `channels` and called with `(x, extents)`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from mmdet.registry import MODELS
from torch import nn

from dsanet_mmdet.layers.attention import SelfAttention, SpatialGate

MODELS.register_module('DSASelfAttention', module=SelfAttention)
MODELS.register_module('DSASpatialGate', module=SpatialGate)


def build_attention(cfg: dict | None, channels: int, tasks: Iterable[str]) -> nn.ModuleDict:
    """Return a module of `cfg` with `channels` for each of `tasks`. The default type is `SelfAttention`."""
    cfg = {'type': 'DSASelfAttention', **(cfg or {}), 'channels': channels}
    return nn.ModuleDict({task: MODELS.build(cfg) for task in tasks})


class Placement(NamedTuple):
    """Where a self-attention module sits in a detector."""

    module: SelfAttention
    task: str  # 'cls', 'reg' or 'shared'
    stride: int | None  # Of its level. None if it serves several, or the head does not say.
    name: str  # Such as 'P4_cls'

    @property
    def learns_gamma(self) -> bool:
        return isinstance(self.module.gamma, nn.Parameter)


def find_attention_modules(detector: nn.Module) -> list[Placement]:
    """Return every `SelfAttention` in `detector`, with its task and level."""
    heads: list[Any] = [getattr(detector, name, None) for name in ('bbox_head', 'rpn_head')]
    strides = next((head.prior_generator.strides for head in heads if hasattr(head, 'prior_generator')), ())
    placements = []
    for path, module in detector.named_modules():
        if isinstance(module, SelfAttention):
            level, task = path.split('.')[-2:]
            stride = round(strides[int(level)][0]) if level.isdigit() and int(level) < len(strides) else None
            where = f'P{round(math.log2(stride))}' if stride else f'level{level}' if level.isdigit() else 'head'
            placements.append(Placement(module, task, stride, f'{where}_{task}'))
    return placements
