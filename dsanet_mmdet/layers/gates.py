"""Spatial pyramid attention: SPANet (ICME 2020), equations 2 to 6, and its journal version (IEEE TMM 23, 2021).

A gate scales a block's branch before the shortcut is added. Each is built from the widths of the block's
input and of the branch, and called with those two maps and their extents.

With `starts_as_identity` the sigmoid is doubled and the last layer starts at zero, so the gate starts at
exactly 1. The papers' gate starts near ½, which would change the outputs of a pretrained backbone.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsanet_mmdet.layers.norm import normalize_inside
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.layers.pyramid_pooling import pool_crosswise, pyramid_pool, split_levels, upsample_grid


class PyramidGate(nn.Module):
    """Scales each channel by sigmoid(W₂ relu(W₁ v)), where v is a pooled pyramid.

    Args:
        variant: What is pooled. 'A': the branch's output. 'B': the block's input. 'C': the block's input,
            through a 1×1 conv, BN and ReLU if the two widths differ.
        pool_sizes: The pyramid. (1,) gives squeeze-and-excitation.
        reduction: The hidden width is the pooled map's width over this.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        variant: str = 'C',
        pool_sizes: Sequence[int] = (4, 2, 1),
        reduction: int | Fraction = 16,
        starts_as_identity: bool = True,
    ) -> None:
        super().__init__()
        self.variant = variant
        self.pool_sizes = tuple(pool_sizes)
        self.starts_as_identity = starts_as_identity
        projects = variant == 'C' and in_channels != channels
        self.projection = Projection(in_channels, channels) if projects else None
        pooled_channels = in_channels if variant == 'B' else channels
        hidden = max(pooled_channels // reduction, 1)
        self.squeeze = nn.Linear(pooled_channels * sum(size**2 for size in pool_sizes), hidden, bias=False)
        self.excite = Excitation(hidden, channels, starts_as_identity)
        # v concatenates the flattened levels. One `index_select` replaces many GPU kernel launches.
        cells = torch.arange(pooled_channels * sum(pool_sizes) ** 2).view(1, -1, sum(pool_sizes), sum(pool_sizes))
        self.pyramid_cells: Tensor
        self.register_buffer(
            'pyramid_cells', torch.cat([level.flatten() for level in split_levels(cells, pool_sizes)]), False
        )

    def forward(self, block_input: Tensor, branch: Tensor, extents: Extents | None = None) -> Tensor:
        """Return `branch` (B, C, H, W) scaled by the gate, given `block_input` (B, C_in, H_in, W_in)."""
        source = branch if self.variant == 'A' else block_input
        if self.projection is not None:
            source = self.projection(source, extents)
        pyramid = pool_crosswise(source, self.pool_sizes, extents).flatten(1).index_select(1, self.pyramid_cells)
        return branch * self.excite(self.squeeze(pyramid).relu())[:, :, None, None]


class JournalGate(nn.Module):
    """Scales each channel in each cell of a coarse grid, from a weighted sum of the branch's pooled levels.

    Args:
        pool_sizes: The authors use (1, 4, 7) in their detector, and (1, 2, 4) to classify. The weights fit both.
        reduction: The hidden width is the branch's width over this.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        pool_sizes: Sequence[int] = (1, 4, 7),
        reduction: int = 16,
        starts_as_identity: bool = True,
    ) -> None:
        super().__init__()
        self.pool_sizes = sorted(pool_sizes)
        self.starts_as_identity = starts_as_identity
        self.level_weights = nn.Parameter(torch.ones(len(pool_sizes)))
        self.squeeze = Projection(channels, max(channels // reduction, 1))
        self.excite = Excitation(max(channels // reduction, 1), channels, starts_as_identity)

    def forward(self, block_input: Tensor, branch: Tensor, extents: Extents | None = None) -> Tensor:
        """Return `branch` (B, C, H, W) scaled by the gate. `block_input` is not used."""
        levels = zip(self.level_weights, pyramid_pool(branch, self.pool_sizes, extents), strict=True)
        summary = sum(weight * F.interpolate(level, self.pool_sizes[-1]) for weight, level in levels)
        gate = self.excite(self.squeeze(summary).permute(0, 2, 3, 1))
        return branch * upsample_grid(gate, branch, extents)


class NoGate(nn.Module):
    """The identity, with the interface of a gate."""

    def __init__(self, in_channels: int, channels: int, **options: Any) -> None:
        super().__init__()

    def forward(self, block_input: Tensor, branch: Tensor, extents: Extents | None = None) -> Tensor:
        return branch


class Projection(nn.Module):
    """1×1 conv, BN and ReLU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor, extents: Extents | None = None) -> Tensor:
        return normalize_inside(self.norm, self.conv(x), extents).relu()


class Excitation(nn.Linear):
    """A gate's last layer and its sigmoid, on the last dimension."""

    def __init__(self, hidden: int, channels: int, starts_at_one: bool) -> None:
        super().__init__(hidden, channels, bias=False)
        self.ceiling = 2 if starts_at_one else 1
        if starts_at_one:
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.ceiling * super().forward(x).sigmoid()


GATES: dict[str, Callable[..., nn.Module]] = {
    'base': NoGate,
    'A': partial(PyramidGate, variant='A'),
    'B': partial(PyramidGate, variant='B'),
    'C': partial(PyramidGate, variant='C'),
    'SE': partial(PyramidGate, variant='A', pool_sizes=(1,)),
    'SE+': partial(PyramidGate, variant='B', pool_sizes=(1,)),
    'SE++': partial(PyramidGate, variant='C', pool_sizes=(1,)),
    'journal': JournalGate,
}


def get_gate_factory(variant: str, **options: Any) -> Callable[[int, int], nn.Module]:
    """Return a function that builds a gate of `variant` with `options`, from the input and branch channel counts."""
    if variant not in GATES:
        raise ValueError(f'variant must be one of {", ".join(GATES)}, got {variant!r}')
    return partial(GATES[variant], **options)
