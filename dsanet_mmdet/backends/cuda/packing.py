"""Packs a pyramid's levels into one map, so that a GPU launches each convolution once and not five times."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsanet_mmdet.models.head_outputs import DenseAnchorValues, HeadOutputs
from dsanet_mmdet.models.retina_head import FastRetinaHead
from dsanet_mmdet.models.towers import split_task_features

MAX_PACKED_IMAGES = 4  # Packing adds an eighth to the arithmetic, and only a small batch is bound by launches.


def run_packed_towers(head: FastRetinaHead, features: Sequence) -> HeadOutputs:
    """A `TowerRunner` for the loss. Each output is one map (B, K, N, 1), with the N cells of all levels in turn."""
    class_features, box_features = split_task_features(features)
    if len(class_features[0]) > MAX_PACKED_IMAGES:
        return head.collect_outputs(*type(head).forward(head, features))
    level_sizes = tuple(tuple(level.shape[2:]) for level in class_features)
    layout = _create_layout(level_sizes, class_features[0].device)
    class_output = layout.run_tower(head.cls_convs, layout.pack(class_features))
    class_logits, *score_factors = (
        [layout.unpack(predictor(class_output))] for predictor in head.get_class_predictors()
    )
    box_deltas = layout.unpack(head.retina_reg(layout.run_tower(head.reg_convs, layout.pack(box_features))))
    return HeadOutputs(
        class_logits, [DenseAnchorValues(box_deltas, head.bbox_coder.encode_size)], level_sizes, *score_factors
    )


class PackedLayout(NamedTuple):
    """The finest level on top, and the others side by side below it. Gaps of zeros serve as their padding."""

    source_indices: Tensor  # (H · W,): for each packed cell, its index among the levels' N cells, or N in a gap
    packed_indices: Tensor  # (N,): the inverse
    is_gap: Tensor  # (H, W)

    def pack(self, levels: Sequence[Tensor]) -> Tensor:
        """Return the `levels` (B, C, h, w) as one map (B, C, H, W)."""
        rows = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels]
        cells = torch.cat([*rows, torch.zeros_like(rows[0][:, :1])], dim=1).index_select(1, self.source_indices)
        return cells.unflatten(1, self.is_gap.shape).permute(0, 3, 1, 2)

    def run_tower(self, tower: Sequence[Any], x: Tensor) -> Tensor:
        """Apply `tower`, whose layers are a convolution and a ReLU each, and keep the gaps of x at zero."""
        for layer in tower:
            x = layer.conv(x).masked_fill_(self.is_gap, 0).relu_()
        return x

    def unpack(self, x: Tensor) -> Tensor:
        """Return x (B, K, H, W) without its gaps, as (B, K, N, 1)."""
        cells = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.packed_indices)
        return cells[:, :, None].permute(0, 3, 1, 2)


@lru_cache(maxsize=64)
def _create_layout(level_sizes: tuple[tuple[int, int], ...], device: torch.device) -> PackedLayout:
    (finest_height, finest_width), *coarse_sizes = level_sizes
    height = finest_height + max((rows + 1 for rows, _ in coarse_sizes), default=0)
    width = max(finest_width, sum(columns + 1 for _, columns in coarse_sizes) - 1)
    grid, top, left = torch.arange(height * width).view(height, width), finest_height + 1, 0
    indices_by_level = [grid[:finest_height, :finest_width].flatten()]
    for rows, columns in coarse_sizes:
        indices_by_level.append(grid[top : top + rows, left : left + columns].flatten())
        left += columns + 1
    packed = torch.cat(indices_by_level)
    sources = torch.full((height * width,), len(packed)).index_copy_(0, packed, torch.arange(len(packed)))
    return PackedLayout(sources.to(device), packed.to(device), (sources == len(packed)).view(height, width).to(device))
