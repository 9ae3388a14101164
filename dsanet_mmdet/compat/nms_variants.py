"""Soft-NMS and NMS matching under the signatures of `mmcv._ext`. mmcv runs both on the CPU, whatever the device.

Can go with `missing_ops.py`.
"""

import numpy as np
import torch
from torch import Tensor

NAIVE, LINEAR, GAUSSIAN = range(3)  # mmcv's codes for `method`


def softnms(
    boxes: Tensor,
    scores: Tensor,
    detections: Tensor,
    *,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Soft-NMS (arXiv 1704.04503): select the best box, decay the scores of those that it overlaps, and repeat.

    Args:
        boxes: (N, 4) corners. With `offset=1`, a box is x2 - x1 + 1 wide.
        scores: (N,). A box is discarded once its score is below `min_score`.
        detections: (N, 5). Its first M rows receive the selected boxes and their decayed scores.

    Returns:
        The (M,) indices of the selected boxes, by descending decayed score.
    """
    corners, remaining_scores = _to_corner_rows(boxes, offset), scores.detach().float().numpy()
    remaining, selected, selected_scores = np.arange(len(boxes)), [], []
    while len(remaining):
        best = remaining_scores.argmax()
        selected.append(int(remaining[best]))
        selected_scores.append(float(remaining_scores[best]))
        ious = _compute_ious(corners, best)
        if method == GAUSSIAN:
            remaining_scores = remaining_scores * np.exp(-(ious**2) / sigma)
        else:
            remaining_scores = remaining_scores * (1 - (ious >= iou_threshold) * (ious if method == LINEAR else 1))
        is_kept = remaining_scores >= min_score
        is_kept[best] = False
        corners, remaining, remaining_scores = corners[:, is_kept], remaining[is_kept], remaining_scores[is_kept]
    indices = torch.tensor(selected, dtype=torch.long)
    detections[: len(indices), :4], detections[: len(indices), 4] = boxes[indices], torch.tensor(selected_scores)
    return indices


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """Group the (N, 5) boxes with scores: each group is a box that NMS keeps, then those that it suppresses."""
    remaining = detections[:, 4].argsort(descending=True).numpy()
    corners, groups = _to_corner_rows(detections[:, :4], offset=0)[:, remaining], []
    while len(remaining):
        is_matched = _compute_ious(corners, 0) >= iou_threshold
        is_matched[0] = True
        groups.append(remaining[is_matched].tolist())
        corners, remaining = corners[:, ~is_matched], remaining[~is_matched]
    return groups


def _to_corner_rows(boxes: Tensor, offset: int) -> np.ndarray:
    """(N, 4) to (4, N). The loops make many small calls, which cost less in NumPy than in torch."""
    return (boxes.detach().float() + torch.tensor([0, 0, offset, offset])).T.contiguous().numpy()


def _compute_ious(corners: np.ndarray, index: int | np.intp) -> np.ndarray:
    """Return the (N,) IoUs of column `index` of `corners` (4, N) with all columns. Two empty boxes have IoU 0."""
    x1, y1, x2, y2 = corners
    widths = np.minimum(x2, x2[index]) - np.maximum(x1, x1[index])
    heights = np.minimum(y2, y2[index]) - np.maximum(y1, y1[index])
    areas, intersections = (x2 - x1) * (y2 - y1), widths.clip(min=0) * heights.clip(min=0)
    return intersections / np.maximum(areas[index] + areas - intersections, 1e-30)
