"""Atomic writes, hashes and fingerprints of files."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsanet_mmdet.errors import UserError

PARTIAL_SUFFIX = '.dsanet-partial'
SIGNATURE = 'dsanet-mmdet'  # Near one end of each file that we write to a path of the user's choice
END_BYTES = 2**16


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is complete and flushed."""
    partial = path.with_name(f'.{path.name[:200]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}')
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open('rb+') as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as partial:
        partial.write_text(text, encoding='utf-8')


def refuse_unless_ours(path: Path, flag: str) -> None:
    """Raise an error that names `flag` if `path` exists and lacks our `SIGNATURE`."""
    if os.path.lexists(path) and not (path.is_file() and SIGNATURE.encode() in _read_head_and_tail(path)):
        raise UserError(f'{path} exists, and dsanet-mmdet did not write it. Move it, or choose another {flag}.')


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open('rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def compute_fingerprint(path: Path) -> str:
    """Return the size of `path` and a hash of both its ends. A checkpoint ends with a checksum of each tensor."""
    return f'{path.stat().st_size}-{hashlib.sha256(_read_head_and_tail(path)).hexdigest()[:16]}'


def _read_head_and_tail(path: Path) -> bytes:
    with path.open('rb') as file:
        start = file.read(END_BYTES)
        file.seek(max(path.stat().st_size - END_BYTES, len(start)))
        return start + file.read()
