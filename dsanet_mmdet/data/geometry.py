"""The axis-aligned box around other shapes, and the zoom that fits an image within a size."""

import math
from collections.abc import Sequence

import numpy as np

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


def enclose_points(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the box around the points with coordinates `xs` and `ys`."""
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """Return the box around `box` after a clockwise rotation by `degrees` about `pivot`, by default its centre."""
    x1, y1, x2, y2 = box
    if not degrees:
        return enclose_points((x1, x2), (y1, y2))
    centre = complex(*pivot) if pivot else complex(x1 + x2, y1 + y2) / 2
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    points = [centre + (complex(x, y) - centre) * turn for x in (x1, x2) for y in (y1, y2)]
    return enclose_points([point.real for point in points], [point.imag for point in points])


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    """Return the box around the ellipse at (`x`, `y`) with the two radii, rotated by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def compute_zooms(scale: Sequence[int], sizes: np.ndarray, zoom_range: Sequence[float] | None = None) -> np.ndarray:
    """Return the factors that fit `sizes` (..., 2) within `scale` in either orientation, clipped to `zoom_range`."""
    fitting = np.minimum(max(scale) / sizes.max(-1), min(scale) / sizes.min(-1))
    return np.clip(fitting, zoom_range[0], zoom_range[1]) if zoom_range else fitting
