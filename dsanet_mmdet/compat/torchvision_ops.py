"""torchvision's ops under the signatures of `mmcv._ext`, which writes results into tensors that it is given.

All compute in fp32 at least, so they also take the bf16 for which mmcv has no kernels. On CUDA, and only
there, mmdet's `FocalLoss` calls the focal loss below. Can go with `missing_ops.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from dsanet_mmdet.compat.missing_ops import MissingOpError
from dsanet_mmdet.compat.nms_variants import nms_match, softnms

MAX_POOLING = 0


def promote_to_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = promote_to_fp32(boxes)
    if offset:  # The old convention, in which a box is x2 - x1 + 1 wide.
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode == MAX_POOLING:
        raise MissingOpError("RoIAlign with pool_mode='max'")
    features = promote_to_fp32(features)
    size = (aligned_height, aligned_width)
    output.copy_(
        torchvision.ops.roi_align(features, rois.to(features.dtype), size, spatial_scale, sampling_ratio, aligned)
    )


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    grad_output = promote_to_fp32(grad_output)
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output,
            rois.to(grad_output.dtype),
            options['spatial_scale'],
            options['aligned_height'],
            options['aligned_width'],
            *grad_input.shape,
            options['sampling_ratio'],
            options['aligned'],
        )
    )


def _compute_focal_loss(logits: Tensor, labels: Tensor, class_weights: Tensor, gamma: float, alpha: float) -> Tensor:
    """Logits (N, K) and labels (N,), in which K is background, to losses (N, K)."""
    one_hot = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    losses = torchvision.ops.sigmoid_focal_loss(logits, one_hot.to(logits.dtype), alpha, gamma)
    return losses * class_weights[labels, None] if class_weights.numel() else losses


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, class_weights: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_compute_focal_loss(promote_to_fp32(logits), labels, class_weights, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, class_weights: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = promote_to_fp32(logits).detach().requires_grad_()
        total = _compute_focal_loss(logits, labels, class_weights, gamma, alpha).sum()
        grad_input.copy_(torch.autograd.grad(total, logits)[0])


OPS: dict[str, Callable[..., Any]] = {
    'nms': nms,
    'nms_match': nms_match,
    'softnms': softnms,
    'roi_align_forward': roi_align_forward,
    'roi_align_backward': roi_align_backward,
    'sigmoid_focal_loss_forward': sigmoid_focal_loss_forward,
    'sigmoid_focal_loss_backward': sigmoid_focal_loss_backward,
}
