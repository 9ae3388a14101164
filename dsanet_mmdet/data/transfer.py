"""Sends a batch from a worker to the main process.

PyTorch moves every tensor through shared memory and a socket of its own. That suits images, but each image also
has four tiny tensors of labels, and receiving those would be most of the main process's work on a batch. And where
shared memory is small, as in Docker, a worker that runs out of it hangs.
"""

import io
import os
import pickle
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

SHARED_MEMORY = '/dev/shm'
MIN_FREE_BYTES, BATCHES_IN_FLIGHT = 2**30, 64  # Over all workers and devices


def collate_for_transfer(collate: Callable[[list], Any], samples: list) -> Any:
    """Return `collate(samples)`, serialized where that is faster to send or shared memory is too small."""
    if get_worker_info() is None:
        return collate(samples)
    if not _fits_in_shared_memory(samples):
        return SerializedBatch(samples, on_arrival=collate)  # Stacking in a worker would use shared memory too.
    batch = collate(samples)
    if isinstance(batch, dict) and 'data_samples' in batch:
        batch['data_samples'] = SerializedBatch(batch['data_samples'])
    return batch


def _fits_in_shared_memory(samples: list) -> bool:
    size = sum(getattr(sample.get('inputs'), 'nbytes', 0) for sample in samples if isinstance(sample, dict))
    needed = max(MIN_FREE_BYTES, BATCHES_IN_FLIGHT * size)
    return not os.path.isdir(SHARED_MEMORY) or shutil.disk_usage(SHARED_MEMORY).free > needed


class SerializedBatch:
    """Pickles `content` as one message, which unpickles to `content`, or to `on_arrival(content)`."""

    def __init__(self, content: Any, on_arrival: Callable | None = None) -> None:
        with io.BytesIO() as file:
            _TensorsAsArrays(file, pickle.HIGHEST_PROTOCOL).dump(content)
            self.message, self.on_arrival = file.getvalue(), on_arrival

    def __reduce__(self) -> tuple:
        return _unpack, (self.message, self.on_arrival)


def _unpack(message: bytes, on_arrival: Callable | None) -> Any:
    return on_arrival(pickle.loads(message)) if on_arrival else pickle.loads(message)


class _TensorsAsArrays(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if type(value) is torch.Tensor else NotImplemented
