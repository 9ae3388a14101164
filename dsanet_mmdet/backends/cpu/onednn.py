"""oneDNN's fused convolutions and packed weights, which PyTorch offers only as its compiler's private operators."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

OPS: Any = torch.ops.mkldnn


@cache
def supports_dtype(dtype: torch.dtype) -> bool:
    """Return whether to use these operators. They are measured on x86, where bf16 needs AVX-512 or AVX-NE-CONVERT."""
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith('AVX')
    return is_x86 and (dtype == torch.float32 or (dtype == torch.bfloat16 and OPS._is_mkldnn_bf16_supported()))


class Geometry(NamedTuple):
    padding: Sequence[int] = (0, 0)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


class PackedWeight:
    """The weight `compute_weight()` in the layout that the kernel reads, which depends on the input's shape."""

    def __init__(self, compute_weight: Callable[[], Tensor], geometry: Geometry) -> None:
        self.compute_weight, self.geometry = compute_weight, geometry
        self.by_shape: dict[torch.Size, Tensor] = {}
        self.by_layout: dict[bytes, Tensor] = {}

    def get_for_input(self, x: Tensor) -> Tensor:
        """Return the weight for inputs of the shape of `x`. Shapes that need the same layout share one copy."""
        if x.shape not in self.by_shape:
            packed = OPS._reorder_convolution_weight(self.compute_weight(), *self.geometry, list(x.shape))
            layout = OPS._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self.by_shape[x.shape] = self.by_layout.setdefault(layout, packed)
        return self.by_shape[x.shape]


def run_fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    applies_relu: bool = False,
    shortcut: Tensor | None = None,
) -> Tensor:
    """Return relu(conv(x) + shortcut), computed in one pass and without gradients. It may overwrite `shortcut`."""
    if shortcut is None:
        return OPS._convolution_pointwise(x, weight, bias, *geometry, 'relu' if applies_relu else 'none', [], '')
    activation = 'relu' if applies_relu else None
    # In another layout it would fall back to a kernel that has no bf16.
    shortcut, x = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (shortcut, x))
    return OPS._convolution_pointwise_.binary(shortcut, x, weight, bias, *geometry, 'add', None, activation, [], None)
