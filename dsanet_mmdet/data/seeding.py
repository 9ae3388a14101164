"""Seeds augmentation by epoch and sample, so that it depends neither on the workers nor on a resume."""

import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from wrapt import ObjectProxy

LOADER_SETTINGS = ('num_workers', 'collate_fn', 'pin_memory', 'timeout', 'worker_init_fn', 'prefetch_factor')

Batch = list[tuple[int, tuple[int, ...]]]  # Each sample's index, and the keys of its seed


def seed_everything(*keys: int) -> None:
    """Seed the Python, NumPy and torch CPU generators from `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def build_seeded_loader(loader: DataLoader, seed: int, rank: int, done: int, endless: bool) -> DataLoader:
    """Return `loader`, seeded by `seed` and `rank`, without its first `done` batches.

    If `endless`, it advances through the epochs by itself.
    """
    return DataLoader(
        SeededSamples(loader.dataset),  # type: ignore[arg-type]
        batch_sampler=SeededBatches(loader.batch_sampler, (seed, rank), done, endless),  # type: ignore[arg-type]
        persistent_workers=loader.persistent_workers,
        **{name: getattr(loader, name) for name in LOADER_SETTINGS},
    )


class SeededBatches:
    """Wraps a batch sampler, and sends the keys of each sample's seed along with its index."""

    def __init__(self, batches: Any, keys: tuple[int, int], done: int, endless: bool) -> None:
        self.batches, self.keys, self.endless = batches, keys, endless
        self.sampler = batches.sampler  # `DistSamplerSeedHook` sets the epoch here.
        self.has_epochs = hasattr(self.sampler, 'epoch')
        self.first_epoch, self.skip = divmod(done, len(batches)) if self.has_epochs or not endless else (0, done)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for epoch in count(self.first_epoch) if self.endless else [getattr(self.sampler, 'epoch', 0)]:
            if self.has_epochs:
                self.sampler.set_epoch(epoch)
            skip, self.skip = self.skip, 0
            for number, batch in islice(enumerate(self.batches), skip, None):
                yield [(index, (*self.keys, epoch, number, position)) for position, index in enumerate(batch)]

    def __getattr__(self, name: str) -> Any:
        if name == 'batches':
            raise AttributeError(name)
        return getattr(self.batches, name)


class SeededSamples(ObjectProxy):
    """A proxy of a dataset that seeds each sample. Hooks read and modify the dataset through it."""

    def __getitems__(self, batch: Batch) -> list[Any]:
        samples = []
        for index, keys in batch:
            seed_everything(*keys)
            samples.append(self.__wrapped__[index])
        return samples

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return SeededSamples, (self.__wrapped__,)
