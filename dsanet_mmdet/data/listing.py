"""Lists the files under a directory, and classifies them by suffix."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NoReturn

HEIF_SUFFIXES = {'.heic', '.heif', '.hif'}
# These are images too, so they are reported and not skipped.
UNSUPPORTED_SUFFIXES = {'.cr2', '.cr3', '.nef', '.arw', '.dng', '.orf', '.rw2', '.raf', '.dcm', '.jxl', '.exr', '.psd'}
UNSUPPORTED_SUFFIXES |= {'.czi', '.nd2', '.svs', '.fits', '.tga'}
IMAGE_SUFFIXES = {'.jpg', '.jpeg', '.jpe', '.jfif', '.mpo', '.png', '.bmp', '.webp', '.tif', '.tiff', '.gif', '.avif'}
IMAGE_SUFFIXES |= {'.ppm', '.pgm', '.pnm', '.jp2', *HEIF_SUFFIXES, *UNSUPPORTED_SUFFIXES}
VIDEO_SUFFIXES = {'.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg', '.wmv', '.ts', '.mts', '.m2ts'}
VIDEO_SUFFIXES |= {'.flv', '.3gp', '.ogv'}


def get_suffix(path: str | Path) -> str:
    """Return the extension of `path` in lower case."""
    return os.path.splitext(path)[1].lower()


def is_hidden(path: str) -> bool:
    """Return whether `path` is a hidden file or an artefact of macOS, such as `._a.jpg`."""
    return os.path.basename(path).startswith('.') or os.path.basename(path) == '__MACOSX'


def list_files(directory: str | Path, is_excluded: Callable[[str], bool] = is_hidden) -> Iterator[str]:
    """Yield the files under `directory` in sorted order, except those that `is_excluded` matches.

    Symbolic links are followed, and each directory is listed once.
    """

    def raise_error(error: OSError) -> NoReturn:
        raise error

    seen = set()
    for parent, directories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            directories.clear()
            continue
        seen.add(real)
        kept = (name for name in directories if not is_excluded(os.path.join(parent, name)))
        directories[:] = sorted(kept, key=lambda name: (os.path.islink(os.path.join(parent, name)), name))
        yield from (path for name in sorted(names) if not is_excluded(path := os.path.join(parent, name)))


def find_images(directory: Path, limit: int | None = None) -> list[Path]:
    """Return up to `limit` image files under `directory`."""
    return list(islice((Path(path) for path in list_files(directory) if get_suffix(path) in IMAGE_SUFFIXES), limit))
