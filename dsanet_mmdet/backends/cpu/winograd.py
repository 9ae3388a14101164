"""3×3 convolution with a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308), for the CPU.

F(m×m, 3×3) turns each tile of n×n inputs, n = m + 2, into m×m outputs: Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A. Over all channels,
the ⊙ is n² matrix products. Cutting out the tiles and applying B is one sparse
matrix on the pixels, and so is applying A and putting them back. T is the number of tiles.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from dsanet_mmdet.backends.cpu import onednn

# The points at which polynomials are interpolated, besides infinity. 4×4 tiles would be ten times less exact than
# direct convolution in bf16, and 2×2 ones are twice.
POINTS = {torch.float32: (1, 0, -1, 2, -2), torch.bfloat16: (1, 0, -1)}
# The minimum channel count and tiles per channel at which Winograd is faster, with cached weights and without
MIN_SIZES = {torch.float32: ((64, 0.12), (64, 0.6)), torch.bfloat16: ((96, 0.25), (192, 3))}
MAX_PIXELS_PER_CHUNK = 2**13  # With more images in a chunk, the transformed tiles would outgrow the cache.


def get_tile_side(dtype: torch.dtype) -> int:
    return len(POINTS[dtype]) - 1


def should_use_winograd(x: Tensor, out_channels: int, dtype: torch.dtype, caches_weights: bool) -> bool:
    """Return whether, for x (B, C, H, W), it measured faster than oneDNN's direct convolution.

    It is a rule and not a timing, so that a seeded run gives the same bits each time.
    """
    batch, channels, height, width = x.shape
    tiles = batch * math.ceil(height / get_tile_side(dtype)) * math.ceil(width / get_tile_side(dtype))
    min_channels, tiles_per_channel = MIN_SIZES[dtype][not caches_weights]
    return min(channels, out_channels) >= min_channels and tiles >= tiles_per_channel * channels


def convolve_differentiably(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` for x (B, C, H, W) and weight (K, C, 3, 3), in the dtype of x."""
    return _Winograd.apply(x, weight, bias)


class Filters:
    """G w Gᵀ for weights (K, C, 3, 3). Calling it with tiles (n² · T, C) gives their products (n² · T, K).

    In fp32 those are one grouped 1×1 convolution, because `bmm` would use MKL, which runs at half speed on AMD's CPUs.
    """

    def __init__(self, weight: Callable[[], Tensor], dtype: torch.dtype, is_cached: bool = False) -> None:
        self.weight, self.dtype = weight, dtype
        self.geometry = onednn.Geometry(groups=(get_tile_side(dtype) + 2) ** 2)
        self.packed = onednn.PackedWeight(self._compute_kernel, self.geometry) if is_cached else None

    def __call__(self, tiles: Tensor) -> Tensor:
        if self.dtype != torch.float32:
            return torch.bmm(_group_by_point(tiles), self._values.mT).flatten(0, 1)
        as_map = tiles.view(1, -1, 1, self.geometry.groups * tiles.shape[1]).permute(0, 3, 1, 2)
        weight = self.packed.get_for_input(as_map) if self.packed else self._values.flatten(0, 1)[..., None, None]
        return _flatten_cells(onednn.run_fused_conv(as_map, weight, None, self.geometry)).view(len(tiles), -1)

    @cached_property
    def _values(self) -> Tensor:
        return self._transform_weight()

    def _compute_kernel(self) -> Tensor:
        return self._transform_weight().flatten(0, 1)[..., None, None]

    def _transform_weight(self) -> Tensor:
        """(n², K, C)."""
        taps = (weight := self.weight()).permute(2, 3, 0, 1).flatten(0, 1).flatten(1)
        return (
            (_compute_filter_transform(self.dtype).to(weight.dtype) @ taps).to(self.dtype).view(-1, *weight.shape[:2])
        )


def convolve(x: Tensor, filters: Filters, bias: Tensor | None) -> Tensor:
    """Return the convolution of x (B, C, H, W) with `filters`, without gradients."""
    outputs = []
    for images in x.split(_get_chunk_size(x)):
        plan = _create_plan(len(images), *x.shape[2:], x.dtype)
        products = filters(plan.to_tiles(_flatten_cells(images)))
        if bias is not None:  # A's column for the point 1 is all ones, so what is added there reaches every output.
            _group_by_point(products)[0] += bias
        outputs.append(plan.to_pixels(products))
    return _unflatten_cells(outputs, x)


class _Winograd(torch.autograd.Function):
    """Keeps only its inputs. The transformed ones are larger, and quick to make again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        with torch.autocast('cpu', enabled=False):
            return convolve(x, Filters(lambda: weight, x.dtype), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_input_grad, needs_weight_grad, needs_bias_grad) = ctx.saved_tensors, ctx.needs_input_grad
        transposed_filters, chunk_size = Filters(lambda: weight.transpose(0, 1), x.dtype), _get_chunk_size(x)
        tap_transform = _compute_filter_transform(x.dtype).to(weight.dtype).T
        input_grads, tap_grads = [], weight.new_zeros(9, weight[..., 0, 0].numel())
        for images, chunk_grad in zip(x.split(chunk_size), grad.split(chunk_size), strict=True):
            plan = _create_plan(len(images), *x.shape[2:], x.dtype)
            product_grads = plan.to_pixels.transposed(_flatten_cells(chunk_grad))
            if needs_input_grad:
                input_grads.append(plan.to_tiles.transposed(transposed_filters(product_grads)))
            if needs_weight_grad:
                filter_grads = torch.bmm(
                    _group_by_point(product_grads).mT, _group_by_point(plan.to_tiles(_flatten_cells(images)))
                )
                tap_grads.addmm_(tap_transform, filter_grads.flatten(1).to(weight.dtype))
        weight_grad = torch.empty_like(weight).copy_(tap_grads.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1))
        bias_grad = _flatten_cells(grad).sum(0, dtype=weight.dtype) if needs_bias_grad else None
        return (
            _unflatten_cells(input_grads, x) if needs_input_grad else None,
            weight_grad if needs_weight_grad else None,
            bias_grad,
        )


class _SparseMatrix:
    """Multiplies rows (N, C) from the left. `embedding_bag` is the fastest such product that PyTorch has."""

    def __init__(self, matrix: sparse.csr_matrix, dtype: torch.dtype) -> None:
        self.matrix, self.values = matrix, torch.from_numpy(matrix.data).to(dtype)
        self.columns, self.starts = torch.from_numpy(matrix.indices), torch.from_numpy(matrix.indptr)

    def __call__(self, rows: Tensor) -> Tensor:
        options: dict[str, Any] = dict(mode='sum', per_sample_weights=self.values, include_last_offset=True)
        return F.embedding_bag(self.columns, rows.detach(), self.starts, **options)

    @cached_property
    def transposed(self) -> '_SparseMatrix':
        return _SparseMatrix(self.matrix.T.tocsr(), self.values.dtype)


class _Plan(NamedTuple):
    to_tiles: _SparseMatrix  # From B · H · W pixels to n² · T rows
    to_pixels: _SparseMatrix


@lru_cache(maxsize=24)
def _create_plan(images: int, height: int, width: int, dtype: torch.dtype) -> _Plan:
    m, (outputs, _, inputs) = get_tile_side(dtype), _compute_transforms(dtype)
    tile_rows, tile_columns, n = math.ceil(height / m), math.ceil(width / m), m + 2
    rows_in_order = np.arange(images * tile_rows * tile_columns * n * n).reshape(-1, n, tile_columns, n)
    order = rows_in_order.transpose((0, 2, 1, 3) if dtype == torch.float32 else (1, 3, 0, 2)).ravel()

    def create_axis_matrix(length: int, transform: np.ndarray, start: int) -> sparse.csr_matrix:
        """(tiles · n, length). What would lie outside the map is left out, as if it were 0."""
        count = math.ceil(length / m)
        pixels = (m * np.arange(count)[:, None] + np.arange(transform.shape[1]) + start)[..., None] == np.arange(length)
        return sparse.csr_matrix((transform @ pixels).reshape(-1, length), dtype=np.float32)

    def create_matrix(transform: np.ndarray, start: int) -> sparse.csr_matrix:
        rows = sparse.block_diag([create_axis_matrix(height, transform, start)] * images)
        return sparse.kron(rows, create_axis_matrix(width, transform, start), format='csr')[order]

    return _Plan(
        _SparseMatrix(create_matrix(inputs, -1), dtype), _SparseMatrix(create_matrix(outputs.T, 0).T.tocsr(), dtype)
    )


@lru_cache
def _compute_transforms(dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aᵀ (m, n), G (n, 3) and Bᵀ (n, n). Bᵀ has whole numbers, which bf16 holds exactly."""
    points = np.array(POINTS[dtype], float)

    def create_vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(point - points[points != point]) for point in points), 1])[:, None]
    return (
        create_vandermonde(len(points) - 1).T,
        create_vandermonde(3) / scales,
        (np.linalg.inv(create_vandermonde(len(points) + 1)).T * scales).round(),
    )


@lru_cache
def _compute_filter_transform(dtype: torch.dtype) -> Tensor:
    """(n², 9)."""
    return torch.from_numpy(np.kron(*[_compute_transforms(dtype)[1]] * 2))


def _group_by_point(rows: Tensor) -> Tensor:
    """(n² · T, C) as (n², T, C). The rows lie tile by tile for the convolution, and point by point for `bmm`."""
    points = (get_tile_side(rows.dtype) + 2) ** 2
    return (
        rows.unflatten(0, (-1, points)).transpose(0, 1)
        if rows.dtype == torch.float32
        else rows.unflatten(0, (points, -1))
    )


def _get_chunk_size(x: Tensor) -> int:
    return max(MAX_PIXELS_PER_CHUNK // (x.shape[2] * x.shape[3]), 1)


def _flatten_cells(x: Tensor) -> Tensor:
    """(B, C, H, W) as (B · H · W, C). Free for channels-last maps."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1]).contiguous()


def _unflatten_cells(rows: list[Tensor], like: Tensor) -> Tensor:
    joined = rows[0] if len(rows) == 1 else torch.cat(rows)
    # Not a view, which a function with its own backward pass may not hand to an in-place ReLU.
    return joined.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2).data
