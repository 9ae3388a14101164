"""Guards against two faults in oneDNN's backward pass. Each can go when its test passes without it.

- A strided 1×1 convolution over fewer than 16 channels-last channels corrupts the heap (seen in torch 2.14). Such a
  convolution stays channels-first.
- In bf16, a strided convolution over a map one cell wide gets uninitialised memory as its weight gradient (seen in
  torch 2.11 and 2.14). That is P7's, for any batch up to 64 pixels wide. A column of zeros on the right, which the
  padding supplies anyway, avoids it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VECTOR_WIDTH = 16


def is_thin(conv: nn.Conv2d) -> bool:
    """Return whether `conv` has the first fault in channels-last."""
    return conv.kernel_size == (1, 1) and max(conv.stride) > 1 and conv.in_channels // conv.groups < VECTOR_WIDTH


def guard_convolution(conv: nn.Conv2d) -> None:
    """Register the hook that `conv` needs, if it can have either fault."""
    has_same_padding = conv.padding[1] == conv.dilation[1] * (conv.kernel_size[1] - 1) / 2
    if is_thin(conv):
        conv.register_forward_pre_hook(_make_contiguous)
    elif conv.stride[1] > 1 and conv.kernel_size[1] > 1 and has_same_padding and conv.padding_mode == 'zeros':
        conv.register_forward_pre_hook(_pad_narrow_input)


def _make_contiguous(conv: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].contiguous(),)


def _pad_narrow_input(conv: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    (x,) = inputs
    return (F.pad(x, (0, 1)),) if torch.is_grad_enabled() and x.shape[-1] == 1 else inputs
