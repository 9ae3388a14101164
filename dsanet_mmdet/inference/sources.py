"""Converts a detector's inputs to pixels: files, directories and video, one frame at a time."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL import Image

from dsanet_mmdet.data.images import UnreadableImageError, count_pages, decode_pixels, is_image, read_pixels
from dsanet_mmdet.data.listing import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix, is_hidden, list_files
from dsanet_mmdet.errors import UserError, format_truncated
from dsanet_mmdet.inference.video import VideoReader
from dsanet_mmdet.output_directory import METADATA_DIRECTORY, OutputDirectory

ImageLike = str | os.PathLike | bytes | bytearray | memoryview | np.ndarray | Image.Image

MULTI_PAGE_SUFFIXES = ('.tif', '.tiff', '.gif', '.webp', '.png', '.avif')
SYSTEM_FILE_PREFIXES = ('._', '.DS_Store', '__MACOSX', '.git', METADATA_DIRECTORY)


class Source(NamedTuple):
    path: Path
    name: Path  # Under the directory that was given, which the outputs mirror

    @property
    def is_video(self) -> bool:
        return get_suffix(self.path) in VIDEO_SUFFIXES


class Frame(NamedTuple):
    source: Source
    read: Callable[[], np.ndarray]  # Gives what `read_pixels` does, or raises UnreadableImageError
    number: int | None = None  # In a video, or in a file with several pages
    seconds: float | None = None  # In a video


def find_sources(inputs: Sequence[Path], out: OutputDirectory | None = None) -> list[Source]:
    """Return each image and video in `inputs` once, without earlier results in `out`. Print what is skipped."""
    sources: dict[str, Source] = {}
    skipped = defaultdict(list)

    def is_excluded(path: str) -> bool:
        if is_hidden(path) and not os.path.basename(path).startswith(SYSTEM_FILE_PREFIXES):
            skipped['hidden files or directories'].append(path)
        return is_hidden(path)

    for given in inputs:
        is_asked_for = out is None or out.path.resolve() in given.resolve().parents
        for path in map(Path, list_files(given, is_excluded)) if given.is_dir() else [given]:
            if out and not is_asked_for and out.has_written(path):
                skipped[f'files that an earlier command wrote into {out.path}'].append(str(path))
            elif path == given or get_suffix(path) in IMAGE_SUFFIXES | VIDEO_SUFFIXES or is_image(path):
                name = Path(path.name) if path == given else path.relative_to(given)
                sources.setdefault(os.path.abspath(path), Source(path, name))
            else:
                skipped['files that are neither images nor video'].append(str(path))
    for what, paths in skipped.items():
        print(f'Skipped {len(paths):,} {what}: {format_truncated(paths, 3)}', file=sys.stderr)
    if not any(source.path.exists() for source in sources.values()):
        raise UserError(f'There is no image or video at {", ".join(map(str, inputs))}. Check the path.')
    return list(sources.values())


def count_frames(source: Source) -> int:
    """Return the number of frames that the header of `source` declares, or 1 for an image."""
    return VideoReader(source.path).count_frames() if source.is_video else 1


def iter_frames(source: Source) -> Iterator[Frame]:
    """Yield the frames or pages of `source`. A damaged file yields a frame whose `read` raises the error."""
    try:
        if source.is_video:
            for number, (pixels, seconds) in enumerate(VideoReader(source.path)):
                yield Frame(source, pixels.view, number, seconds)
        else:
            pages = count_pages(source.path) if get_suffix(source.path) in MULTI_PAGE_SUFFIXES else 1
            for page in range(pages):
                yield Frame(source, partial(read_pixels, source.path, page=page), page if pages > 1 else None)
    except UnreadableImageError as error:
        yield Frame(source, partial(_raise_error, error))


def convert_to_pixels(image: Any, bgr: bool) -> np.ndarray:
    """Return the result of `read_pixels` for the `ImageLike` `image`. An array is RGB unless `bgr`."""
    if isinstance(image, bytes | bytearray | memoryview):
        return read_pixels(bytes(image))
    if isinstance(image, Image.Image):
        return decode_pixels(image)
    if isinstance(image, str | os.PathLike):
        return read_pixels(Path(image))
    if not isinstance(image, np.ndarray):
        raise UserError(
            f"An image is a path, a file's bytes, a PIL image or a NumPy array, got {type(image).__name__}."
        )
    if (
        image.dtype not in (np.uint8, np.uint16)
        or image.ndim < 2
        or image.shape[2:] not in ((), (3,), (4,))
        or not image.size
    ):
        raise UserError(
            f'An image array is uint8 or uint16, of shape (H, W, 3) or (H, W). Got {image.dtype}, {image.shape}.'
        )
    return np.ascontiguousarray(image if image.ndim == 2 else image[..., :3] if bgr else image[..., 2::-1])


def _raise_error(error: Exception) -> NoReturn:
    raise error
