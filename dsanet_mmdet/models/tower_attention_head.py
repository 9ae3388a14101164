"""Attention after the head's towers, and not before them: the DSANet paper's Table 3."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from torch import Tensor

from dsanet_mmdet.models.attention import build_attention
from dsanet_mmdet.models.retina_head import FastRetinaHead
from dsanet_mmdet.models.towers import TOWERS


@MODELS.register_module()
class TowerAttentionRetinaHead(FastRetinaHead):
    """A `RetinaHead` with one attention module between each tower and its predictor, shared by the levels.

    Args:
        levels: Indices of the levels that get attention.
        attention: As for `DSANeck`.
        *args, **kwargs: Those of `RetinaHead`.
    """

    def __init__(
        self, *args: Any, levels: Sequence[int] = (1, 2, 3, 4), attention: dict | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.levels = levels
        self.attention = build_attention(attention, self.retina_cls.in_channels, TOWERS)

    def init_weights(self) -> None:
        # The head's `init_cfg` sets every conv to a small normal, and attention is to keep its own start.
        attention, self.attention = self.attention, None  # type: ignore[assignment]
        super().init_weights()
        self.attention = attention

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return class logits and box deltas (B, shapes · D, H, W) for each level of `x`."""
        extents = getattr(x, 'extents', None)
        cls_scores, bbox_preds = [], []
        for level, feature in enumerate(x):
            cls_feature, reg_feature = self.run_towers(feature)
            if level in self.levels:
                cls_feature = self.attention['cls'](cls_feature, extents)
                reg_feature = self.attention['reg'](reg_feature, extents)
            cls_scores.append(self.retina_cls(cls_feature))
            bbox_preds.append(self.retina_reg(reg_feature))
        return cls_scores, bbox_preds
