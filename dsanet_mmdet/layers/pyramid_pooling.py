"""The spatial pyramid of SPANet (ICME 2020), equation 1.

Average pooling is separable, so two small matrix products give every level at once. Unlike adaptive pooling,
they take a size for each image, are deterministic on CUDA, and export to ONNX.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dsanet_mmdet.layers.padding import Extents


def pyramid_pool(x: Tensor, pool_sizes: Sequence[int], extents: Extents | None = None) -> list[Tensor]:
    """Return `adaptive_avg_pool2d` of `x` (B, C, H, W) inside `extents`: (B, C, s, s) for each s in `pool_sizes`."""
    return split_levels(pool_crosswise(x, pool_sizes, extents), pool_sizes)


def split_levels(pooled: Tensor, pool_sizes: Sequence[int]) -> list[Tensor]:
    """Return the diagonal blocks (B, C, s, s) of `pooled` (B, C, Σs, Σs), for each s in `pool_sizes`."""
    bins = [slice(end - size, end) for size, end in zip(pool_sizes, accumulate(pool_sizes), strict=True)]
    return [pooled[:, :, level, level] for level in bins]


def pool_crosswise(x: Tensor, pool_sizes: Sequence[int], extents: Extents | None = None) -> Tensor:
    """Pool `x` (B, C, H, W) to (B, C, Σs, Σs): the row bins of all `pool_sizes` against their column bins."""
    batch, channels, height, width = x.shape

    def build_matrices() -> list[Tensor]:
        used = (None, None) if extents is None else extents.get_size_tensor(x).unbind(1)
        return [
            _build_averaging_matrix(pool_sizes, length, used_length, x)
            for length, used_length in zip((height, width), used, strict=True)
        ]

    rows, columns = (
        build_matrices() if extents is None else extents.memoize((*pool_sizes, height, width, x.dtype), build_matrices)
    )
    # Either order reads x in place, without a copy.
    if torch.onnx.is_in_onnx_export() or x.is_contiguous():
        return (rows[:, None] @ x) @ columns[:, None].mT
    strips = rows.expand(batch, -1, -1) @ x.permute(0, 2, 3, 1).flatten(2)
    return (columns[:, None] @ strips.unflatten(2, (width, channels))).permute(0, 3, 1, 2)


def _build_averaging_matrix(pool_sizes: Sequence[int], length: int, used: Tensor | None, like: Tensor) -> Tensor:
    """Return (B or 1, Σs, `length`), whose rows each average one adaptive bin of the first `used` (B,) cells."""
    bins = torch.tensor([[(index, size)] for size in pool_sizes for index in range(size)])
    index, size = bins.to(like.device, non_blocking=True).unbind(-1)
    used_cells = length if used is None else used[:, None, None]
    # Bin i runs from floor(i · used / size) to ceil((i + 1) · used / size).
    past_start = torch.arange(length, device=like.device)[None, None] * size - index * used_cells
    in_bin = ((past_start > -size) & (past_start < used_cells)).to(torch.promote_types(like.dtype, torch.float32))
    return (in_bin / in_bin.sum(-1, keepdim=True)).to(like.dtype)


def upsample_grid(grid: Tensor, x: Tensor, extents: Extents | None = None) -> Tensor:
    """Return `grid` (B, s, s, C), upsampled by nearest neighbour to the `extents` of `x` (B, C, H, W)."""
    heights, widths = (None, None) if extents is None else extents.get_size_tensor(x).unbind(1)
    rows = _build_nearest_matrix(grid.shape[1], x.shape[2], heights, grid)
    columns = _build_nearest_matrix(grid.shape[2], x.shape[3], widths, grid)
    strips = (columns[:, None] @ grid).flatten(2)
    return (rows.expand(x.shape[0], -1, -1) @ strips).unflatten(2, (x.shape[3], x.shape[1])).permute(0, 3, 1, 2)


def _build_nearest_matrix(size: int, length: int, used: Tensor | None, like: Tensor) -> Tensor:
    """Return one-hot rows (B or 1, `length`, `size`) of each cell's bin. Cells past `used` (B,) take the last."""
    cells = torch.arange(length, device=like.device)[None, :, None]
    bins = (cells * size // (length if used is None else used[:, None, None])).clamp(max=size - 1)
    return (bins == torch.arange(size, device=like.device)).to(like.dtype)
