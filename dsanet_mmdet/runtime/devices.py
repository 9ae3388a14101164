"""What a job runs on, and in which precision."""

import os
import re
import warnings
from typing import NamedTuple

import torch
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed

from dsanet_mmdet.compat.apple_gpu import disable_apple_gpu
from dsanet_mmdet.compat.cpu_bf16 import has_native_cpu_bf16
from dsanet_mmdet.compat.cpu_distributed import init_dist_on_cpu
from dsanet_mmdet.errors import ResultWarning, UserError
from dsanet_mmdet.runtime.gpu_health import find_gpu_problem
from dsanet_mmdet.runtime.process import count_available_cores, get_process_count

DTYPES = {'bf16': torch.bfloat16, 'fp16': torch.float16, 'fp32': torch.float32}
WITHOUT_TENSOR_CORES = re.compile(r'GTX 16|MX ?[45]50|\bT\d{3,4}\b')  # Their fp16 convolutions give NaN.


class Devices(NamedTuple):
    kind: str = 'cpu'
    number: int = 1
    cores_per_process: int = 1
    fastest_precision: str = 'fp32'

    @classmethod
    def find(cls, launcher: str) -> 'Devices':
        """Return the devices of this job, whose processes were started by `launcher`."""
        cores = max(count_available_cores() // int(os.environ.get('LOCAL_WORLD_SIZE', '1')), 1)
        kind = select_device(needs_its_gpu=get_process_count(launcher) > 1)
        return cls(kind, get_process_count(launcher), cores, resolve_precision('auto', kind))


def select_device(requested: str | None = None, needs_its_gpu: bool = False) -> str:
    """Return `requested`, or else the GPU if there is one.

    An unusable GPU causes a warning, or with `needs_its_gpu` an error.
    """
    disable_apple_gpu()
    if requested and requested.startswith('mps'):
        raise UserError("Apple's GPU lacks operators that detection needs. Use device='cpu'.")
    if requested != 'cpu' and (problem := find_gpu_problem()):
        if needs_its_gpu or requested or get_device() == 'cuda':
            raise UserError(str(problem))
        warnings.warn(f'{problem.cause} The CPU is used. {problem.remedy}', ResultWarning, stacklevel=2)
    return requested or get_device()


def join_process_group(launcher: str, settings: dict) -> None:
    """Initialize torch.distributed for `launcher` with `settings`, unless it is 'none' or already initialized."""
    if launcher != 'none' and not is_distributed():
        (init_dist_on_cpu if get_device() == 'cpu' else init_dist)(launcher, **settings)


def resolve_precision(requested: str, device: str | torch.device) -> str:
    """Return `requested`, or for 'auto' the fastest precision that `device` supports in hardware."""
    if requested != 'auto':
        if requested not in DTYPES:
            raise UserError(f'precision must be auto, bf16, fp16 or fp32, got {requested!r}.')
        return requested
    device = torch.device(device)
    if device.type == 'cuda':
        generation = torch.cuda.get_device_capability(device)[0]
        has_fp16 = generation == 7 and not WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))
        return 'bf16' if generation >= 8 else 'fp16' if has_fp16 else 'fp32'
    return 'bf16' if device.type == 'cpu' and has_native_cpu_bf16() else 'fp32'
