"""A model's preprocessing settings that are not in its pipeline. Lengths are in the network's input pixels."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dsanet_mmdet.data.depth import PixelRange, is_far_outside, measure_value_range
from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name

Size = tuple[int, int]
Tile = Size | Literal['off']

RESIZES = ('Resize', 'ResizeAnyShape')
MIN_ZOOM_RATIO = 0.5


@dataclass(frozen=True)
class PreprocessingConfig:
    pixel_range: PixelRange | None = None  # For images of more than 8 bits
    tile: Size | None = None  # Larger images are cut into tiles.
    largest_object: float | None = None  # The longest box side in training, without outliers
    least_zoom: float | None = None  # The smallest resize factor in training

    def apply_overrides(self, steps: list[dict], image_size: Size | None, tile: Tile | None) -> 'PreprocessingConfig':
        """Return the settings for `image_size` and `tile`, and update the resize step of `steps` in place."""
        if not image_size and not tile:
            return self
        if (step := find_resize_step(steps)) is None:
            raise UserError('--image-size and --tile need a test pipeline with one Resize that keeps the ratio.')
        if image_size:
            step['scale'] = image_size
            step.pop('zoom_range', None)
        if tile == 'off':
            step.update({'zoom_range': (0, step['zoom_range'][1])} if 'zoom_range' in step else {})
            return replace(self, tile=None)
        if not tile:
            return self
        zoom = float(compute_zooms(step['scale'], np.array(tile), step.get('zoom_range')))
        step.update(type='ResizeAnyShape', zoom_range=(zoom, zoom))
        return replace(self, tile=(round(tile[0] * zoom), round(tile[1] * zoom)))

    def check_pixel_range(self, pixels: np.ndarray) -> str | None:
        """Return a warning if the values of `pixels` are far outside the training range, or else None."""
        if (
            pixels.dtype == np.uint8
            or not self.pixel_range
            or not is_far_outside(value_range := measure_value_range(pixels), self.pixel_range)
        ):
            return None
        return (
            f'An image has values from {value_range[0]} to {value_range[1]}, and the model was trained for '
            f'{self.pixel_range[0]} to {self.pixel_range[1]}. Bring it to that range, or its results will be poor.'
        )

    def check_downscaling(self, size: Size, zoom: float) -> str | None:
        """Return a warning if `zoom`, for an image of `size`, is far below any in training, or else None."""
        if not self.least_zoom or zoom >= MIN_ZOOM_RATIO * min(self.least_zoom, 1):
            return None
        return (
            f'An image of {size[0]}x{size[1]} is shrunk to {zoom:.0%}, and none in training was under '
            f'{self.least_zoom:.0%}. If its objects are no larger than they were there, most will be missed: pass '
            '--tile WxH (in Python, tile=(W, H)) with the size of a training image.'
        )


def find_resize_step(steps: list[dict] | None) -> dict | None:
    """Return the only ratio-preserving resize step of `steps`, or None."""
    resizes = [step for step in steps or () if get_type_name(step) in RESIZES and step.get('keep_ratio')]
    return resizes[0] if len(resizes) == 1 and isinstance(resizes[0].get('scale'), list | tuple) else None
