"""RetinaNet's head with object confidence."""

from typing import Any

import torch
from mmdet.models.task_modules import anchor_inside_flags
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps, cat_boxes, get_box_tensor
from mmdet.utils import InstanceList, OptInstanceList
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.layers.confidence import confidence_loss, fuse_scores
from dsanet_mmdet.models.anchor_matching import BACKGROUND, Matches
from dsanet_mmdet.models.head_outputs import UNFILLED, DenseAnchorValues, HeadOutputs
from dsanet_mmdet.models.positives import Positives
from dsanet_mmdet.models.retina_head import FastRetinaHead


@MODELS.register_module()
class ConfRetinaHead(FastRetinaHead):
    """A `RetinaHead` that also predicts each box's IoU with its object, and ranks detections with its help.

    Args:
        alpha: The score is cls^(1 − α) · conf^α. 0 is the class score alone.
        score_thr_on: What `test_cfg.score_thr` applies to: the 'class' score, or the 'fused' one as in the
            authors' code. The confidence never sees background, so 'fused' lets far more candidates through.
        loss_conf_weight: The weight of the confidence loss.
        *args, **kwargs: Those of `RetinaHead`.
    """

    def __init__(
        self, *args: Any, alpha: float = 0.5, score_thr_on: str = 'class', loss_conf_weight: float = 1.0, **kwargs: Any
    ) -> None:
        if not 0 <= alpha <= 1:
            raise UserError(f"ConfRetinaHead's alpha must be between 0 and 1, got {alpha}.")
        if score_thr_on not in ('class', 'fused'):
            raise UserError(f"ConfRetinaHead's score_thr_on must be 'class' or 'fused', got {score_thr_on!r}.")
        super().__init__(*args, **kwargs)
        self.alpha = alpha
        self.score_thr_on = score_thr_on
        self.loss_conf_weight = loss_conf_weight
        self.retina_conf = nn.Conv2d(self.retina_cls.in_channels, self.num_base_priors, 3, padding=1)

    def get_class_predictors(self) -> list[nn.Module]:
        return [self.retina_cls, self.retina_conf]

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the maps of class logits, box deltas and confidence logits for one level `x` (B, C, H, W)."""
        cls_feature, reg_feature = self.run_towers(x)
        return self.retina_cls(cls_feature), self.retina_reg(reg_feature), self.retina_conf(cls_feature)

    def loss_by_feat(  # type: ignore[override]
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        conf_preds: list[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict:
        outputs = self.collect_outputs(cls_scores, bbox_preds, conf_preds)
        if self.has_batched_recipe():
            return self.compute_losses(outputs, batch_gt_instances, batch_img_metas)
        losses = super().loss_by_feat(
            cls_scores, bbox_preds, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        )
        positives = self._get_sampled_positives(cls_scores, batch_img_metas)
        return {**losses, **self.compute_extra_losses(outputs, positives, positives.select_values(outputs.box_deltas))}

    def compute_extra_losses(self, outputs: HeadOutputs, positives: Positives, deltas: Tensor) -> dict:
        """Return `loss_conf`, whose target is the IoU of the boxes decoded from `deltas` (P, 4)."""
        assert outputs.score_factors is not None
        logits = positives.select_values(DenseAnchorValues(level, 1) for level in outputs.score_factors)[:, 0]
        ious = bbox_overlaps(self.decode(positives.anchors, deltas), positives.boxes, is_aligned=True)
        loss = positives.sum_losses(confidence_loss(logits, ious)) / positives.is_filled.sum().clamp(min=1)
        return {'loss_conf': self.loss_conf_weight * loss}

    def _get_sampled_positives(self, maps: list[Tensor], metas: list[dict]) -> Positives:
        """Return the positives of mmdet's loss, whose indices count only the anchors inside the image."""
        anchor_lists, valid_lists = self.get_anchors([x.shape[-2:] for x in maps], metas, maps[0].device)
        all_anchors, border = cat_boxes(anchor_lists[0]), self.train_cfg['allowed_border']
        columns = []
        for image, sampled in enumerate(self._raw_positive_infos['sampling_results']):
            inside = anchor_inside_flags(all_anchors, torch.cat(valid_lists[image]), metas[image]['img_shape'], border)
            anchors = inside.nonzero()[sampled.pos_inds, 0]
            columns.append((torch.full_like(anchors, image), anchors, get_box_tensor(sampled.pos_gt_bboxes)))
        images, anchors, boxes = (torch.cat(column) for column in zip(*columns, strict=True))
        matched = torch.full((len(metas), len(all_anchors)), BACKGROUND, device=boxes.device)
        matched[images, anchors] = torch.arange(len(boxes), device=boxes.device)
        anchor_counts = [len(level) for level in anchor_lists[0]]
        return Positives.from_matches(Matches(matched, len(boxes)), get_box_tensor(all_anchors), boxes, anchor_counts)

    def compute_scores(self, logits: Tensor, factors: Tensor | None, threshold: float | Tensor) -> Tensor:
        """Return the fusion of class `logits` and confidence logits `factors`, or UNFILLED up to `threshold`."""
        assert factors is not None
        class_scores = super().compute_scores(logits, None, UNFILLED)
        fused = fuse_scores(class_scores, factors.float().sigmoid(), self.alpha)
        return torch.where((fused if self.score_thr_on == 'fused' else class_scores) > threshold, fused, UNFILLED)
