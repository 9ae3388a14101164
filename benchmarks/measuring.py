"""Time and peak memory, each contender in a process of its own."""

import logging
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.profiling import Profile

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


class Measurement(NamedTuple):
    seconds: float  # For one step or call
    mebibytes: float  # The peak: allocated on a GPU, resident on the CPU
    profile: Profile | None = None


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn'), initializer=_initialize_subprocess) as pool:
        return pool.submit(function, *args).result()


def read_clock() -> float:
    if DEVICE == 'cuda':
        torch.cuda.synchronize()
    return time.perf_counter()


def read_resident_memory(field: str = 'VmHWM') -> float:
    """In MiB: the peak by default, or with 'VmRSS' the present."""
    return int(re.findall(rf'{field}:\s+(\d+)', Path('/proc/self/status').read_text())[0]) / 1024


def read_peak_memory() -> float:
    return torch.cuda.max_memory_allocated() / 2**20 if DEVICE == 'cuda' else read_resident_memory()


def reset_peak_gpu_memory() -> None:
    if DEVICE == 'cuda':
        torch.cuda.reset_peak_memory_stats()


def measure(work: Callable[[], Any], repeats: int = 5, warm_up: int = 1) -> Measurement:
    """The time is the median call. The memory is what `work` adds to what was in use before it."""
    reset_peak_gpu_memory()
    if DEVICE == 'cpu':
        Path('/proc/self/clear_refs').write_text('5')
    before, times = read_peak_memory(), []
    for _ in range(warm_up + repeats):
        start = read_clock()
        work()
        times.append(read_clock() - start)
    return Measurement(statistics.median(times[warm_up:]), read_peak_memory() - before)


def format_median_and_range(values: Sequence[float]) -> str:
    """The median, and the range of the rounds."""
    return f'{statistics.median(values):.2f}' + (f' ({min(values):.2f}–{max(values):.2f})' if len(values) > 1 else '')


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [header, ['---'] * len(header), *rows]
    print(f'\n{title}\n', *(f'| {" | ".join(line)} |' for line in lines), sep='\n', flush=True)


def _initialize_subprocess() -> None:
    warnings.simplefilter('ignore')
    logging.disable(logging.WARNING)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    multiprocessing.set_start_method('fork', force=True)  # As in a process that a user starts.
