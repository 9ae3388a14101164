"""What a RetinaNet head's loss and candidate search read. A map has A anchors for each of B images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

UNFILLED = -1  # The score of a slot for which there was no candidate


class AnchorValues(Protocol):
    """D values for each anchor of one map, which a backend may compute only where they are selected."""

    def select_rows(self, rows: Tensor) -> Tensor:
        """Return the values (P, D) at `rows` (P,), which are indices into the B · A anchors."""

    def select_candidates(self, anchor_indices: Tensor, scores: Tensor) -> Tensor:
        """Return the values (B, M, D) at `anchor_indices` (B, M), in fp32. They are arbitrary where UNFILLED."""


@dataclass
class DenseAnchorValues:
    """The `AnchorValues` of a predictor's `output` (B, shapes · width, H, W)."""

    output: Tensor
    width: int

    def select_rows(self, rows: Tensor) -> Tensor:
        return flatten_anchors(self.output, self.width).flatten(0, 1).index_select(0, rows)

    def select_candidates(self, anchor_indices: Tensor, scores: Tensor) -> Tensor:
        return gather_rows(flatten_anchors(self.output, self.width), anchor_indices).float()


class HeadOutputs(NamedTuple):
    """One entry for each map, in any precision. A map is one level, or several levels that a backend has packed."""

    class_logits: list[Tensor]  # (B, shapes · K, H, W)
    box_deltas: Sequence[AnchorValues]
    level_sizes: tuple  # The height and width of each level
    score_factors: list[Tensor] | None = None  # (B, shapes, H, W), such as the confidence's logits


def flatten_anchors(output: Tensor, width: int) -> Tensor:
    """Return a predictor's `output` (B, shapes · width, H, W) as (B, A, width). In channels-last that is a view."""
    return output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, width)


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return the (B, M, D) entries of `values` (B, A, D) at `rows` (B, M)."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))
