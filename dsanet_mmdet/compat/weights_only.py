"""mmengine passes no `weights_only` to torch, and torch.hub, which reads URLs for it, unpickles in full.

Can go when mmengine's loaders take that argument.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SETTINGS = {'TORCH_FORCE_WEIGHTS_ONLY_LOAD': '1', 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': '0'}


@contextmanager
def force_weights_only() -> Iterator[None]:
    """A context in which no `torch.load` runs code."""
    before = {name: os.environ[name] for name in SETTINGS if name in os.environ}
    os.environ.update(SETTINGS)
    try:
        yield
    finally:
        for name in SETTINGS:
            del os.environ[name]
        os.environ.update(before)
