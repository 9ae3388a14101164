"""Detects boxes that are not in COCO's format, [x, y, width, height] in pixels."""

import numpy as np

MIN_MATCHING_FRACTION = 0.98
PIXELS = 2  # The tolerance for a rounded box that exceeds its image


def infer_box_format(boxes: np.ndarray, areas: np.ndarray, image_sizes: np.ndarray) -> tuple[str, int] | None:
    """Return the likely format of `boxes` (G, 4) and the row of an example, or None if they look like COCO's.

    `areas` (G,) and `image_sizes` (G, 2) belong to the boxes.

    Some boxes of any real set exceed their image. A format is suspected only when many do as COCO
    boxes, and nearly all fit in that format.
    """
    if len(boxes) == 0:
        return None
    first, second, limit = boxes[:, :2], boxes[:, 2:], image_sizes + PIXELS
    if _is_mostly_true(boxes <= 1.01) and (second > 0).any():
        return 'fractions of the image size, as in YOLO files', 0

    exceeds_image = (first + second > limit).any(1)
    corner_areas = (second - first).prod(1)
    area_says_corners = np.isclose(areas, corner_areas, rtol=0.02) & ~np.isclose(areas, second.prod(1), rtol=0.1)
    if _is_mostly_true((first <= second) & (second <= limit)):
        for evidence in (exceeds_image, area_says_corners & (area_says_corners.mean() > 0.5)):
            if evidence.sum() >= max(2, 0.1 * len(boxes)):
                return 'corners [x1, y1, x2, y2], as in Pascal VOC', int(evidence.argmax())
    fits_centred = (first - second / 2 >= -PIXELS) & (first + second / 2 <= limit)
    if _is_mostly_true(fits_centred) and exceeds_image.sum() >= max(10, 0.1 * len(boxes)):
        return 'centres and sizes [cx, cy, width, height]', int(exceeds_image.argmax())
    return None


def _is_mostly_true(holds: np.ndarray) -> bool:
    return bool(holds.all(1).mean() >= MIN_MATCHING_FRACTION)
