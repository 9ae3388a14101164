"""Positions each box's caption where it occludes the least."""

import numpy as np

MAX_OCCLUSION = 0.15  # Of another box, or of another caption


class CaptionLayout:
    def __init__(self, boxes: np.ndarray, size: tuple[int, int]) -> None:
        """`boxes` (P, 4) are corners in a picture of this width and height."""
        self.occupied, self.boxes, self.size = boxes.astype(float), len(boxes), np.array(size)

    def place_caption(self, row: int, width: float, height: float, is_required: bool) -> list[float] | None:
        """Return the corners of a `width` × `height` caption above, inside or below the box `row`.

        If every position occludes something, return None unless the caption `is_required`.
        """
        x1, y1, x2, y2 = self.occupied[row]
        starts = np.array([(x, y) for x in (x1, x2 - width) for y in (y1 - height, y1, y2, y2 - height)])
        starts = np.minimum(starts, self.size - (width, height)).clip(min=0)
        candidates = np.hstack([starts, starts + np.array([width, height])])
        low, high = (
            np.maximum(candidates[:, None, :2], self.occupied[:, :2]),
            np.minimum(candidates[:, None, 2:], self.occupied[:, 2:]),
        )
        hidden = (high - low).clip(min=0).prod(2) / (self.occupied[:, 2:] - self.occupied[:, :2]).prod(1).clip(min=1)
        hidden[:, self.boxes :] *= 10  # Captions may barely touch.
        hidden[:, row] /= 2
        occlusion = hidden.max(1)
        best = np.maximum(occlusion, MAX_OCCLUSION / 3).argmin()  # Of those that hide little, the first
        if occlusion[best] > MAX_OCCLUSION and not is_required:
            return None
        self.occupied = np.vstack([self.occupied, candidates[best]])
        return candidates[best].tolist()
