"""Picks, for a whole batch, the (anchor, class) pairs that go on to NMS.

No shape depends on the scores, so a GPU never makes the host wait, and the same code exports to ONNX.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dsanet_mmdet.models.head_outputs import gather_rows
from dsanet_mmdet.nested import iter_sections

CANDIDATES_PER_DETECTION = 10


class Candidates(NamedTuple):
    """M slots for each image."""

    boxes: Tensor  # (B, M, 4)
    scores: Tensor  # (B, M)
    labels: Tensor  # (B, M)


def allow_detections(test_cfg: dict | None, limit: int, at_least: bool) -> None:
    """Set `limit` detections per image in `test_cfg`, and raise the limits before NMS to match.

    With `at_least`, a higher existing limit is kept.
    """
    for section in (section for section in iter_sections(test_cfg) if 'nms' in section and 'max_per_img' in section):
        is_last = test_cfg is None or section is not test_cfg.get('rpn')
        target_limit = limit if is_last else 3 * limit
        section['max_per_img'] = target_limit if is_last and not at_least else max(target_limit, section['max_per_img'])
        if section.get('nms_pre', -1) > 0:
            section['nms_pre'] = max(section['nms_pre'], CANDIDATES_PER_DETECTION * limit)


def select_best_pairs(
    logits: Tensor, factors: Tensor | None, score: Callable[[Tensor, Tensor | None], Tensor], limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, anchor indices and labels (B, M) of each image's `limit` highest-scoring pairs.

    The best pairs lie in the anchors whose own best pair is among the best, so only those are scored in full.

    Args:
        logits: (B, A, K), in any precision.
        factors: (B, A, 1), such as the confidence's logits.
        score: From some logits and their anchors' factors to scores. It must rise with the logit.
    """
    _, anchors = _select_largest(score(logits.amax(-1, keepdim=True), factors)[..., 0], limit)
    scores = score(gather_rows(logits, anchors), None if factors is None else gather_rows(factors, anchors))
    scores, pairs = _select_largest(scores.flatten(1), limit)
    return scores, anchors.gather(1, pairs // logits.shape[2]), pairs % logits.shape[2]


def _select_largest(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    return scores.topk(scores.shape[1] if limit < 0 else torch.sym_min(limit, scores.shape[1]))
