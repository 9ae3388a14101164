"""`MaxIoUAssigner`'s result for a whole batch, without the boxes × anchors IoU matrix.

Only two kinds of pair decide an assignment: those above the negative threshold, and each box's best. The
anchors of one shape lie on a grid, so those that reach a given IoU with a box fit in a rectangle of cells
that has a closed form. The IoUs inside these rectangles come from mmdet's own function, so ties fall as
they do there. G is the number of boxes in the batch, and S the number of anchor shapes over all levels.
"""

from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import AnchorGenerator, BboxOverlaps2D, MaxIoUAssigner
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

BACKGROUND, IGNORED = -1, -2
# The rectangles are widened by more than any rounding error.
IOU_SLACK, PIXEL_SLACK = 0.999, 0.01


class AnchorGrid(NamedTuple):
    """The anchors of one batch shape. Pairs of numbers are (x, y)."""

    anchors: Tensor  # (A, 4)
    origins: Tensor  # (A, 2): the corner of each anchor's cell, in pixels
    level_sizes: list[int]  # Anchors on each level
    shapes: Tensor  # (S, 4): the anchors of each level's first cell
    strides: Tensor  # (S, 2)
    cells: Tensor  # (S, 2): the size of the shape's level
    first_index: Tensor  # (S,): into `anchors`
    index_steps: Tensor  # (S, 2): how that index grows with the cell

    @classmethod
    def build(cls, generator: AnchorGenerator, map_sizes: tuple, device: torch.device) -> 'AnchorGrid':
        """Return the anchors of `generator` on `device`, for levels of `map_sizes` (height, width)."""
        levels = generator.grid_priors(map_sizes, device=device)
        table, origins, start = [], [], 0
        for level, (height, width), stride, count in zip(
            levels, map_sizes, generator.strides, generator.num_base_priors, strict=True
        ):
            table += [(*stride, width, height, start + shape, count, count * width) for shape in range(count)]
            origins.append((level.view(-1, count, 4)[..., :2] - level[:count, :2]).flatten(0, 1).round())
            start += len(level)
        strides, cells, first_index, index_steps = torch.tensor(table, device=device).split([2, 2, 1, 2], dim=1)
        anchors, first_index = torch.cat(levels), first_index[:, 0]
        level_sizes = [len(level) for level in levels]
        return cls(
            anchors, torch.cat(origins), level_sizes, anchors[first_index], strides, cells, first_index, index_steps
        )

    def initialize_matches(self, image_sizes: Tensor) -> Tensor:
        """Return (B, A): BACKGROUND for anchors inside the padded `image_sizes` (B, 2), and IGNORED elsewhere."""
        inside = (self.origins[:, 0] < image_sizes[:, :1]) & (self.origins[:, 1] < image_sizes[:, 1:])
        return torch.where(inside, BACKGROUND, IGNORED)

    def count_valid_cells(self, image_sizes: Tensor) -> Tensor:
        """Return the column and row counts (N, S, 2) of each shape's level inside `image_sizes` (N, 2)."""
        return torch.minimum((image_sizes[:, None] / self.strides).ceil(), self.cells)


class Matches(NamedTuple):
    boxes: Tensor  # (B, A): for each anchor, the index of its box, BACKGROUND or IGNORED
    max_positive_count: int  # At least the number of anchors with a box


def is_plain_max_iou(assigner: Any) -> bool:
    """Return whether `match_anchors` reproduces the result of `assigner`."""
    return (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.neg_iou_thr > 0
        and assigner.gt_max_assign_all
        and assigner.ignore_iof_thr <= 0
        and assigner.perm_repeat_gt_cfg is None
    )


def match_anchors(
    grid: AnchorGrid, boxes: Tensor, image_of_box: Tensor, image_sizes: Tensor, rule: MaxIoUAssigner
) -> Matches:
    """Return the box that `rule` assigns to each anchor of `grid`.

    Args:
        boxes: (G, 4), those of all images in turn.
        image_of_box: (G,).
        image_sizes: (B, 2) padded widths and heights. Anchors beyond them are ignored.
    """
    matches = grid.initialize_matches(image_sizes)
    if len(boxes) == 0:
        return Matches(matches, 0)
    box, anchor = _find_candidate_pairs(grid, boxes, image_sizes[image_of_box], min(rule.neg_iou_thr, rule.pos_iou_thr))
    iou = bbox_overlaps(boxes[box], grid.anchors[anchor], is_aligned=True)
    slot = image_of_box[box] * len(grid.anchors) + anchor

    anchor_best = reduce_groups(iou, slot, matches.numel(), 'amax')
    # Among equal IoUs the first box wins the anchor, but the last box wins a low-quality match.
    winner = reduce_groups(torch.where(iou == anchor_best, box, len(boxes)), slot, matches.numel(), 'amin')
    unmatched = torch.where(anchor_best < rule.neg_iou_thr, BACKGROUND, IGNORED)
    match = torch.where(anchor_best >= rule.pos_iou_thr, winner, unmatched)
    if rule.match_low_quality:
        is_box_best = (iou == reduce_groups(iou, box, len(boxes), 'amax')) & (iou >= rule.min_pos_iou)
        claimant = reduce_groups(torch.where(is_box_best, box, -1), slot, matches.numel(), 'amax')
        match = torch.where(claimant >= 0, claimant, match)
    matches.view(-1)[slot] = match
    return Matches(matches, len(slot))


def reduce_groups(values: Tensor, groups: Tensor, group_count: int, how: str) -> Tensor:
    """Return, for each of `values` (N,), the reduction `how` over its entry of `groups` (N,)."""
    return values.new_empty(group_count).scatter_reduce_(0, groups, values, how, include_self=False)[groups]


def _find_candidate_pairs(
    grid: AnchorGrid, boxes: Tensor, image_sizes: Tensor, iou_floor: float
) -> tuple[Tensor, Tensor]:
    """Return the box and anchor indices of every pair that reaches `iou_floor` or has its box's highest IoU."""
    first, count = _find_candidate_cells(grid, boxes, image_sizes, iou_floor)
    pair_counts = count.prod(-1).flatten()
    rectangle = torch.repeat_interleave(pair_counts)
    within = torch.arange(len(rectangle), device=boxes.device) - (pair_counts.cumsum(0) - pair_counts)[rectangle]
    corner = (grid.first_index + (first * grid.index_steps).sum(-1)).flatten()[rectangle]
    width = count[..., 0].flatten()[rectangle]
    x_step, y_step = grid.index_steps[rectangle % len(grid.shapes)].unbind(1)
    return rectangle // len(grid.shapes), corner + within % width * x_step + within // width * y_step


def _find_candidate_cells(
    grid: AnchorGrid, boxes: Tensor, image_sizes: Tensor, iou_floor: float
) -> tuple[Tensor, Tensor]:
    """Return the first cell (G, S, 2) and the size (G, S, 2) of each box's rectangle for each shape."""
    box_low, box_high = boxes[:, None, :2], boxes[:, None, 2:]
    low, high = grid.shapes[:, :2], grid.shapes[:, 2:]
    last_cell = grid.count_valid_cells(image_sizes) - 1

    # A shape overlaps a box most in the cell that is nearest to centring it.
    centred = (box_low + box_high - low - high) / (2 * grid.strides)
    shift = torch.minimum(centred.round().clamp(min=0), last_cell) * grid.strides
    best_sides = (torch.minimum(box_high, high + shift) - torch.maximum(box_low, low + shift)).clamp(min=0)
    best_overlap = best_sides.prod(-1)
    areas = (box_high - box_low).prod(-1) + (high - low).prod(-1)
    iou = IOU_SLACK * (best_overlap / (areas - best_overlap)).amax(1, keepdim=True).clamp(max=iou_floor)

    # To reach that IoU, one side of the overlap must be this long even if the other is at its best.
    needed_overlap = iou * areas / (1 + iou)
    needed_sides = needed_overlap[..., None] / best_sides.flip(-1) - PIXEL_SLACK
    # A box that overlaps nothing ties with every anchor.
    needed_sides = torch.where(iou[..., None] > 0, needed_sides, -torch.inf)
    first = torch.minimum(((box_low + needed_sides - high) / grid.strides).ceil().clamp(min=0), last_cell + 1)
    last = torch.minimum(((box_high - needed_sides - low) / grid.strides).floor(), last_cell)
    count = (last - first + 1).clamp(min=0) * (best_overlap >= needed_overlap)[..., None]
    return first.long(), count.long()
