"""torch 2.6 and later load only weights, and mmengine's checkpoints also hold `HistoryBuffer` objects.

While mmengine reads a checkpoint, and only then, torch is allowed to rebuild those and NumPy's numeric
arrays. Nothing falls back to full unpickling. Can go when mmengine saves plain values.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from wrapt import wrap_function_wrapper

STATISTICS = ('min', 'max', 'current', 'mean')
NUMERIC_DTYPE_CODES = '?bBhHiIlLqQefd'


def _get_history_statistic(owner: object, name: str) -> Callable[..., Any]:
    """Answers to the name `getattr`, by which a pickled `HistoryBuffer` refers to its own methods."""
    if owner is not HistoryBuffer or name not in STATISTICS:
        raise ValueError(f'the checkpoint tries to run getattr({owner!r}, {name!r})')
    return getattr(HistoryBuffer, name)


def _list_safe_globals() -> list[Any]:
    rebuild_array, rebuild_scalar = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    allowed = [HistoryBuffer, np.ndarray, np.dtype, (_get_history_statistic, 'builtins.getattr')]
    allowed += {type(np.dtype(code)) for code in NUMERIC_DTYPE_CODES}
    for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):  # Written by NumPy 1 and by NumPy 2.
        allowed += [(rebuild_array, f'{module}._reconstruct'), (rebuild_scalar, f'{module}.scalar')]
    return allowed


def _load_with_safe_globals(load: Callable[..., Any], loader: type, args: tuple, kwargs: dict) -> Any:
    # Leaving the context removes its entries, so those that the user has added must not be among them.
    already_allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in _list_safe_globals() if entry not in already_allowed]):
        return load(*args, **kwargs)


def allow_stock_checkpoints(checkpoint: ModuleType) -> None:
    wrap_function_wrapper(checkpoint, 'CheckpointLoader.load_checkpoint', _load_with_safe_globals)
