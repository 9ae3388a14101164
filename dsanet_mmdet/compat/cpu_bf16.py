"""PyTorch has no public way to ask whether bf16 convolutions run in hardware on this CPU. Can go when it has."""

import torch


def has_native_cpu_bf16() -> bool:
    # oneDNN alone also says yes where it would emulate. The CPU alone says yes where oneDNN is capped or absent.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
