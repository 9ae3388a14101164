"""Summarises a `torch.profiler` trace: kernels on a GPU, and operators on the CPU."""

from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

LISTED_KERNEL_COUNT, MAX_NAME_LENGTH = 12, 150


class KernelTime(NamedTuple):
    """The totals of one kernel for one step."""

    milliseconds: float
    call_count: float
    name: str


type Profile = list[KernelTime]  # Sorted by descending time


def create_profiler() -> profile:
    return profile(activities=[ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU])


def summarize_profile(profiler: profile, step_count: int) -> Profile:
    """Return the mean totals of each kernel over the `step_count` steps that `profiler` recorded."""
    events = profiler.key_averages()
    totals = [(e.self_device_time_total, e.count, e.key) for e in events if e.device_type == DeviceType.CUDA]
    totals = totals or [(e.self_cpu_time_total, e.count, e.key) for e in events]
    kernels = (
        KernelTime(microseconds / 1000 / step_count, count / step_count, name) for microseconds, count, name in totals
    )
    return sorted(kernels, reverse=True)


def format_profile(kernels: Profile) -> str:
    """Return the totals, and the slowest `kernels` as a Markdown code block."""
    milliseconds, call_count = sum(k.milliseconds for k in kernels), sum(k.call_count for k in kernels)
    rows = [
        f'{kernel.milliseconds:8.2f} ms {kernel.call_count:6.0f}  {_shorten_name(kernel.name)}'
        for kernel in kernels[:LISTED_KERNEL_COUNT]
    ]
    return '\n'.join([f'{call_count:,.0f} kernels take {milliseconds:.1f} ms a step.', '', '```', *rows, '```'])


def _shorten_name(name: str) -> str:
    for noise in ('void ', 'at::native::', '(anonymous namespace)::'):
        name = name.replace(noise, '')
    return name[:MAX_NAME_LENGTH]
