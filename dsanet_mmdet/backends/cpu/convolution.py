"""The kernel of `FusedConv2d` on a CPU. It selects Winograd's method, oneDNN's fused kernel or direct convolution."""

import torch
from torch import Tensor

from dsanet_mmdet.backends.convolution import (
    FusedConv2d,
    apply_epilogue,
    convolve_directly,
    fold_parameters,
    get_compute_dtype,
)
from dsanet_mmdet.backends.cpu import onednn, winograd


def convolve_on_cpu(conv: FusedConv2d, x: Tensor, applies_relu: bool, shortcut: Tensor | None) -> Tensor:
    """Takes the arguments of `FusedConv2d.forward`, and returns its result."""
    if torch.compiler.is_compiling() or not onednn.supports_dtype(dtype := get_compute_dtype(x)):
        return convolve_directly(conv, x, applies_relu, shortcut)
    geometry = onednn.Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)  # type: ignore[arg-type]
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, conv.weight, shortcut))
    is_plain_3x3 = conv.kernel_size == (3, 3) and geometry == onednn.Geometry(padding=(1, 1))
    if is_plain_3x3 and winograd.should_use_winograd(x, conv.out_channels, dtype, conv.weight_cache is not None):
        return apply_epilogue(_convolve_by_winograd(conv, x.to(dtype), needs_grad), applies_relu, shortcut)
    if needs_grad or (shortcut is not None and shortcut.dtype != dtype) or len(x) == 0:
        return convolve_directly(conv, x, applies_relu, shortcut)
    with torch.no_grad():
        weight, bias = _get_onednn_parameters(conv, x := x.to(dtype), geometry)
        return onednn.run_fused_conv(x, weight, bias, geometry, applies_relu, shortcut)


def _convolve_by_winograd(conv: FusedConv2d, x: Tensor, needs_grad: bool) -> Tensor:
    def fold() -> tuple[Tensor, Tensor | None]:
        return fold_parameters([conv], conv.weight.dtype)[0]

    if needs_grad or conv.weight_cache is None:
        return winograd.convolve_differentiably(x, *fold())
    dtype = x.dtype  # The cached closure must not hold x.
    with torch.autocast('cpu', enabled=False):
        filters, bias = conv.get_cached(
            ('winograd', dtype), lambda: (winograd.Filters(lambda: fold()[0], dtype, is_cached=True), fold()[1])
        )
        return winograd.convolve(x, filters, bias)


def _get_onednn_parameters(conv: FusedConv2d, x: Tensor, geometry: onednn.Geometry) -> tuple[Tensor, Tensor | None]:
    dtype = x.dtype  # The cached closure must not hold x.

    def fold() -> tuple[Tensor, Tensor | None]:
        return fold_parameters([conv], dtype)[0]

    if conv.weight_cache is None:
        return fold()
    packed, bias = conv.get_cached(
        ('packed', dtype), lambda: (onednn.PackedWeight(lambda: fold()[0], geometry), fold()[1])
    )
    return packed.get_for_input(x), bias
