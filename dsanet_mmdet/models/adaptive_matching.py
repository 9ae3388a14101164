"""Adaptive training sample selection (ATSS, arXiv 1912.02424) for a whole batch, in a RetinaNet head.

G is the number of boxes in the batch, S the number of anchor shapes over all levels, and K `topk`.
"""

from typing import Any, NoReturn

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.anchor_matching import AnchorGrid, Matches, reduce_groups


@TASK_UTILS.register_module()
class AdaptiveAssigner:
    """A box takes those of its nearest anchors whose IoU is a standard deviation above their mean.

    As in mmdet's `ATSSAssigner`, they must be centred inside the box. That leaves tiny and thin boxes with none,
    so here a box counts as at least one cell wide and high, and its best anchor always passes.

    Args:
        topk: The number of nearest anchors of each shape on each level.
    """

    def __init__(self, topk: int = 9) -> None:
        self.topk = topk

    def assign(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error, because mmdet's per-image interface is not supported."""
        raise UserError(
            'AdaptiveAssigner needs FastRetinaHead or ConfRetinaHead, with FocalLoss, PseudoSampler, allowed_border=-1 '
            'and an L1, SmoothL1, IoU, GIoU or DIoU loss. For anything else, choose another train_cfg.assigner.'
        )

    def match(self, grid: AnchorGrid, boxes: Tensor, image_of_box: Tensor, image_sizes: Tensor) -> Matches:
        """Assign anchors to `boxes` (G, 4). The arguments and the result are those of `match_anchors`."""
        matches = grid.initialize_matches(image_sizes)
        if len(boxes) == 0:
            return Matches(matches, 0)
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        nearest, exists = self._find_nearest_anchors(grid, centres, image_sizes[image_of_box])
        anchors = grid.anchors[nearest]
        iou = bbox_overlaps(boxes[:, None, None].expand_as(anchors), anchors, is_aligned=True) * exists

        count = exists.sum((1, 2), keepdim=True)
        mean = iou.sum((1, 2), keepdim=True) / count
        variance = ((iou - mean) * exists).square().sum((1, 2), keepdim=True) / (count - 1).clamp(min=1)
        fits_well = iou >= torch.minimum(mean + variance.sqrt(), iou.amax((1, 2), keepdim=True))
        offsets = (anchors[..., :2] + anchors[..., 2:]) / 2 - centres[:, None, None]
        reach = torch.maximum(sizes[:, None], grid.strides)[:, :, None] / 2
        chosen = (exists & fits_well & (offsets.abs() <= reach).all(-1)).nonzero(as_tuple=True)

        # An anchor that several boxes chose goes to the one that it overlaps most, and then to the first.
        box, iou = chosen[0], iou[chosen]
        slot = image_of_box[box] * len(grid.anchors) + nearest[chosen]
        contenders = torch.where(iou == reduce_groups(iou, slot, matches.numel(), 'amax'), box, len(boxes))
        matches.view(-1)[slot] = reduce_groups(contenders, slot, matches.numel(), 'amin')
        return Matches(matches, len(slot))

    def _find_nearest_anchors(self, grid: AnchorGrid, centres: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return anchor indices (G, S, K) and their validity mask. A coarse level can have fewer than K cells."""
        cells = grid.count_valid_cells(image_sizes)
        position = (centres[:, None] - (grid.shapes[:, :2] + grid.shapes[:, 2:]) / 2) / grid.strides
        # The K nearest cells lie among the K nearest columns and the K nearest rows.
        first = torch.minimum((position - self.topk / 2).ceil(), cells - self.topk).clamp(min=0)
        lines = first[..., None] + torch.arange(self.topk, device=centres.device)  # (G, S, 2, K)
        squares = ((lines - position[..., None]) * grid.strides[..., None]).square()
        squares = squares.masked_fill(lines >= cells[..., None], torch.inf)
        distances, picked = _sum_pairs(squares).topk(self.topk, largest=False)
        indices = grid.first_index[:, None] + _sum_pairs(lines.long() * grid.index_steps[..., None]).gather(2, picked)
        exists = distances.isfinite()
        return indices * exists, exists


def _sum_pairs(values: Tensor) -> Tensor:
    """Return the sums (G, S, K · K) over all pairs of the column and row `values` (G, S, 2, K)."""
    return (values[:, :, 0, None, :] + values[:, :, 1, :, None]).flatten(2)
