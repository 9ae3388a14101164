"""Columns of JSON values, held in two arrays.

A forked worker that reads a Python object writes to its reference count, and so copies its page. Arrays are
shared permanently, and go to and from the cache without pickling.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson


@dataclass(frozen=True)
class JsonColumn:
    data: np.ndarray  # uint8: every value's JSON text, each followed by a comma
    starts: np.ndarray  # (rows + 1,)

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> 'JsonColumn':
        """Return a column of `values`. A value of type `bytes` is taken as already encoded."""
        texts = [value if isinstance(value, bytes) else encode_json_value(value) for value in values]
        starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
        return cls(np.frombuffer(b','.join([*texts, b'']), np.uint8), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int | np.integer) -> Any:
        return orjson.loads(self.data[self.starts[row] : self.starts[row + 1] - 1].data)

    def tolist(self) -> list[Any]:
        """Return all values, decoded."""
        return orjson.loads(b'[' + self.data[:-1].tobytes() + b']')


def encode_json_value(value: Any) -> bytes:
    """Return `value` as JSON."""
    # A copy: orjson's own buffer keeps kilobytes of spare room, which adds up over a million values.
    return bytes(memoryview(orjson.dumps(value)))
