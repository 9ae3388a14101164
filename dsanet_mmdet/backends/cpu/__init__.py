"""The fast path on a CPU: oneDNN's fused kernels, Winograd convolution and a sparse box tower."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmdet.models import BaseDetector
from torch import Tensor, nn

from dsanet_mmdet.backends.base import Backend
from dsanet_mmdet.backends.convolution import FusedConv2d
from dsanet_mmdet.backends.cpu.convolution import convolve_on_cpu
from dsanet_mmdet.backends.cpu.onednn_faults import guard_convolution, is_thin
from dsanet_mmdet.backends.cpu.sparse_tower import MAX_SPARSE_FRACTION, run_sparse_box_tower
from dsanet_mmdet.models.retina_head import TowerRunner
from dsanet_mmdet.runtime.devices import DTYPES

MAX_PIXELS_PER_CHUNK = 2**19  # In prediction. More would outgrow the cache.


class CpuBackend(Backend):
    def supports_channels_last(self, conv: nn.Conv2d) -> bool:
        return not is_thin(conv)

    def prepare_model(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                guard_convolution(module)
            if isinstance(module, FusedConv2d):
                module.kernel = convolve_on_cpu
        if isinstance(model, BaseDetector) and type(model).forward is BaseDetector.forward:
            model.forward = partial(_predict_in_chunks, model.forward)

    def get_tower_runners(self, precision: str) -> tuple[TowerRunner | None, TowerRunner | None]:
        runner = run_sparse_box_tower if DTYPES[precision] in MAX_SPARSE_FRACTION else None
        return runner, runner


def _predict_in_chunks(forward: Callable, inputs: Any, data_samples: Any = None, mode: str = 'tensor') -> Any:
    """The batch is already padded, so the results are those of the whole batch."""
    if mode != 'predict' or not isinstance(inputs, Tensor) or not data_samples:
        return forward(inputs, data_samples, mode)
    chunk_size = max(MAX_PIXELS_PER_CHUNK // inputs[0, 0].numel(), 1)
    chunks = (slice(start, start + chunk_size) for start in range(0, len(inputs), chunk_size))
    return [sample for chunk in chunks for sample in forward(inputs[chunk], data_samples[chunk], mode)]
