"""Detects a GPU that is present, but that this build of PyTorch cannot use."""

import os
import re
import shutil
import subprocess
import warnings
from typing import NamedTuple

import torch

CPU_FALLBACK_HINT = 'To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing.'
OTHER_BUILD = 'Install a torch and torchvision that suit it, as https://pytorch.org/get-started/locally/ shows.'


class GpuProblem(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f'{self.cause} {self.remedy} {CPU_FALLBACK_HINT}'


def find_gpu_problem() -> GpuProblem | None:
    """Return the cause and remedy if a GPU is present but unusable, or else None."""
    if os.environ.get('CUDA_VISIBLE_DEVICES', '0').strip() in ('', '-1'):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', UserWarning)
        if torch.cuda.is_available():
            return next(filter(None, map(_find_missing_kernels, range(torch.cuda.device_count()))), None)
    if not (card := _query_driver()):
        return None
    if torch.version.cuda is None:
        return GpuProblem(f'There is a GPU ({card}), but torch {torch.__version__} is built without CUDA.', OTHER_BUILD)
    cause = (
        f'There is a GPU ({card}), but torch cannot start CUDA {torch.version.cuda} on it. Its driver may be too old.'
    )
    return GpuProblem(cause, f'Update the driver, or use an older CUDA. {OTHER_BUILD}')


def _find_missing_kernels(index: int) -> GpuProblem | None:
    """Check the GPU `index`. A binary kernel runs on later GPUs of its generation, and PTX on any later GPU."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r'(sm|compute)_(\d+)(\d)', ' '.join(torch.cuda.get_arch_list()))
    runs = (
        (int(high), int(low)) <= (major, minor) and (kind == 'compute' or int(high) == major)
        for kind, high, low in built
    )
    if not built or any(runs):
        return None
    card = f'{torch.cuda.get_device_name(index)}, capability {major}.{minor}'
    return GpuProblem(f'torch {torch.__version__} has no kernels for this GPU ({card}).', OTHER_BUILD)


def _query_driver() -> str | None:
    if not (tool := shutil.which('nvidia-smi')):
        return None
    try:
        query = [tool, '--query-gpu=name,driver_version', '--format=csv,noheader']
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.strip().partition('\n')[0].replace(', ', ', driver ') or None
