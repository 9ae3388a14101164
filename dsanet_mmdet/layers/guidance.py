"""Lets each cell of a feature map attend to the objects that another detector proposes. It is not from the papers.

Q is the number of proposals for each image, and D the width of their embeddings.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Score penalties: for an offset of one box side from the cell, and for e times the anchor's size.
OFFSET_COST, SIZE_COST = 8.0, 2.0
NO_PROPOSAL_SCORE = -5.0  # The score of attending to no proposal


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context without autocast on the device of `x`. In bf16, coordinates are off by pixels."""
    return torch.autocast('cpu' if x.is_meta else x.device.type, enabled=False)


class Proposals(NamedTuple):
    boxes: Tensor  # (B, Q, 4) centres and sizes, in pixels
    objectness: Tensor  # (B, Q) logits
    embeddings: Tensor  # (B, Q, D)


class Guidance(NamedTuple):
    """For each cell, the attention-weighted mean of the proposals."""

    features: Tensor  # (B, H, W, C)
    boxes: Tensor  # (B, H, W, 4) centres and sizes
    presence: Tensor  # (B, H, W, 1), from 0 where no proposal is near to 1


class ProposalAttention(nn.Module):
    """A cell favours proposals that are centred near it, have its anchor's size, and are learnt to be relevant."""

    def __init__(self, embedding_width: int, channels: int) -> None:
        super().__init__()
        self.relevance = nn.Linear(embedding_width + 1, 1)
        self.value = nn.Linear(embedding_width + 1, channels)
        nn.init.zeros_(self.relevance.weight)
        nn.init.zeros_(self.relevance.bias)

    def forward(self, proposals: Proposals, anchors: Tensor) -> Guidance:
        """Attend from each cell to the `proposals`. `anchors` (H, W, 4) are one level's corners, all of one size."""
        centres, sizes = proposals.boxes[..., :2], proposals.boxes[..., 2:].clamp(min=1)
        anchor_size, cells = anchors[0, 0, 2:] - anchors[0, 0, :2], (anchors[..., :2] + anchors[..., 2:]) / 2
        descriptors = torch.cat([proposals.embeddings, proposals.objectness[..., None]], dim=-1)
        size_error = (sizes / anchor_size).log().mean(-1).square()
        proposal_bias = (
            F.logsigmoid(proposals.objectness) + self.relevance(descriptors)[..., 0] - SIZE_COST * size_error
        )
        reach = torch.maximum(sizes, anchor_size / 2)[:, None]  # A thin box must still reach the nearest cells.
        across = ((cells[0, :, 0, None] - centres[:, None, :, 0]) / reach[..., 0]).square()  # (B, W, Q)
        down = ((cells[:, 0, 1, None] - centres[:, None, :, 1]) / reach[..., 1]).square()  # (B, H, Q)
        scores = (proposal_bias[:, None] - OFFSET_COST * down)[:, :, None] - OFFSET_COST * across[:, None]
        best = scores.amax(-1, keepdim=True)
        # Without a floor, the far proposals' weights are subnormal numbers, on which a CPU is very slow.
        weights, presence = (scores - best).clamp(min=-20).softmax(-1), (best - NO_PROPOSAL_SCORE).sigmoid()
        values = torch.cat([centres, sizes.log(), self.value(descriptors)], dim=-1)
        mixed = (weights.flatten(1, 2) @ values).unflatten(1, anchors.shape[:2])
        return Guidance(presence * mixed[..., 4:], torch.cat([mixed[..., :2], mixed[..., 2:4].exp()], dim=-1), presence)
