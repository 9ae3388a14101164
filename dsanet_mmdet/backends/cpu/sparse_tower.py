"""Runs the box tower only at the cells where its output is read. The results are the same."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsanet_mmdet.models.head_outputs import UNFILLED, HeadOutputs
from dsanet_mmdet.models.retina_head import FastRetinaHead, run_tower
from dsanet_mmdet.models.towers import split_task_features

# If a layer is needed at a larger fraction of the cells, running it densely is faster.
MAX_SPARSE_FRACTION = {torch.float32: 0.3, torch.bfloat16: 0.45}
ROW_MULTIPLE = 32  # oneDNN compiles a kernel for each number of rows.
PADDING_INDEX = -1


def run_sparse_box_tower(head: FastRetinaHead, features: Sequence) -> HeadOutputs:
    """A `TowerRunner` that runs the classification tower densely, and defers the box tower."""
    class_features, box_features = split_task_features(features)
    tower_outputs = (run_tower(head.cls_convs, level) for level in class_features)
    by_level = [[predictor(output) for predictor in head.get_class_predictors()] for output in tower_outputs]
    class_logits, *score_factors = map(list, zip(*by_level, strict=True))
    width = head.bbox_coder.encode_size
    box_deltas = [SparseTowerOutput(level, head.reg_convs, head.retina_reg, width) for level in box_features]
    return HeadOutputs(class_logits, box_deltas, tuple(level.shape[2:] for level in class_features), *score_factors)


class SparseTowerOutput:
    """The `AnchorValues` of `predictor(tower(x))`, for x (B, C, H, W), with `width` values for each anchor.

    Each layer of `tower` is a 3×3 convolution and a ReLU.
    """

    def __init__(self, x: Tensor, tower: Sequence[Any], predictor: nn.Conv2d, width: int) -> None:
        self.x, self.convs, self.width = x, [*(layer.conv for layer in tower), predictor], width
        self.anchors_per_cell = predictor.out_channels // width

    def select_rows(self, rows: Tensor) -> Tensor:
        with torch.autocast('cpu', torch.bfloat16, enabled=self.x.dtype == torch.bfloat16):
            outputs = self._compute_cells(rows // self.anchors_per_cell)
        return outputs.view(-1, self.anchors_per_cell, self.width)[
            torch.arange(len(rows)), rows % self.anchors_per_cell
        ]

    def select_candidates(self, anchor_indices: Tensor, scores: Tensor) -> Tensor:
        values, (images, slots) = (
            scores.new_zeros(*scores.shape, self.width),
            (scores > UNFILLED).nonzero(as_tuple=True),
        )
        if len(images):
            anchors_per_image = self.x[0, 0].numel() * self.anchors_per_cell
            values[images, slots] = self.select_rows(images * anchors_per_image + anchor_indices[images, slots]).float()
        return values

    def _compute_cells(self, cells: Tensor) -> Tensor:
        """Return the outputs (P, K) at the P indices `cells` into the B · H · W cells."""
        needed_cells, output_order = cells.unique(return_inverse=True)
        windows: list[
            tuple[Tensor, int]
        ] = []  # For each sparse layer from the last: its inputs' rows, its output count
        max_cell_count = MAX_SPARSE_FRACTION[self.x.dtype] * self.x[:, 0].numel()
        while len(windows) < len(self.convs) and (len(needed_cells) <= max_cell_count or not windows):
            row_padding = (0, 0, 1, ROW_MULTIPLE - len(needed_cells) % ROW_MULTIPLE)
            neighbours = F.pad(self._find_neighbours(needed_cells), row_padding, value=PADDING_INDEX)
            input_cells, input_rows = neighbours.unique(return_inverse=True)  # PADDING_INDEX comes first.
            windows.append((input_rows[1:], len(needed_cells)))
            needed_cells = input_cells[1:]
        x, dense_count = self.x, len(self.convs) - len(windows)
        for conv in self.convs[:dense_count]:
            x = conv(x).relu_()
        rows = _flatten_cells(x).index_select(0, needed_cells)
        for conv, (input_rows, output_count) in zip(self.convs[dense_count:], reversed(windows), strict=True):
            patches = F.pad(rows, (0, 0, 1, 0)).index_select(0, input_rows.flatten())
            # As a batch of 1×1 convolutions, because `linear` would use MKL, which runs at half speed on AMD's CPUs.
            patches = patches.view(ROW_MULTIPLE, -1, 1, 9 * rows.shape[1]).permute(0, 3, 1, 2)
            weight = conv.weight.permute(0, 2, 3, 1).flatten(1)[..., None, None]
            rows = _flatten_cells(F.conv2d(patches, weight, conv.bias))[:output_count]
            rows = rows if conv is self.convs[-1] else rows.relu()
        return rows.index_select(0, output_order)

    def _find_neighbours(self, cells: Tensor) -> Tensor:
        """Return the (P, 9) cells around `cells`, in the order of a kernel's taps."""
        height, width = self.x.shape[2:]
        row_offsets, column_offsets = torch.arange(9) // 3 - 1, torch.arange(9) % 3 - 1
        rows, columns = (cells // width % height)[:, None] + row_offsets, (cells % width)[:, None] + column_offsets
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return torch.where(is_inside, cells[:, None] + row_offsets * width + column_offsets, PADDING_INDEX)


def _flatten_cells(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])
