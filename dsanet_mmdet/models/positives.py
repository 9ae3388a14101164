"""The anchors of a batch that have a box."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsanet_mmdet.models.anchor_matching import Matches
from dsanet_mmdet.models.head_outputs import AnchorValues


class Positives(NamedTuple):
    """P slots, map by map. On a GPU some are unfilled, so that the host need not synchronise to count them."""

    rows: Sequence[Tensor]  # For each map, indices into its (B · A) anchors
    anchors: Tensor  # (P, 4)
    boxes: Tensor  # (P, 4)
    box_indices: Tensor  # (P,) indices into the batch's boxes
    is_filled: Tensor  # (P,)

    @classmethod
    def from_matches(cls, matches: Matches, anchors: Tensor, boxes: Tensor, anchor_counts: list[int]) -> 'Positives':
        """Collect the matched `anchors` (A, 4) and their `boxes` (G, 4). `anchor_counts` has one entry for each map."""
        rows, columns = [], []
        for indices, map_anchors in zip(
            matches.boxes.split(anchor_counts, 1), anchors.split(anchor_counts), strict=True
        ):
            is_positive = (indices := indices.flatten()) >= 0
            slot_count = min(matches.max_positive_count, len(indices))
            slots = (is_positive.nonzero() if indices.is_cpu else is_positive.nonzero_static(size=slot_count))[:, 0]
            rows.append(slots.clamp(min=0))
            columns.append((map_anchors[rows[-1] % len(map_anchors)], indices[rows[-1]].clamp(min=0), slots >= 0))
        anchors, box_indices, is_filled = (torch.cat(column) for column in zip(*columns, strict=True))
        return cls(rows, anchors, torch.where(is_filled[:, None], boxes[box_indices], anchors), box_indices, is_filled)

    def select_values(self, maps: Iterable[AnchorValues]) -> Tensor:
        """Return the values (P, D) of the positives, in fp32."""
        # A map without rows counts too: its own weights must get a gradient of 0, for DDP and for the optimizer.
        return torch.cat([values.select_rows(rows) for values, rows in zip(maps, self.rows, strict=True)]).float()

    def sum_losses(self, losses: Tensor) -> Tensor:
        """Return the sum of `losses` (P, ...) over the filled slots."""
        return torch.where(self.is_filled.view(-1, *[1] * (losses.dim() - 1)), losses, 0).sum()
