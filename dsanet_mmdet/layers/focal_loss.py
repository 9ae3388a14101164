"""The focal loss (arXiv 1708.02002) of background anchors, which is nearly all of a dense detector's loss work."""

from typing import Any

import torch
from torch import Tensor

# A block stays in cache on the CPU. On a GPU it only bounds the fp32 temporaries.
CPU_BLOCK, GPU_BLOCK = 2**17, 2**25


def split_off_background(logits: Tensor, is_background: Tensor, rows: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Sum σ(x)^γ · softplus(x) over the background anchors, and select the logits at `rows`.

    Both come from one function so that their gradients share one tensor of the size of `logits`.

    Args:
        logits: (A, K), in any precision.
        is_background: (A,) booleans.
        rows: (P,) indices of anchors.

    Returns:
        The sum, and `logits[rows]` (P, K), both in fp32 at least.
    """
    return _BackgroundFocalLoss.apply(logits, is_background, rows, gamma)


class _BackgroundFocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_background: Tensor, rows: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        # Most slopes are near 1e-6, which fp16 loses until the loss scale has multiplied them.
        slopes = torch.empty_like(logits, dtype=dtype if logits.dtype == torch.float16 else logits.dtype)
        step = max((CPU_BLOCK if logits.is_cpu else GPU_BLOCK) // logits.shape[1], 1)
        blocks = zip(logits.split(step), is_background.to(dtype).split(step), slopes.split(step), strict=True)
        sums = [_compute_loss_and_gradient(x.to(dtype), weights, gamma, slope) for x, weights, slope in blocks]
        ctx.save_for_backward(slopes, rows)
        return torch.stack(sums).sum(), logits[rows].to(dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sum: Tensor, grad_rows: Tensor) -> tuple[Tensor, None, None, None]:
        slopes, rows = ctx.saved_tensors
        return (slopes * grad_sum).index_add_(0, rows, grad_rows.to(slopes.dtype)), None, None, None


def _compute_loss_and_gradient(x: Tensor, weights: Tensor, gamma: float, slope: Tensor) -> Tensor:
    """Return the weighted loss of `x` (A, K), and write its derivative σ^γ · (σ + γ (1 − σ) softplus) to `slope`."""
    # Lower logits add less than 1e-26, and would make slow subnormal numbers.
    x = x.clamp(min=-20)
    probability = x.sigmoid()
    focus = probability.pow(gamma).mul_(weights[:, None])
    # softplus(x) = x − log σ(x), which is ten times as fast on the CPU.
    loss = x.sub_(probability.log()).mul_(focus)
    total = loss.sum()
    # σ^γ σ + γ (1 − σ) loss is an interpolation between γ loss and σ^γ.
    slope.copy_(loss.mul_(gamma).lerp_(focus, probability))
    return total
