"""Object confidence: RetinaNet-Conf (arXiv 2011.10465)."""

import torch.nn.functional as F
from torch import Tensor


def confidence_loss(logits: Tensor, ious: Tensor) -> Tensor:
    """Return the binary cross-entropy (P,) between the positives' confidence `logits` (P,) and `ious` (P,).

    The IoUs are not detached, so this loss also trains the regressor.
    """
    return F.binary_cross_entropy_with_logits(logits, ious, reduction='none')


def fuse_scores(class_scores: Tensor, confidences: Tensor, alpha: float) -> Tensor:
    """Return the ranking score `class_scores`^(1 − α) · `confidences`^α, elementwise. It is not a probability."""
    return class_scores ** (1 - alpha) * confidences**alpha
