"""The tables and the deep check of `dsanet check-data`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from rich.table import Table
from rich.text import Text

from dsanet_mmdet.data.image_check import refuse_images
from dsanet_mmdet.data.images import UnreadableImageError, read_image
from dsanet_mmdet.data.reader import Split, map_labels_by_name

COCO_AREA_LIMITS = (32**2, 96**2)


class AnchorCoverage(NamedTuple):
    """What a config can match: images are resized within `scale`, and boxes under `min_area` fit no anchor."""

    scale: tuple[int, int]
    min_area: float
    heading: str = 'too small for any anchor'
    zoom_range: tuple[float, float] | None = None

    def find_small_boxes(self, split: Split) -> np.ndarray:
        """Return a mask (G,) of the usable boxes of `split` that are below `min_area` after resizing."""
        zoom = split.compute_zooms(self.scale, self.zoom_range)[split.annotations.images]
        return split.usable & (split.box_areas * zoom**2 < self.min_area)


def build_class_table(splits: dict[str, Split]) -> Table:
    """Return a table of the image and box counts of each class in `splits`."""
    classes = list(dict.fromkeys(name for split in splits.values() for name in split.annotations.class_names.tolist()))
    columns = {}
    for name, split in splits.items():
        labels = map_labels_by_name(split.annotations, classes)
        pairs = np.unique(split.annotations.images * len(classes) + labels)
        columns[f'{name} images'] = np.bincount(pairs % len(classes), minlength=len(classes))
        columns[f'{name} boxes'] = np.bincount(labels, minlength=len(classes))
    return _build_table(
        'class', classes, {name: [f'{count:,}' for count in counts] for name, counts in columns.items()}
    )


def build_size_table(splits: dict[str, Split], coverage: AnchorCoverage | None) -> Table:
    """Return a table of the box sizes in `splits`, with the number that the anchors' `coverage` misses."""
    rows = ['small (under 32x32)', 'medium', 'large (over 96x96)', 'side in pixels: least / median / greatest']
    if coverage is not None:
        rows.append(f'{coverage.heading} at {coverage.scale[0]}x{coverage.scale[1]}')
    columns = {}
    for name, split in splits.items():
        areas = split.box_areas[split.usable]
        cells = [f'{count:,}' for count in np.bincount(np.digitize(areas, COCO_AREA_LIMITS), minlength=3)]
        cells.append(' / '.join(f'{area**0.5:.0f}' for area in np.quantile(areas, [0, 0.5, 1])) if len(areas) else '')
        columns[name] = cells if coverage is None else [*cells, f'{coverage.find_small_boxes(split).sum():,}']
    return _build_table('box size', rows, columns)


def decode_every_image(split: Split) -> None:
    """Decode each image of `split` in full, and raise an error that lists the unreadable ones."""

    def find_problem(row: int) -> str | None:
        try:
            read_image(split.get_image_path(row))
        except UnreadableImageError as error:
            return f'images[{row}]: {error}'
        return None

    with ThreadPoolExecutor() as pool:
        problems = list(filter(None, pool.map(find_problem, range(len(split)))))
    refuse_images(split.title, problems, 'Restore these files, or remove their records.')


def _build_table(title: str, rows: Sequence[str], columns: dict[str, list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(title, overflow='fold')
    for name in columns:
        table.add_column(name, justify='right')
    for cells in zip(rows, *columns.values(), strict=True):
        table.add_row(*map(Text, cells))  # As Text, or brackets in a class name would be read as markup.
    return table
