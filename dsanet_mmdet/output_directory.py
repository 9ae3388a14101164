"""A directory that we write into, and that may hold the user's files too."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import compute_fingerprint, write_atomically

METADATA_DIRECTORY, BACKUP_PREFIX, PICTURES = '.dsanet', 'superseded_', Path('pictures')
LOCK_SECONDS = 10  # The workers of a killed run take a few seconds to notice.


class OutputDirectory:
    """Replaces, moves or deletes a file only if we wrote it, nobody has changed it since, and it is not an input.

    A journal has a line for each file: its role (by default its name), its name and its fingerprint. Lines are
    only ever added, so several processes can share it. Where a name is taken, our file gets a number.
    """

    def __init__(self, path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        self.path = Path(path)
        self.inputs = {os.path.realpath(given) for given in inputs}
        self.names: dict[str, str] = {}
        self._fingerprints: dict[str, set[str]] = defaultdict(set)
        self._journal = self.path / METADATA_DIRECTORY / 'files.jsonl'
        self._backup_name = BACKUP_PREFIX + time.strftime('%Y%m%d_%H%M%S')
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f'{self.path} is a file, and a directory is needed. Choose another.')
        for line in self._journal.read_bytes().splitlines() if self._journal.is_file() else ():
            with suppress(ValueError):  # A kill can cut a line short.
                self._apply(*json.loads(line))

    def find(self, role: str) -> Path | None:
        """Return the file with `role`, even if the user has edited it, or None."""
        return self.path / name if (name := self.names.get(role)) and (self.path / name).is_file() else None

    def has_written(self, path: Path) -> bool:
        """Return whether we wrote `path`, and it is unchanged."""
        known = self._fingerprints.get(self._get_relative_name(path))
        return known is not None and path.is_file() and compute_fingerprint(path) in known

    def write(self, name: str | Path, save: Callable[[Path], object], role: str | None = None) -> Path:
        """Write the file `name` atomically by calling `save`, record its `role`, and return its actual path."""
        role = role or str(name)
        path = next(
            path for path in iter_numbered_paths(self.path / name) if not os.path.lexists(path) or self.can_modify(path)
        )
        if path != self.path / name and path != self.find(role):
            print(f'{self.path / name} is not ours to replace, so the new file is {path.name}.', file=sys.stderr)
        with write_atomically(path) as partial:
            save(partial)
            self.note(role, path, compute_fingerprint(partial))  # First, so that no kill leaves a file of ours unknown.
        return path

    def write_text(self, name: str | Path, text: str, role: str | None = None) -> Path:
        """Write `text` as UTF-8. `name`, `role` and the result are as for `write`."""
        return self.write(name, lambda path: path.write_text(text, encoding='utf-8'), role)

    def reserve(self, name: str | Path) -> Path:
        """Create and return an empty file `name`, to fill and then `finish`. Earlier output is backed up."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        paths = iter_numbered_paths(self.path / name)
        while True:
            with suppress(FileExistsError, FileNotFoundError):  # Another process may be doing the same.
                if self.can_modify(path := next(paths)):
                    self.move_to_backup(path)
                path.touch(exist_ok=False)
                self.inputs.add(os.path.realpath(path))
                return path

    def finish(self, reserved: Path) -> None:
        """Record the completed file `reserved` in the journal."""
        self.note(self._get_relative_name(reserved), reserved, compute_fingerprint(reserved))

    def note(self, role: str, path: Path, fingerprint: str | None) -> None:
        """Record that `path`, with its `fingerprint`, has `role`. A `fingerprint` of None removes the entry."""
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        with self._journal.open('a', encoding='utf-8') as journal:
            journal.write('\n' + json.dumps([role, self._get_relative_name(path), fingerprint]))
        self._apply(role, self._get_relative_name(path), fingerprint)

    def remove(self, role: str, keep_backup: bool = False) -> None:
        """Remove `role`, and delete its file if it is unchanged. With `keep_backup`, move the file instead."""
        path = self.path / self.names[role]
        if self.can_modify(path):
            (self.move_to_backup if keep_backup else Path.unlink)(path)
        self.note(role, path, None)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Within this context, no other run can lock the directory."""
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._journal.with_name('lock'), timeout=LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(
                f'Another run is training in {self.path}. Stop it, or choose another --work-dir.'
            ) from error
        except NotImplementedError:
            pass  # Some network file systems have no locks.
        try:
            yield
        finally:
            lock.release()

    def can_modify(self, path: Path) -> bool:
        """Return whether `path` is our own unchanged output, and not an input."""
        return self.has_written(path) and os.path.realpath(path) not in self.inputs

    def move_to_backup(self, path: Path) -> None:
        """Move `path` into a timestamped backup directory."""
        inside = Path(self._get_relative_name(path))
        preferred = (
            path.parent / self._backup_name / path.name
            if inside.is_absolute()
            else self.path / self._backup_name / inside
        )
        preferred.parent.mkdir(parents=True, exist_ok=True)
        fingerprint, target = (
            compute_fingerprint(path),
            next(free for free in iter_numbered_paths(preferred) if not os.path.lexists(free)),
        )
        self.note(self._get_relative_name(path.rename(target)), target, fingerprint)

    def _get_relative_name(self, path: Path) -> str:
        """Return `path` relative to this directory where possible, so that the directory can be moved."""
        path, directory = Path(os.path.realpath(path.parent), path.name), os.path.realpath(self.path)
        return (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()

    def _apply(self, role: str, name: str, fingerprint: str | None) -> None:
        if fingerprint is None:
            self.names.pop(role, None)
            self._fingerprints.pop(name, None)
        else:
            self.names[role] = name
            self._fingerprints[name].add(fingerprint)


def is_auxiliary_directory(path: str) -> bool:
    """Return whether `path` holds our drawn pictures or backups, which are not part of a dataset."""
    parent, name = os.path.split(path)
    return (name == PICTURES.name or name.startswith(BACKUP_PREFIX)) and os.path.isdir(
        os.path.join(parent, METADATA_DIRECTORY)
    )


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then numbered variants of it: a.jpg, a_2.jpg, a_3.jpg and so on."""
    yield path
    yield from (path.with_stem(f'{path.stem}_{number}') for number in count(2))
