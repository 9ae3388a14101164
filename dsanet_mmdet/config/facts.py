"""The dataset statistics on which the final config depends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dsanet_mmdet.data.depth import PixelRange, infer_dataset_pixel_range
from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.reader import Split


@dataclass(frozen=True)
class DataFacts:
    """Arrays (G,) have a row for each box that is trained on."""

    classes: Sequence[str] = ()  # Those in the files that the data flags name
    train: Sequence[Split] = ()
    val: Sequence[Split] = ()
    held_out: Sequence[str] = ()  # Checksums of the sets from which validation images were taken

    @cached_property
    def image_sizes(self) -> np.ndarray:
        """The widths and heights (I, 2) of the training images."""
        return np.concatenate([np.zeros((0, 2), int), *(split.files.sizes for split in self.train)])

    @cached_property
    def box_sizes(self) -> np.ndarray:
        """(G, 2) widths and heights."""
        corners = np.concatenate([np.zeros((0, 4)), *(split.corners[split.usable] for split in self.train)])
        return corners[:, 2:] - corners[:, :2]

    @property
    def max_object_count(self) -> int:
        """The largest number of objects in one image."""
        splits = (*self.train, *self.val)
        return max((int(np.bincount(split.annotations.images, minlength=1).max()) for split in splits), default=0)

    @property
    def pixel_range(self) -> PixelRange | None:
        levels = np.concatenate([np.zeros((0, 2), int), *(split.files.levels for split in self.train)])
        return infer_dataset_pixel_range(deep) if len(deep := levels[levels[:, 1] >= levels[:, 0]]) else None

    def compute_box_zooms(self, scale: Sequence[int], zoom_range: Sequence[float] | None = None) -> np.ndarray:
        """Return the resize factor (G,) of each box's image, for `scale` and `zoom_range`."""
        return compute_zooms(scale, self._sizes_of_box_images, zoom_range)

    def compute_class_sides(self, scale: Sequence[int], zoom_range: Sequence[float] | None = None) -> np.ndarray:
        """Return each class's median box side in pixels, after resizing by `scale` and `zoom_range`."""
        sides = np.sqrt(self.box_sizes.prod(1)) * self.compute_box_zooms(scale, zoom_range)
        return np.array([np.median(sides[rows]) for rows in self._rows_by_class])

    @cached_property
    def _sizes_of_box_images(self) -> np.ndarray:
        sizes = [split.box_image_sizes[split.usable] for split in self.train]
        return np.concatenate(sizes)

    @cached_property
    def _rows_by_class(self) -> list[np.ndarray]:
        numbers: dict[str, int] = {}
        class_labels = (
            [numbers.setdefault(name, len(numbers)) for name in split.annotations.class_names.tolist()]
            for split in self.train
        )
        classes = (split.annotations.classes[split.usable] for split in self.train)
        labels = np.concatenate([np.array(ids, int)[rows] for ids, rows in zip(class_labels, classes, strict=True)])
        return [rows for rows in np.split(labels.argsort(), np.bincount(labels).cumsum()) if len(rows)]
