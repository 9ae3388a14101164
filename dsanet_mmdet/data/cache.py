"""Keeps the results of a finished check in the user's cache directory, never beside the data."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from dsanet_mmdet.files import write_atomically, write_text

Arrays = dict[str, np.ndarray]

VERSION = 3  # Raise it when what is cached, or how it is checked, changes.


def get_cached_arrays(subject: str, compute: Callable[[], Arrays], is_current: Callable[[Arrays], bool]) -> Arrays:
    """Return the cached arrays for `subject` if `is_current` accepts them, or else cache those of `compute`.

    Of several processes that ask at once, one computes and the others wait for it. They all check at the same
    time that it is current. A cache that cannot be read or written only costs time.
    """
    path = _get_cache_path(subject).with_suffix('.npz')
    while True:
        seen = _get_file_stamp(path)
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:
            if is_current(arrays := dict(stored)):
                return arrays
        with _lock_file(path):
            if _get_file_stamp(path) == seen:  # Or another process has just stored them.
                arrays = compute()
                with suppress(OSError), write_atomically(path) as partial, partial.open('wb') as file:
                    np.savez(file, **arrays)  # type: ignore[arg-type]
                return arrays


def get_cached_files(subject: str, state: str, compute: Callable[[], dict[str, bytes]]) -> Path:
    """Return the cache directory for `subject`, with the files that `compute` returns. A new `state` rewrites them."""
    with _lock_file(directory := _get_cache_path(f'files of {subject}')):
        with suppress(OSError):
            stored, *names = (directory / 'state').read_text().split()
            if stored == state and all((directory / name).is_file() for name in names):
                return directory
        files = compute()
        try:
            directory.mkdir(exist_ok=True)
            (directory / 'state').unlink(missing_ok=True)
            write_text(directory / 'state', '')
        except OSError:
            directory = Path(tempfile.mkdtemp(dir=_get_temporary_directory().name))
        for name, content in files.items():
            with write_atomically(directory / name) as partial:
                partial.write_bytes(content)
        write_text(directory / 'state', ' '.join([state, *files]))
        return directory


def _get_cache_path(subject: str) -> Path:
    directory = Path(os.environ.get('DSANET_CACHE') or user_cache_path('dsanet-mmdet')).absolute()
    return directory / hashlib.sha256(os.fsencode(f'{VERSION} {subject}')).hexdigest()[:32]


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            held.enter_context(FileLock(path.with_suffix('.lock')))
        yield


def _get_file_stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (stat := path.stat()).st_ino, stat.st_mtime_ns
    return None


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()
