"""Replacements for those of mmcv's autograd functions that torch and torchvision can express and differentiate.

Each takes the arguments of the mmcv function of the same name. Can go with `missing_ops.py`.
"""

import math
from itertools import product
from types import ModuleType
from typing import Any

import mmcv
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.modules.utils import _pair

from dsanet_mmdet.compat.missing_ops import has_compiled_ops
from dsanet_mmdet.compat.torchvision_ops import promote_to_fp32

type IntOrPair = int | tuple[int, int]


def modulated_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Deformable convolution v2 (arXiv 1811.11168). The shapes imply `groups` and `deform_groups`."""
    geometry = _pair(stride), _pair(padding), _pair(dilation)
    output_size = [
        (length + 2 * pad - spacing * (taps - 1) - 1) // step + 1
        for length, taps, step, pad, spacing in zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
    ]

    def reinterpret(values: Tensor) -> Tensor:
        # DyHead passes maps that are larger than the output. mmcv reads the start of each image's buffer as maps of
        # the output's size, and the published weights were trained that way.
        shape = (values.shape[1], *output_size)
        return promote_to_fp32(values).flatten(1)[:, : math.prod(shape)].unflatten(1, shape)

    output = torchvision.ops.deform_conv2d(
        promote_to_fp32(x),
        reinterpret(offset),
        promote_to_fp32(weight),
        None if bias is None else promote_to_fp32(bias),
        *geometry,
        mask=None if mask is None else reinterpret(mask),
    )
    return output.to(offset.dtype)


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Deformable convolution (arXiv 1703.06211)."""
    return modulated_deform_conv2d(x, offset, None, weight, None, stride, padding, dilation)


def deform_roi_pool(
    x: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """RoIAlign of `x` (B, C, H, W) in which each bin moves by `gamma` · `offset` (R, 2, h, w) · its RoI's size."""
    (rows, columns), (channels, height, width), features = _pair(output_size), x.shape[1:], promote_to_fp32(x)
    rois = rois.to(features.dtype)
    if offset is None or len(rois) == 0:
        pooled = torchvision.ops.roi_align(features, rois, output_size, spatial_scale, sampling_ratio, aligned=True)
        return (pooled if offset is None else pooled + offset.sum()).to(x.dtype)

    # Pairs are (x, y). There are R RoIs, R · h · w bins, and S sampling points in all.
    roi_starts, roi_sizes = (
        rois[:, None, 1:3] * spatial_scale - 0.5,
        (rois[:, None, 3:] - rois[:, None, 1:3]) * spatial_scale,
    )
    bin_sizes = (roi_sizes / rois.new_tensor([columns, rows])).expand(-1, rows * columns, 2)
    bin_grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(rois)
    bin_starts = (roi_starts + bin_grid * bin_sizes + gamma * roi_sizes * offset.flatten(2).mT).flatten(0, 1)
    bin_sizes = bin_sizes.flatten(0, 1)
    grid_sizes = (
        torch.full_like(bin_sizes, sampling_ratio) if sampling_ratio > 0 else bin_sizes.ceil().clamp(min=0)
    ).long()
    point_counts = grid_sizes.prod(1)
    first_points, bins = point_counts.cumsum(0) - point_counts, torch.repeat_interleave(point_counts)
    ranks, grid_widths = torch.arange(len(bins), device=x.device) - first_points[bins], grid_sizes[bins, 0]
    grid_positions = torch.stack([ranks % grid_widths, ranks // grid_widths], dim=1) + 0.5
    points = bin_starts[bins] + grid_positions * bin_sizes[bins] / grid_sizes[bins]

    # Each point has four bilinear taps (S, 4). `embedding_bag` sums them without an (S, 4, C) intermediate.
    last_cell = rois.new_tensor([width - 1, height - 1])
    point_weights = ((points >= -1) & (points <= last_cell + 1)).all(1).to(rois) / point_counts[bins]
    points = points.clamp(min=0).minimum(last_cell)[:, None]
    corners = rois.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    tap_weights = torch.where(corners == 1, points.frac(), 1 - points.frac()).prod(2) * point_weights[:, None]
    tap_x, tap_y = (points.detach().floor() + corners).minimum(last_cell).long().unbind(2)
    taps = (rois[bins // (rows * columns), :1].long() * height + tap_y) * width + tap_x
    cells = features.permute(0, 2, 3, 1).reshape(-1, channels)
    pooled = F.embedding_bag(
        taps.flatten(), cells, 4 * first_points, mode='sum', per_sample_weights=tap_weights.flatten()
    )
    return pooled.view(-1, rows, columns, channels).permute(0, 3, 1, 2).contiguous().to(x.dtype)


def carafe(x: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """CARAFE (arXiv 1905.02188): upsample `x` (B, C, H, W) with the kernels `masks` (B, groups · k², s·H, s·W)."""
    batch, channels, height, width = x.shape
    kernels = masks.reshape(batch, group_size, 1, kernel_size, kernel_size, height, scale_factor, width, scale_factor)
    padded = F.pad(x, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    output = x.new_zeros(())
    for (row, column), kernel in zip(
        product(range(kernel_size), repeat=2), kernels.flatten(3, 4).unbind(3), strict=True
    ):
        output = output.addcmul(padded[..., row : row + height, None, column : column + width, None], kernel)
    return output.reshape(batch, channels, scale_factor * height, scale_factor * width)


def masked_conv2d(
    x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: IntOrPair = 0, stride: IntOrPair = 1
) -> Tensor:
    """A convolution of `x` (1, C, H, W) that is 0 wherever `mask` (1, H, W) is not positive."""
    return torch.where(mask[:, None] > 0, F.conv2d(x, weight, bias, stride, padding), 0)


REPLACEMENTS: dict[str, Any] = {
    'carafe': carafe,
    'carafe_naive': carafe,
    'deform_conv2d': deform_conv2d,
    'deform_roi_pool': deform_roi_pool,
    'masked_conv2d': masked_conv2d,
    'modulated_deform_conv2d': modulated_deform_conv2d,
    # mmcv has multi-scale deformable attention in PyTorch, and then uses that on CUDA too.
    'IS_CUDA_AVAILABLE': False,
}


def replace_functions(module: ModuleType) -> None:
    """Apply those of the `REPLACEMENTS` that `module` defines, before another module imports them from it."""
    if not has_compiled_ops(mmcv):
        vars(module).update({name: value for name, value in REPLACEMENTS.items() if hasattr(module, name)})
