"""DETR's transformer (arXiv 2005.12872), for inference only. Its weights have the names that Hugging Face gives them.

mmdet's layers go through `nn.MultiheadAttention`, which copies each frozen weight for every token and so takes a CPU
longer than the whole ResNet. N is the number of cells, Q that of queries, and D the width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS, TEMPERATURE = 8, 10_000


def encode_sine_positions(is_inside: Tensor, width: int) -> Tensor:
    """Return position encodings (B, H · W, `width`) for the mask `is_inside` (B, H, W): rows, then columns."""
    cells = is_inside.float()
    positions = torch.stack([cells.cumsum(axis) / (cells.sum(axis, keepdim=True) + 1e-6) for axis in (1, 2)], dim=-1)
    periods = TEMPERATURE ** (torch.arange(width // 4, device=cells.device) / (width // 4))
    angles = 2 * torch.pi * positions.flatten(1, 2)[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(2)


class MultiHeadAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_inside: Tensor | None) -> Tensor:
        """Return (B, Q, D) for `query` (B, Q, D), `key` and `value` (B, N, D), and the mask `is_inside` (B, N)."""
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        query, key, value = (x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in projected)
        mask = None if is_inside is None else is_inside[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, each with a residual connection and a layer norm."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = MultiHeadAttention(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, positions: Tensor, is_inside: Tensor | None) -> Tensor:
        return self.feed_forward(self.attend_to_self(x, positions, is_inside))

    def attend_to_self(self, x: Tensor, positions: Tensor, is_inside: Tensor | None) -> Tensor:
        return self.self_attn_layer_norm(x + self.self_attn(placed := x + positions, placed, x, is_inside))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


class DecoderLayer(EncoderLayer):
    """An `EncoderLayer` over the queries, with cross-attention to the encoded cells."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__(width, hidden)
        self.encoder_attn, self.encoder_attn_layer_norm = MultiHeadAttention(width), nn.LayerNorm(width)

    def forward(  # type: ignore[override]
        self, x: Tensor, queries: Tensor, keys: Tensor, cells: Tensor, is_inside: Tensor | None
    ) -> Tensor:
        x = self.attend_to_self(x, queries, None)
        return self.feed_forward(
            self.encoder_attn_layer_norm(x + self.encoder_attn(x + queries, keys, cells, is_inside))
        )


class Encoder(nn.Module):
    def __init__(self, depth: int, width: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(width, hidden) for _ in range(depth))

    def forward(self, cells: Tensor, positions: Tensor, is_inside: Tensor | None) -> Tensor:
        """Return (B, N, D) for `cells` and `positions` (B, N, D), and the mask `is_inside` (B, N)."""
        for layer in self.layers:
            cells = layer(cells, positions, is_inside)
        return cells


class Decoder(nn.Module):
    def __init__(self, depth: int, width: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(width, hidden) for _ in range(depth))
        self.layernorm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, cells: Tensor, positions: Tensor, is_inside: Tensor | None) -> Tensor:
        """Return embeddings (B, Q, D) for the learnt `queries` (Q, D) and the encoded `cells` (B, N, D)."""
        x, keys = queries.new_zeros(cells.shape[0], *queries.shape), cells + positions
        for layer in self.layers:
            x = layer(x, queries, keys, cells, is_inside)
        return self.layernorm(x)
