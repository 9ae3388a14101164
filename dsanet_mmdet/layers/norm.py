"""Batch normalisation whose statistics leave the padding out."""

from torch import Tensor, nn

from dsanet_mmdet.layers.padding import Extents


def normalize_inside(norm: nn.Module, x: Tensor, extents: Extents | None) -> Tensor:
    """Return the batch norm `norm` of `x` (B, C, H, W), with statistics from the cells inside `extents` only."""
    if extents is None or not norm.training:
        return norm(x)
    count = sum(height * width for height, width in extents.get_cell_sizes(x))
    inside = extents.get_mask(x).flatten().nonzero_static(size=count)[:, 0]
    cells = x.permute(0, 2, 3, 1)
    normalized = norm(cells.flatten(0, 2).index_select(0, inside)[:, :, None, None]).flatten(1)
    # What lies outside is never pooled.
    scattered = normalized.new_zeros(cells.shape).flatten(0, 2).index_put((inside,), normalized)
    return scattered.view(cells.shape).permute(0, 3, 1, 2)
