"""The cores, process count and settings of this process. Our commands apply the settings, and an import does not."""

import ctypes
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from dsanet_mmdet.errors import UserError

WORLD_SIZE_VARIABLES = {'pytorch': 'WORLD_SIZE', 'slurm': 'SLURM_NTASKS', 'mpi': 'OMPI_COMM_WORLD_SIZE'}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
# oneDNN compiles kernels for each image shape, and by default remembers only a few shapes' worth.
KERNEL_CACHES = {'ONEDNN_PRIMITIVE_CACHE_CAPACITY': '16384', 'LRU_CACHE_CAPACITY': '16384'}

stop_callbacks: list[Callable[[], None]] = []  # What a command does at Ctrl-C or SIGTERM, before it exits


@contextmanager
def register_stop_callback(*actions: Callable[[], None]) -> Iterator[None]:
    """Within this context, a command calls `actions` on Ctrl-C or SIGTERM before it exits."""
    stop_callbacks.extend(actions)
    try:
        yield
    finally:
        del stop_callbacks[len(stop_callbacks) - len(actions) :]


def get_process_count(launcher: str) -> int:
    """Return the number of processes that `launcher` has started."""
    if launcher != 'none' and WORLD_SIZE_VARIABLES[launcher] not in os.environ:
        raise UserError(f'--launcher {launcher} needs {WORLD_SIZE_VARIABLES[launcher]} set. Use tools/dist_train.sh.')
    return 1 if launcher == 'none' else int(os.environ[WORLD_SIZE_VARIABLES[launcher]])


def count_available_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1


def select_fork_start_method() -> None:
    """Start workers by fork on Linux from the beginning, as mmengine's Runner does later.

    Under Python 3.14's default, forkserver, each worker repeats the slow imports, and a lock that a progress bar has
    created by then is reported as leaked when a command ends by `os._exit`.
    """
    if sys.platform == 'linux':
        multiprocessing.set_start_method('fork', force=True)


@cache
def tune_process() -> None:
    """Enlarge oneDNN's kernel caches, and make glibc reuse freed memory."""
    for name, value in KERNEL_CACHES.items():
        os.environ.setdefault(name, value)
    if platform.libc_ver()[0] == 'glibc':
        # glibc hands large blocks back to the system at once, so every step would fault its feature maps in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # A data loader's worker would otherwise hold on to a copy of all the free pages.
        os.register_at_fork(before=lambda: libc.malloc_trim(0))
