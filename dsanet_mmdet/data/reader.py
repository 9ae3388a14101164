"""The one reader of COCO files, behind the dataset, the metric and the check."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dsanet_mmdet.data.cache import Arrays, get_cached_arrays
from dsanet_mmdet.data.coco_json import Annotations, normalize_class_name, parse_annotations
from dsanet_mmdet.data.columns import JsonColumn
from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.image_check import ImageFiles, check_images, read_file_stamps
from dsanet_mmdet.data.image_paths import ImageFinder
from dsanet_mmdet.data.listing import find_images
from dsanet_mmdet.data.splits import SplitPaths
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import hash_file

MAX_FILE_BYTES = 8 * 2**30  # COCO train2017 has 0.44 GiB.
CLIP_TOLERANCE = 0.02  # COCO rounds x and width separately, to hundredths.
COCO_DOWNLOAD = """
For COCO 2017, download and unzip these into {root}:
  http://images.cocodataset.org/zips/train2017.zip
  http://images.cocodataset.org/zips/val2017.zip
  http://images.cocodataset.org/annotations/annotations_trainval2017.zip
That gives annotations/, train2017/ and val2017/ there. For data elsewhere, or your own, pass --data DIR."""

_in_use: WeakValueDictionary[str, Annotations] = WeakValueDictionary()


@dataclass(frozen=True)
class Split:
    """A checked annotation file with its images. Arrays (G,) have one row for each box."""

    path: Path
    directory: str
    annotations: Annotations
    files: ImageFiles
    digest: str  # Of the annotation file

    @property
    def title(self) -> str:
        return self.annotations.title or str(self.path)

    def __len__(self) -> int:
        return len(self.files.sizes)

    def get_image_path(self, row: int) -> str:
        """Return the path of the image `row`."""
        return os.path.join(self.directory, self.files.paths[row])

    def get_box_slice(self, row: int) -> slice:
        """Return the rows of the boxes that belong to the image `row`."""
        return slice(*np.searchsorted(self.annotations.images, [row, row + 1]).tolist())

    def compute_zooms(self, scale: Sequence[int], zoom_range: Sequence[float] | None = None) -> np.ndarray:
        """Return each image's resize factor (I,) for `scale` and `zoom_range`."""
        return compute_zooms(scale, self.files.sizes, zoom_range)

    @property
    def box_image_sizes(self) -> np.ndarray:
        """(G, 2) width and height of each box's image."""
        return self.files.sizes[self.annotations.images]

    @cached_property
    def corners(self) -> np.ndarray:
        """(G, 4) x1, y1, x2, y2, clipped to the image."""
        corners = self._compute_unclipped_corners()
        clipped = corners.clip(0, np.tile(self.box_image_sizes, 2))
        return np.where(np.abs(corners - clipped) > CLIP_TOLERANCE, clipped, corners)

    @cached_property
    def skipped(self) -> dict[str, np.ndarray]:
        """The boxes (G,) that training leaves out, as mmdet does, by reason."""
        no_area = (self.annotations.boxes[:, 2:] < 1).any(1)
        far_corners = np.minimum(self.corners[:, 2:], self.box_image_sizes)
        outside = (far_corners <= self.corners[:, :2].clip(min=0)).any(1) & ~no_area
        return {
            'without area (under 1 pixel wide or high)': no_area,
            'wholly outside their image': outside,
            'marked "ignore"': self.annotations.ignored & ~no_area & ~outside,
        }

    @cached_property
    def usable(self) -> np.ndarray:
        return ~np.any(list(self.skipped.values()), axis=0)

    @property
    def box_areas(self) -> np.ndarray:
        return (self.corners[:, 2:] - self.corners[:, :2]).prod(1)

    @property
    def clipped(self) -> np.ndarray:
        return (self.corners != self._compute_unclipped_corners()).any(1) & self.usable

    def _compute_unclipped_corners(self) -> np.ndarray:
        top_left, size = np.hsplit(self.annotations.boxes, 2)
        return np.hstack([top_left, top_left + size])


def read_split(path: str | Path, directory: str | Path) -> Split:
    """Return the COCO file `path`, checked against its images in `directory`. The result is cached."""
    path, directory = Path(path), str(directory)
    annotations, digest = _read_with_digest(path)
    if not os.path.isdir(directory or '.'):
        raise UserError(f'The image directory {directory} does not exist.{_format_download_hint(path)}')

    def is_current(arrays: Arrays) -> bool:
        files = _convert_from_arrays(ImageFiles, arrays)
        same_files = np.array_equal(files.stamps, read_file_stamps(directory, files.paths.tolist()))
        return str(arrays['digest']) == digest and same_files and _is_search_current(files, annotations, directory)

    arrays = get_cached_arrays(
        f'{path.resolve()} in {Path(directory).resolve()}',
        lambda: {**_convert_to_arrays(check_images(path, annotations, directory or '.')), 'digest': np.array(digest)},
        is_current,
    )
    return Split(path, directory, annotations, _convert_from_arrays(ImageFiles, arrays), digest)


def read_annotations(path: str | Path) -> Annotations:
    """Return the parsed COCO file `path`, without checking its images."""
    return _read_with_digest(Path(path))[0]


def read_classes(paths: SplitPaths) -> list[str]:
    """Return the class names of the split at `paths`."""
    if paths.is_class_directories:
        return list(list_class_directories(paths.images))
    if not (classes := read_annotations(paths.annotations).class_names.tolist()):
        raise UserError(f'{paths.annotations} has no categories. Export the labels again, with their classes.')
    return classes


def list_class_directories(root: Path) -> dict[str, Path]:
    """Return the subdirectories of `root` that have images, by class name."""
    if not root.is_dir():
        raise UserError(f'{root} does not exist. It needs one directory of images for each class. Or pass --data DIR.')
    return {
        normalize_class_name(path.name): path
        for path in sorted(root.iterdir())
        if path.is_dir() and find_images(path, 1)
    }


def map_labels_by_name(annotations: Annotations, classes: Sequence[str]) -> np.ndarray:
    """Return the index (G,) in `classes` of each box of `annotations`, matched by name, or -1."""
    labels = {normalize_class_name(name): label for label, name in enumerate(classes)}
    return np.array([labels.get(name, -1) for name in annotations.class_names.tolist()], np.int64)[annotations.classes]


def _read_with_digest(path: Path) -> tuple[Annotations, str]:
    if not path.is_file():
        raise UserError(f'The annotation file {path} does not exist.{_format_download_hint(path)}')
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f'{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB. Split it, or drop its masks.')
    digest = hash_file(path)
    if (annotations := _in_use.get(digest)) is None:
        arrays = get_cached_arrays(
            str(path.resolve()),
            lambda: {**_convert_to_arrays(parse_annotations(path, path.read_bytes())), 'digest': np.array(digest)},
            lambda arrays: str(arrays['digest']) == digest,
        )
        annotations = _in_use[digest] = _convert_from_arrays(Annotations, arrays)
    return annotations, digest


def _is_search_current(files: ImageFiles, annotations: Annotations, directory: str) -> bool:
    """Return whether a new search in `directory` would find the same `files`."""
    finder = ImageFinder(directory or '.')
    return all(
        finder.find(annotations.file_names[row]).path == files.paths[row] for row in np.flatnonzero(files.searched)
    )


def _format_download_hint(path: Path) -> str:
    if path.name in ('instances_train2017.json', 'instances_val2017.json'):
        return COCO_DOWNLOAD.format(root=path.absolute().parent.parent)
    return ' Check the path.'


def _convert_to_arrays(table: Annotations | ImageFiles) -> Arrays:
    arrays: Arrays = {}
    for name, column in vars(table).items():
        is_json = isinstance(column, JsonColumn)
        arrays |= {name: column.data, f'{name}.starts': column.starts} if is_json else {name: column}
    return arrays


def _convert_from_arrays[Table: (Annotations, ImageFiles)](kind: type[Table], arrays: Arrays) -> Table:
    def read_column(name: str) -> Any:
        return JsonColumn(arrays[name], arrays[f'{name}.starts']) if f'{name}.starts' in arrays else arrays[name]

    return kind(**{field.name: read_column(field.name) for field in fields(kind)})
