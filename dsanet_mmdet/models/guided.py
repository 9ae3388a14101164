"""DSANet-Conf that refines the detections of a frozen DETR."""

from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.layers.guidance import ProposalAttention, Proposals, disable_autocast
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.models.conf_head import ConfRetinaHead
from dsanet_mmdet.models.detector import DSANet, Pyramid
from dsanet_mmdet.models.head_outputs import gather_rows
from dsanet_mmdet.models.towers import TaskFeatures

MAX_DELTA = 10  # A proposal that is farther off is not this anchor's object.
# In prediction: DETR's weight in the confidence, and its maximum weight in a matching box.
VOTE_WEIGHT, MAX_SHIFT = 0.3, 0.6
MATCH_IOU, MIN_SUPPORT = 0.5, 0.25
INITIAL_TRUST = 2.0  # A logit
INITIAL_OBJECTNESS = 0.2  # Its weight in the scores


@MODELS.register_module()
class GuidedDSANet(DSANet):
    """`DSANet` whose head also gets the objects that a `proposer` finds in the backbone's frozen last stage."""

    def __init__(self, *args: Any, proposer: dict, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.proposer = MODELS.build(proposer)

    def build_pyramid(self, stages: tuple[Tensor, ...], batch_inputs: Tensor, extents: Extents | None) -> Pyramid:
        features = super().build_pyramid(stages, batch_inputs, extents)
        features.proposals = self.proposer(stages[-1], batch_inputs.shape[-2:], extents)
        return features


@MODELS.register_module()
class GuidedRetinaHead(ConfRetinaHead):
    """Adds the nearest proposals to each cell's features, and interpolates towards their box by a learnt weight.

    Args:
        embed_dims: The width of the proposals' embeddings.
        *args, **kwargs: Those of `ConfRetinaHead`, with one anchor for each cell.
    """

    def __init__(self, *args: Any, embed_dims: int = 256, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_base_priors != 1:
            raise UserError(f'GuidedRetinaHead needs one anchor for each cell, and has {self.num_base_priors}.')
        self.guidance = ProposalAttention(embed_dims, self.in_channels + self.cls_out_channels + 1)
        with torch.no_grad():  # The last rows go straight to the class scores and the confidence.
            self.guidance.value.weight[self.in_channels :] = 0
            self.guidance.value.weight[self.in_channels :, -1] = INITIAL_OBJECTNESS
        self.geometry = nn.Linear(5, self.in_channels)
        self.retina_trust = nn.Conv2d(self.feat_channels, 1, 3, padding=1)

    def forward(self, x: Any) -> tuple:
        """Return class logits, box deltas and confidence logits for each level of the `Pyramid` `x`."""
        if not hasattr(x, 'proposals'):
            raise UserError("GuidedRetinaHead needs the detector type='GuidedDSANet'.")
        levels = (self._forward_level(features, index, x.proposals) for index, features in enumerate(x))
        return tuple(map(list, zip(*levels, strict=True)))

    def forward_for_prediction(self, x: Any) -> tuple:
        """Return the outputs of `forward`, with boxes and confidences adjusted by the proposals of `x`."""
        cls_scores, bbox_preds, conf_preds = self(x)
        voted = []
        for level, (deltas, confidence) in enumerate(zip(bbox_preds, conf_preds, strict=True)):
            anchors = self.prior_generator.single_level_grid_priors(deltas.shape[-2:], level, device=deltas.device)
            with disable_autocast(deltas):
                voted.append(self._apply_votes(anchors.repeat(deltas.shape[0], 1), deltas, confidence, x.proposals))
        return cls_scores, *map(list, zip(*voted, strict=True))

    def _forward_level(self, x: Tensor | TaskFeatures, level: int, proposals: Proposals) -> tuple[Tensor, ...]:
        for_cls, for_reg = x if isinstance(x, TaskFeatures) else (x, x)
        size = for_cls.shape[-2:]
        with disable_autocast(for_cls):
            anchors = self.prior_generator.single_level_grid_priors(size, level, device=for_cls.device)
            guidance = self.guidance(proposals, anchors.view(*size, 4))
            boxes = bbox_cxcywh_to_xyxy(guidance.boxes.flatten(0, 2))
            proposed = self.bbox_coder.encode(anchors.repeat(for_cls.shape[0], 1), boxes).view_as(guidance.boxes)
            proposed = proposed.clamp(-MAX_DELTA, MAX_DELTA)
            where = guidance.presence * torch.cat([proposed / 2, torch.ones_like(guidance.presence)], dim=-1)
            features, classes, confidence = guidance.features.permute(0, 3, 1, 2).split(
                [self.in_channels, self.cls_out_channels, 1], 1
            )
            added = (features + self.geometry(where).permute(0, 3, 1, 2)).to(for_cls.dtype)
        for_cls, for_reg = for_cls + added, for_reg + added
        for cls_layer, reg_layer in zip(self.cls_convs, self.reg_convs, strict=True):
            for_cls, for_reg = cls_layer(for_cls), reg_layer(for_reg)
        trust = guidance.presence.permute(0, 3, 1, 2) * (self.retina_trust(for_reg).float() + INITIAL_TRUST).sigmoid()
        box_deltas = self.retina_reg(for_reg).float()
        deltas = box_deltas + trust * (proposed.permute(0, 3, 1, 2) - box_deltas)
        return self.retina_cls(for_cls) + classes, deltas, self.retina_conf(for_cls) + confidence

    def _apply_votes(
        self, anchors: Tensor, deltas: Tensor, confidence: Tensor, proposals: Proposals
    ) -> tuple[Tensor, Tensor]:
        """Return `deltas` moved towards matching `proposals`, and `confidence` lowered where none matches."""
        rows = deltas.permute(0, 2, 3, 1)
        boxes = self.decode(anchors, rows.flatten(0, 2)).view(rows.shape).flatten(1, 2)
        proposed = bbox_cxcywh_to_xyxy(proposals.boxes)
        overlaps = bbox_overlaps(boxes, proposed)
        agreement, best = (overlaps * (overlaps > MATCH_IOU) * proposals.objectness.sigmoid()[:, None]).max(-1)
        boxes = boxes + MAX_SHIFT * agreement[..., None] * (gather_rows(proposed, best) - boxes)
        support = MIN_SUPPORT + (1 - MIN_SUPPORT) * agreement.view(confidence.shape)
        voted = (confidence.sigmoid() ** (1 - VOTE_WEIGHT) * support**VOTE_WEIGHT).logit(eps=1e-6)
        return self.bbox_coder.encode(anchors, boxes.flatten(0, 1)).view(rows.shape).permute(0, 3, 1, 2), voted
