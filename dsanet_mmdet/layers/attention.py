"""Decoupled self-attention: DSANet (arXiv 2012.07630), equations 1 to 5."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsanet_mmdet.layers.attention_kernel import attend, compute_attention_weights
from dsanet_mmdet.layers.padding import Extents


class SelfAttention(nn.Module):
    """y = x + γ · softmax(Q Kᵀ / √C) V over the positions of a feature map.

    Args:
        channels: C.
        reduction: Q and K have C / `reduction` channels.
        gamma: The initial γ. At 0 the module starts as y = x.
        learn_gamma: If false, γ is a constant (Table 4).
        zero_value: V starts at 0, so the module starts as y = x with any γ. With γ = 1 it then learns from the
            first step, where the paper's γ = 0 holds back the gradients of Q, K and V.
        cosine_scale: If set, Q and K are normalised, and this replaces 1 / √C. The scores are then bounded,
            where a fast optimizer would grow them until each query saw a single key.
        stride, kernel_size: Of the convs that make Q, K and V. A strided result is upsampled again (Table 5).
    """

    def __init__(
        self,
        channels: int,
        reduction: int = 8,
        gamma: float = 0.0,
        learn_gamma: bool = True,
        zero_value: bool = False,
        cosine_scale: float | None = None,
        stride: int = 1,
        kernel_size: int = 1,
    ) -> None:
        super().__init__()
        narrow = max(channels // reduction, 1)
        self.query, self.key, self.value = (
            nn.Conv2d(channels, width, kernel_size, stride, kernel_size // 2) for width in (narrow, narrow, channels)
        )
        self.gamma = nn.Parameter(torch.tensor(float(gamma))) if learn_gamma else gamma
        self.starts_as_identity = gamma == 0 or zero_value
        self.is_cosine = cosine_scale is not None
        self.scale = cosine_scale or channels**-0.5  # √C as in the authors' code, not the usual √(width of Q).
        self.stride = stride
        for conv in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(conv.weight)
            nn.init.zeros_(conv.bias)  # type: ignore[arg-type]
        if zero_value:
            nn.init.zeros_(self.value.weight)

    def forward(self, x: Tensor, extents: Extents | None = None) -> Tensor:
        """Return y (B, C, H, W) for `x` (B, C, H, W). Padding outside `extents` is masked and left unchanged."""
        (query, key), value = self._project_query_and_key(x), self.value(x)
        key_mask = None if extents is None else extents.get_mask(key).flatten(1)
        attended = attend(query.flatten(2).mT, key.flatten(2).mT, value.flatten(2).mT, self.scale, key_mask)
        attended = attended.mT.unflatten(2, value.shape[-2:])
        if self.stride > 1:
            attended = F.interpolate(attended, scale_factor=self.stride)[..., : x.shape[-2], : x.shape[-1]]
        if extents is not None:
            attended = attended * extents.get_mask(x)[:, None]
        return x + self.gamma * attended

    def _project_query_and_key(self, x: Tensor) -> list[Tensor]:
        pair = [self.query(x), self.key(x)]
        wide = torch.promote_types(x.dtype, torch.float32)  # The epsilon of `F.normalize` underflows in fp16.
        return [F.normalize(part.to(wide)).to(part.dtype) for part in pair] if self.is_cosine else pair

    def compute_query_weights(self, x: Tensor, row: int, column: int) -> Tensor:
        """Return the weights (B, H, W) of the query at (`row`, `column`) of `x` (B, C, H, W) on every key."""
        query, key = (part.double() for part in self._project_query_and_key(x))  # Autocast leaves doubles alone.
        query = query[:, None, :, min(row, query.shape[2] - 1), min(column, query.shape[3] - 1)]
        return compute_attention_weights(query * self.scale, key.flatten(2).mT).reshape(len(x), *key.shape[2:]).float()


class SpatialGate(nn.Module):
    """y = x · sigmoid(conv([mean, max] over channels)): the paper's DSANet_a, after CBAM."""

    def __init__(self, channels: int, kernel_size: int = 7) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor, extents: Extents | None = None) -> Tensor:
        """Return y (B, C, H, W) for `x` (B, C, H, W). Padding outside `extents` counts as 0."""
        summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], dim=1)
        if extents is not None:
            summary = summary * extents.get_mask(x)[:, None]
        return x * self.conv(summary).sigmoid()
