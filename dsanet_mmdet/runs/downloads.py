"""Downloads checkpoints by URL into torch's cache, which on its own keeps a truncated file permanently."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner import checkpoint

from dsanet_mmdet.compat.patching import patch_attribute
from dsanet_mmdet.compat.weights_only import force_weights_only
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import hash_file
from dsanet_mmdet.runs.zoo import apply_mirror, is_zoo_url

HASH_IN_NAME = re.compile(r'-([0-9a-f]{8})\.pth$')


@contextmanager
def load_safely() -> Iterator[None]:
    """Within this context, mmengine's loaders verify what they download, and run no code from a checkpoint."""
    with force_weights_only(), patch_attribute(checkpoint, 'load_url', load_verified_url):
        yield


def load_verified_url(url: str, model_dir: str | None = None, map_location: Any = None, progress: bool = True) -> Any:
    """Like `torch.hub.load_state_dict_from_url`, but a corrupt cached file is replaced, and no new one is kept."""
    path = Path(model_dir or Path(torch.hub.get_dir(), 'checkpoints'), PurePosixPath(urlparse(url).path).name)
    # Elsewhere than in the zoo, such digits may be a date or a commit.
    expected_hash = match[1] if (match := HASH_IN_NAME.search(path.name)) and is_zoo_url(url) else None
    if path.is_file() and expected_hash and not hash_file(path).startswith(expected_hash):
        path.unlink(missing_ok=True)
    elif path.is_file():
        with suppress(Exception):  # A truncated file can fail anywhere in the unpickler.
            return torch.load(path, map_location, weights_only=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(apply_mirror(url), str(path), expected_hash, progress)
    except (HTTPException, OSError, RuntimeError) as error:  # The last is for a wrong hash.
        raise UserError(
            f'Could not fetch {apply_mirror(url)} ({error}). Try again, or download it and pass the file.'
        ) from error
    try:
        return torch.load(path, map_location, weights_only=True)
    except Exception:
        path.unlink(missing_ok=True)
        raise
