"""The detections in one image."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from dsanet_mmdet.data.drawing import draw_boxes
from dsanet_mmdet.data.images import convert_to_bgr
from dsanet_mmdet.errors import UserError, suggest_nearest
from dsanet_mmdet.inference.sources import ImageLike, convert_to_pixels

PICTURE_SIDES = (640, 2000)  # Smaller pictures have no room for captions, and larger ones are slow to open.


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's objects, from the highest score down. Index it with a number, a slice, a list or a mask."""

    boxes: np.ndarray  # (P, 4) x1, y1, x2, y2, in the pixels of the upright image
    scores: np.ndarray  # (P,)
    labels: np.ndarray  # (P,) indices into `classes`
    names: list[str]
    classes: tuple[str, ...] = field(default=(), repr=False)  # All that the model knows
    # Only from `Detector.stream`
    source: str | None = None
    frame: int | None = None  # In a video, or in a file with several pages
    image: np.ndarray | None = field(default=None, repr=False)  # (H, W, 3), RGB

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> 'Detections':
        rows = np.atleast_1d(np.arange(len(self))[index])
        columns = {name: getattr(self, name)[rows] for name in ('boxes', 'scores', 'labels')}
        return replace(self, names=[self.names[row] for row in rows], **columns)

    def filter(
        self, names: str | Iterable[str] | None = None, min_score: float = 0, min_area: float = 0
    ) -> 'Detections':
        """Return the detections of the classes `names`, with at least `min_score` and `min_area` pixels."""
        selected = None if names is None else {names} if isinstance(names, str) else set(names)
        if self.classes and (unknown := (selected or set()).difference(self.classes)):
            name = str(min(unknown))
            raise UserError(f'The model has no class {name!r}. The nearest is {suggest_nearest(name, self.classes)!r}.')
        is_selected = np.array([selected is None or name in selected for name in self.names], bool)
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)
        return self[is_selected & (self.scores >= min_score) & (areas >= min_area)]

    def draw(self, image: ImageLike | None = None, *, bgr: bool = False, side: int | None = None) -> Image.Image:
        """Return `image` with the boxes, at a longer side of `side`.

        An array is RGB unless `bgr`. A streamed result has its image already.
        """
        if image is None and self.image is None:
            raise UserError('Pass the image to draw on: detections.draw(image).')
        pixels = convert_to_bgr(
            convert_to_pixels(self.image, False) if image is None else convert_to_pixels(image, bgr)
        )
        captions = [f'{name} {score:.2f}' for name, score in zip(self.names, self.scores, strict=True)]
        side = side or int(np.clip(max(pixels.shape[:2]), *PICTURE_SIDES))
        return draw_boxes(pixels, self.boxes, self.labels.tolist(), captions, side)

    def to_records(self) -> list[dict]:
        """Return one dict of plain values for each detection, for JSON or `pandas.DataFrame`."""
        origin = {name: value for name in ('source', 'frame') if (value := getattr(self, name)) is not None}
        rows = zip(self.names, self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            {**origin, 'name': name, 'label': label, 'score': score, 'x1': x1, 'y1': y1, 'x2': x2, 'y2': y2}
            for name, label, score, (x1, y1, x2, y2) in rows
        ]

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, for that library's trackers, zones and annotators."""
        try:
            import supervision
        except ImportError as error:
            raise UserError('to_supervision needs that library: pip install supervision') from error
        columns: dict = dict(xyxy=self.boxes.copy(), confidence=self.scores.copy(), class_id=self.labels.astype(int))
        return supervision.Detections(**columns, data={'class_name': np.array(self.names, str)})
