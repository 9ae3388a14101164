"""Converts pixels of more than 8 bits to 8. A file declares 16 bits, whatever depth the camera has."""

import math

import cv2
import numpy as np

PixelRange = tuple[int, int]  # The value that becomes black, and the first one beyond white

STANDARD_BIT_DEPTHS = (8, 10, 12, 14, 16)
MIN_RANGE_FRACTION = 1 / 8  # Values that span less of their bits, as thermal ones do, are stretched.
STEPS = 16  # A stretched range is rounded outwards, to about this many steps.
LEVEL_QUANTILE = 0.98


def measure_value_range(values: np.ndarray) -> tuple[int, int]:
    """Return the minimum and maximum of `values` (H, W) or (H, W, 3), ignoring hot and dead pixels."""
    values = values if values.dtype == np.uint16 else values.astype(np.float32)
    if min(values.shape[:2]) > 2:  # At the border, the filter would count a pixel several times.
        values = cv2.medianBlur(np.ascontiguousarray(values), 3)[1:-1, 1:-1]
    return int(values.min()), int(values.max())


def infer_pixel_range(darkest: int, brightest: int) -> PixelRange:
    """Return the smallest standard range that holds `darkest` to `brightest`, or their own band if it is narrow."""
    bits = next((bits for bits in STANDARD_BIT_DEPTHS if brightest < 2**bits), None)
    if bits and darkest >= 0 and (bits == 8 or not 0 < brightest - darkest < MIN_RANGE_FRACTION * 2**bits):
        return 0, 2**bits
    step = 2 ** math.ceil(math.log2(max((brightest - darkest) / STEPS, 1)))
    return darkest // step * step, (brightest // step + 1) * step


def infer_dataset_pixel_range(image_levels: np.ndarray) -> PixelRange:
    """Return the range for `image_levels` (I, 2), each image's minimum and maximum, ignoring outliers."""
    darkest = np.quantile(image_levels[:, 0], 1 - LEVEL_QUANTILE, method='higher')
    return infer_pixel_range(int(darkest), int(np.quantile(image_levels[:, 1], LEVEL_QUANTILE, method='lower')))


def is_far_outside(image_levels: tuple[int, int], pixel_range: PixelRange) -> bool:
    """Return whether `pixel_range` would make an image with `image_levels` mostly white or nearly black."""
    (darkest, brightest), (black, white) = image_levels, pixel_range
    return (darkest + brightest) / 2 > white or brightest < black + (white - black) / 15


def convert_to_uint8(values: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return `values` scaled from `pixel_range`, by default one inferred from them, to 0–255."""
    black, white = pixel_range or infer_pixel_range(*measure_value_range(values))
    scaled = values.astype(np.float32)
    scaled -= black
    scaled *= 256 / (white - black)
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)
