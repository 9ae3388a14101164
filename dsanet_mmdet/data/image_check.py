"""Checks an annotation file against its images."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dsanet_mmdet.data.box_format import PIXELS, infer_box_format
from dsanet_mmdet.data.coco_json import Annotations
from dsanet_mmdet.data.columns import JsonColumn
from dsanet_mmdet.data.image_paths import ImageFinder
from dsanet_mmdet.data.images import QUARTER_TURNS, Probe, UnreadableImageError, probe_image
from dsanet_mmdet.errors import UserError, format_truncated


@dataclass(frozen=True)
class ImageFiles:
    """One row for each of the annotations' images."""

    paths: JsonColumn  # To be joined to the image directory
    sizes: np.ndarray  # (I, 2) widths and heights of the pictures that were labelled
    orientations: np.ndarray  # (I,) EXIF orientations
    upright: np.ndarray  # (I,) whether the labelling tool applied the orientation
    searched: np.ndarray  # (I,) whether the file is somewhere else than its name says
    levels: np.ndarray  # (I, 2) the darkest and brightest value, or (0, -1) in an 8-bit image
    stamps: np.ndarray  # (I, 2) file sizes and modification times


def check_images(path: Path, annotations: Annotations, directory: str) -> ImageFiles:
    """Find and validate the images in `directory` for the `annotations` of the file `path`."""
    matches, title = ImageFinder(directory).find_all(annotations.file_names.tolist()), annotations.title or path
    paths, searched = [image.path for image in matches], np.array([image.was_searched for image in matches], bool)
    table, unreadable = probe_images([os.path.join(directory, image.path) if image.path else '' for image in matches])
    causes = ((row, image.problem or unreadable.get(row)) for row, image in enumerate(matches))
    problems = [f'images[{row}]: {cause}' for row, cause in causes if cause]
    refuse_images(title, problems, f'Check that they belong in {directory}, and restore them or remove their records.')
    shown_sizes, orientations, levels = table[:, :2], table[:, 2], table[:, 3:]
    problems = _find_shared_files(annotations.file_names.tolist(), paths, searched)
    refuse_images(title, problems, 'Give each record its path under the image directory.')

    upright = np.where(
        annotations.upright < 0, _is_labelled_upright(annotations, shown_sizes, orientations), annotations.upright > 0
    )
    sizes = np.where((~upright & np.isin(orientations, QUARTER_TURNS))[:, None], shown_sizes[:, ::-1], shown_sizes)
    stated = annotations.sizes
    problems = [
        f'images[{row}]: {paths[row]} is {sizes[row, 0]}x{sizes[row, 1]}, but its record says '
        f'{stated[row, 0]}x{stated[row, 1]}'
        for row in np.flatnonzero(((stated != sizes) & (stated != 0)).any(1))
    ]
    remedy = 'Use the images at the size at which they were labelled, or correct the widths, heights and boxes.'
    refuse_images(title, problems, remedy)
    _refuse_other_box_formats(title, annotations, sizes)
    return ImageFiles(
        JsonColumn.from_values(paths),
        sizes,
        orientations,
        upright,
        searched,
        levels,
        read_file_stamps(directory, paths),
    )


def read_file_stamps(directory: str, paths: list[str]) -> np.ndarray:
    """Return the sizes and modification times (I, 2) of `paths` in `directory`."""
    stats = (os.stat(os.path.join(directory, path)) for path in paths)
    return np.fromiter(((stat.st_size, stat.st_mtime_ns) for stat in stats), (np.int64, 2), len(paths))


def probe_images(paths: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Return a `Probe` row (I, 5) for each of `paths`, and the error of each unreadable row. '' is skipped."""
    table, problems = np.zeros((len(paths), len(Probe._fields)), np.int64), {}

    def probe(rows: range) -> int:
        for row in (row for row in rows if paths[row]):
            try:
                table[row] = _probe_cached(paths[row], (stat := os.stat(paths[row])).st_size, stat.st_mtime_ns)
            except (OSError, UnreadableImageError) as error:
                problems[row] = f'{paths[row]} is missing' if isinstance(error, OSError) else str(error)
        return len(rows)

    batches = (range(start, min(start + 64, len(paths))) for start in range(0, len(paths), 64))
    bar = tqdm(total=len(paths), desc='Checking images', unit='', delay=3, leave=False, disable=None)
    # Filters are shared between threads, and this restores them.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, bar:
        for done in pool.map(probe, batches):
            bar.update(done)
    return table, dict(sorted(problems.items()))


@lru_cache(maxsize=2**18)  # Converting, splitting and training all ask about the same files.
def _probe_cached(path: str, *stamp: int) -> Probe:
    return probe_image(path)


def refuse_images(title: object, problems: list[str], remedy: str) -> None:
    """Raise an error that lists the `problems` of the dataset `title`, if there are any, and the `remedy`."""
    if problems:
        listed = format_truncated(problems, separator='\n  ')
        raise UserError(f'{title}: {len(problems):,} of its images cannot be used:\n  {listed}\n{remedy}')


def _find_shared_files(file_names: list[str], paths: list[str], searched: np.ndarray) -> list[str]:
    """Return a message for each record whose searched path belongs to another record too."""
    first_rows: dict[str, int] = {}
    problems = []
    for row, path in enumerate(paths):
        first = first_rows.setdefault(os.path.normpath(path), row)
        if file_names[first] != file_names[row] and (searched[first] or searched[row]):
            problems.append(f'images[{row}]: {file_names[row]} and {file_names[first]} both fit only {path}')
    return problems


def _is_labelled_upright(annotations: Annotations, shown_sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return whether each image was labelled after EXIF rotation. For quarter turns, the recorded size shows it."""
    tells = np.isin(orientations, QUARTER_TURNS) & (shown_sizes[:, 0] != shown_sizes[:, 1])
    as_shown = tells & (annotations.sizes == shown_sizes).all(1)
    as_stored = tells & (annotations.sizes == shown_sizes[:, ::-1]).all(1)
    # Others show it upright but record the stored size. Then boxes stick out of that size, and fit the other.
    far_corners = annotations.boxes[:, :2] + annotations.boxes[:, 2:] - PIXELS
    in_doubt = as_stored[annotations.images]
    outside_stored = in_doubt & (far_corners > annotations.sizes[annotations.images]).any(1)
    outside_shown = in_doubt & (far_corners > shown_sizes[annotations.images]).any(1)
    if outside_stored.sum() > outside_shown.sum():
        return np.ones_like(tells)  # Their sizes are then refused.
    if as_stored.any() and not as_shown.any():
        return orientations == 1  # The same tool labelled the photos whose size cannot tell.
    return ~as_stored


def _refuse_other_box_formats(path: object, annotations: Annotations, sizes: np.ndarray) -> None:
    if suspicion := infer_box_format(annotations.boxes, annotations.areas, sizes[annotations.images]):
        box_format, row = suspicion
        image = annotations.images[row]
        raise UserError(
            f'{path}: the boxes look like {box_format}. For example, {annotations.file_names[image]} is '
            f'{sizes[image, 0]}x{sizes[image, 1]} and has the bbox {annotations.boxes[row].tolist()}. '
            "Convert them to COCO's [x, y, width, height], in pixels."
        )
