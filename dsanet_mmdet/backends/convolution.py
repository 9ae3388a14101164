"""A convolution that also applies the frozen batch norm, the shortcut and the ReLU that follow it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class ConvParameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class FoldedNorm(nn.BatchNorm2d, _BatchNorm):  # An `init_cfg` matches only the names of direct bases.
    """A batch norm that is the identity in eval mode, where the preceding `FusedConv2d` applies it."""

    @classmethod
    def from_norm(cls, norm: nn.BatchNorm2d) -> Self:
        """Return a module that shares the parameters and statistics of `norm`."""
        folded = cls(norm.num_features, norm.eps, norm.momentum, device='meta')
        for name in ('weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked'):
            setattr(folded, name, getattr(norm, name))
        return folded.train(norm.training)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.training else x


class FusedConv2d(nn.Conv2d):
    """Computes relu(BN(conv(x)) + shortcut) with the `kernel` that a backend has chosen.

    BN(conv(x, W)) = conv(x, W · s) + b, with s and b from the BN. Scaling the small weight, and not the large
    feature map, saves time and the map that BN would keep for its backward pass. The gradients are the same.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kernel: Callable[[FusedConv2d, Tensor, bool, Tensor | None], Tensor] = convolve_directly
        # The parent and name of the norm, and not the norm itself, which converting to SyncBN replaces
        self.norm_location: tuple[nn.Module, str] | None = None
        self.weight_cache: dict[tuple, Any] | None = None  # A dict only inside `cache_weights`

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, norm_location: tuple[nn.Module, str] | None = None) -> Self:
        """Return a module that shares the parameters of `conv`, and applies the `FoldedNorm` at `norm_location`."""
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        fused = cls(conv.in_channels, conv.out_channels, *geometry, bias=conv.bias is not None, device='meta')
        fused.weight, fused.bias, fused.norm_location = conv.weight, conv.bias, norm_location
        return fused.train(conv.training)

    @property
    def folded_norm(self) -> Any:
        """The norm that this module currently applies, or None."""
        norm = getattr(*self.norm_location) if self.norm_location else None
        return norm if isinstance(norm, FoldedNorm) and not norm.training else None

    def forward(self, x: Tensor, applies_relu: bool = False, shortcut: Tensor | None = None) -> Tensor:
        """Map x (B, C, H, W) to (B, K, H', W'). `shortcut` has the shape of the result, and may be overwritten."""
        return self.kernel(self, x, applies_relu, shortcut)

    def get_cached[Value](self, key: tuple, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which inside `cache_weights` is called once for each `key`."""
        if self.weight_cache is None:
            return compute()
        if key not in self.weight_cache:
            self.weight_cache[key] = compute()
        return self.weight_cache[key]

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), 'weight_cache': None}  # A copy is outside the original's context.


@contextmanager
def cache_weights(model: nn.Module) -> Iterator[None]:
    """Within this context, `model` prepares its weights once. They must not change, nor need a gradient."""
    convs = [module for module in model.modules() if isinstance(module, FusedConv2d) and module.weight_cache is None]
    for conv in convs:
        conv.weight_cache = {}
    try:
        yield
    finally:
        for conv in convs:
            conv.weight_cache = None


def convolve_directly(
    conv: FusedConv2d, x: Tensor, applies_relu: bool, shortcut: Tensor | None, parameters: ConvParameters | None = None
) -> Tensor:
    """The default kernel of `FusedConv2d`. `parameters` are those of `conv`, if they have been prepared."""
    dtype = get_compute_dtype(x)
    weight, bias = parameters or conv.get_cached(('direct', dtype), lambda: fold_parameters([conv], dtype)[0])
    output = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    return apply_epilogue(output, applies_relu, shortcut)


def apply_epilogue(output: Tensor, applies_relu: bool, shortcut: Tensor | None) -> Tensor:
    """Add `shortcut` to `output` and then apply ReLU, both in place."""
    output = output if shortcut is None else output.add_(shortcut)
    return output.relu_() if applies_relu else output


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a convolution of `x` runs, which autocast may decide."""
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def get_parameter_layout(conv: FusedConv2d) -> tuple:
    """Return a key that is equal for convolutions that `fold_parameters` can take together."""
    norm = conv.folded_norm
    return norm and (norm.eps, norm.weight.requires_grad), conv.bias is None, conv.weight.requires_grad


def fold_parameters(convs: Sequence[FusedConv2d], dtype: torch.dtype) -> list[ConvParameters]:
    """Return the parameters of `convs` in `dtype`, with their norms folded in, in a constant number of kernels."""
    norms, first = [conv.folded_norm for conv in convs], convs[0]
    if norms[0] is None and first.weight.dtype == dtype:
        return [ConvParameters(conv.weight, conv.bias) for conv in convs]
    # All weights become rows of one length, each of which belongs to one filter.
    weights = [conv.weight.permute(0, 2, 3, 1) for conv in convs]
    row_length = math.gcd(*(math.prod(weight.shape[1:]) for weight in weights))
    rows, bias = _concatenate([weight.reshape(-1, row_length) for weight in weights]), None
    if norms[0] is not None:
        gain, shift, mean, variance = (
            _concatenate([getattr(norm, name) for norm in norms])
            for name in ('weight', 'bias', 'running_mean', 'running_var')
        )
        scale = gain * torch.rsqrt(variance + norms[0].eps)
        bias = shift - mean * scale
        if len(convs) > 1:
            shapes = tuple(weight.shape for weight in weights)
            scale = scale.index_select(0, _map_rows_to_filters(shapes, row_length, scale.device))
        rows = rows * scale[:, None]
    elif first.bias is not None:
        bias = _concatenate([conv.bias for conv in convs])  # type: ignore[misc]
    blocks = _split(rows.to(dtype), [weight.numel() // row_length for weight in weights])
    biases = [None] * len(convs) if bias is None else _split(bias.to(dtype), [len(weight) for weight in weights])
    return [
        ConvParameters(block.view(weight.shape).permute(0, 3, 1, 2), conv_bias)
        for block, weight, conv_bias in zip(blocks, weights, biases, strict=True)
    ]


@lru_cache(maxsize=16)
def _map_rows_to_filters(shapes: tuple, row_length: int, device: torch.device) -> Tensor:
    rows_per_filter = [math.prod(shape[1:]) // row_length for shape in shapes for _ in range(shape[0])]
    return torch.repeat_interleave(torch.tensor(rows_per_filter)).to(device)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _split(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return [tensor] if len(lengths) == 1 else tensor.split(lengths)
