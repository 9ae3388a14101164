"""softmax(Q Kᵀ · scale) V in memory that is linear in the number of positions.

PyTorch's `scaled_dot_product_attention` silently builds the N × N matrix when no fused kernel fits, which on
the CPU is whenever Q and V differ in width. So it runs only where CUDA's memory-efficient kernel accepts the
inputs. Elsewhere the queries go through a block at a time, and the backward pass recomputes each block.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

ALIGNMENT = 8
QUERIES_PER_BLOCK = 256
SCORES_PER_BLOCK = 2**21  # Small maps share a block between images, up to this many scores.


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, key_mask: Tensor | None = None) -> Tensor:
    """Return softmax(Q Kᵀ · `scale`) V (B, N, C).

    `query` and `key` are (B, N, D), `value` is (B, N, C), and `key_mask` (B, N) is true for the keys to attend to.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    bias = None if key_mask is None else torch.where(key_mask, 0, -torch.inf).to(query.dtype)[:, None]
    if torch.onnx.is_in_onnx_export():  # A loop over blocks would fix the image size.
        return compute_attention_weights(query * scale, key, bias) @ value
    if query.is_cuda:
        one_head: tuple = (*map(_pad_for_fused_kernel, (query, key, value)), None if bias is None else bias[:, None])
        if can_use_efficient_attention(SDPAParams(*one_head, 0.0, False, False)):  # type: ignore[call-arg]
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                attended = F.scaled_dot_product_attention(*one_head, scale=scale).squeeze(1)  # type: ignore[misc]
            return attended if attended.shape == value.shape else attended[..., : value.shape[2]]
    return _attend_in_blocks(query * scale, key, value, bias)


def _pad_for_fused_kernel(x: Tensor) -> Tensor:
    """Return `x` (B, N, D) as (B, 1, N, D'), with D zero-padded to a multiple of `ALIGNMENT`."""
    x = F.pad(x, (0, -x.shape[2] % ALIGNMENT)) if x.shape[2] % ALIGNMENT else x
    return x.flatten().view(len(x), 1, *x.shape[1:])  # Where N is 1, even a contiguous tensor may have any strides.


@torch.compiler.disable  # Its loop would be unrolled anew for every image size.
def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    return BlockwiseAttention.apply(query, key, value, bias)


def compute_attention_weights(query: Tensor, key: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return softmax(Q Kᵀ + `bias`) (B, M, N) for a scaled `query` (B, M, D) and `key` (B, N, D)."""
    scores = query @ key.mT
    return (scores if bias is None else scores + bias).softmax(-1)


def _iter_blocks(query: Tensor, key: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield each block's image slice, query slice, attention weights, and a scratch buffer of their shape.

    All blocks use the same two buffers: faulting in fresh memory for each would take as long as the arithmetic.
    """
    (batch, positions), keys = query.shape[:2], key.shape[1]
    scores_per_image = min(positions, QUERIES_PER_BLOCK) * keys
    images_per_block = min(max(SCORES_PER_BLOCK // scores_per_image, 1), batch)
    buffers = [query.new_empty(images_per_block * scores_per_image) for _ in range(2)]
    for image, row in product(range(0, batch, images_per_block), range(0, positions, QUERIES_PER_BLOCK)):
        images, rows = slice(image, image + images_per_block), slice(row, row + QUERIES_PER_BLOCK)
        block = query[images, rows]
        scores, weights = (buffer[: block[..., 0].numel() * keys].view(len(block), -1, keys) for buffer in buffers)
        torch.bmm(block, key[images].mT, out=scores)
        torch.softmax(scores if bias is None else scores.add_(bias[images]), -1, out=weights)
        yield images, rows, weights, scores


def _add_in_slices(sums: Tensor, addend: Tensor) -> None:
    """Add `addend` to `sums` in place. Slicing bounds the temporary copy that mixed dtypes need."""
    for total, part in zip(sums.split(1024, dim=1), addend.split(1024, dim=1), strict=True):
        total.add_(part)


class BlockwiseAttention(torch.autograd.Function):
    """Attention over blocks of queries, whose backward pass recomputes the weights of each block."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        output = value.new_empty(*query.shape[:2], value.shape[2])
        with torch.autocast('cpu' if query.is_meta else query.device.type, enabled=False):
            for images, rows, weights, _ in _iter_blocks(query, key, bias):
                output[images, rows] = weights @ value[images]
        ctx.save_for_backward(query, key, value, bias, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, bias, output = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_query, grad_value = torch.empty_like(query), torch.empty_like(value)
        summing_dtype = torch.promote_types(query.dtype, torch.float32)
        key_sums, value_sums = (x.new_zeros(x.shape, dtype=summing_dtype) for x in (key.mT, value))
        for images, rows, weights, scratch in _iter_blocks(query, key, bias):
            grad_block = grad_output[images, rows]
            _add_in_slices(value_sums[images], torch.bmm(weights.mT, grad_block, out=grad_value[images]))
            # The softmax's backward pass subtracts Σⱼ weightⱼ · grad_weightⱼ, which equals this.
            centre = (grad_block * output[images, rows]).sum(-1, keepdim=True)
            grad_scores = torch.bmm(grad_block, value[images].mT, out=scratch).sub_(centre).mul_(weights)
            grad_query[images, rows] = grad_scores @ key[images]
            key_sums[images].add_(query[images, rows].mT @ grad_scores)
        return grad_query, torch.empty_like(key).copy_(key_sums.mT), grad_value.copy_(value_sums), None
