"""Which part of a padded batch belongs to each image."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class Extents:
    """The region of a padded batch that each image would occupy alone, from the top left corner.

    Args:
        sizes: (B, 2) heights and widths, in pixels. They stay on the host, so reading them needs no synchronisation.
        canvas: The height and width of the batch, in pixels.
    """

    def __init__(self, sizes: Tensor, canvas: tuple[int, int]) -> None:
        self.sizes, self.canvas = sizes.tolist(), canvas
        self._cache: dict[Hashable, Any] = {}

    def memoize(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return the value cached under `key`, or else cache and return `make()`."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def get_cell_sizes(self, x: Tensor) -> list[list[int]]:
        """Return each image's height and width, in cells of the feature map `x` (B, C, H, W)."""
        return [
            [_convert_to_cells(*side) for side in zip(size, self.canvas, x.shape[-2:], strict=True)]
            for size in self.sizes
        ]

    def get_size_tensor(self, x: Tensor) -> Tensor:
        """Return `get_cell_sizes(x)` as a tensor (B, 2) on the device of `x`."""
        return self.memoize(
            ('sizes', x.shape[-2:]), lambda: torch.tensor(self.get_cell_sizes(x)).to(x.device, non_blocking=True)
        )

    def get_mask(self, x: Tensor) -> Tensor:
        """Return a mask (B, H, W) of the feature map `x` (B, C, H, W), which is true inside each image."""

        def make() -> Tensor:
            heights, widths = self.get_size_tensor(x)[..., None].unbind(1)
            rows, columns = (torch.arange(length, device=x.device) for length in x.shape[-2:])
            return (rows < heights)[:, :, None] & (columns < widths)[:, None, :]

        return self.memoize(('mask', x.shape[-2:]), make)


def _convert_to_cells(pixels: int, canvas_pixels: int, canvas_cells: int) -> int:
    # Strided layers round sizes up, so the ratio of pixels to cells is not the stride on coarse levels.
    stride = 1
    while stride * canvas_cells < canvas_pixels:
        stride *= 2
    return min((pixels + stride - 1) // stride, canvas_cells)
