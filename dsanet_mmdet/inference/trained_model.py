"""Builds a detector and its test pipeline from a checkpoint."""

from typing import Any

import torch
from mmengine.dataset import Compose
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, TRANSFORMS

from dsanet_mmdet.data.preprocessing import Size, Tile
from dsanet_mmdet.data.transforms import substitute_safe_steps
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.operating_point import Thresholds
from dsanet_mmdet.inference.predictor import ModelMetadata
from dsanet_mmdet.layers.confidence import fuse_scores
from dsanet_mmdet.models import ConfRetinaHead
from dsanet_mmdet.nested import get_type_name
from dsanet_mmdet.runs.stock import open_model
from dsanet_mmdet.runs.weights import load_strict

# Without a validated threshold: mmdet's usual class score, fused with the confidence of a typical true box.
DEFAULT_CLASS_SCORE, TYPICAL_CONFIDENCE = 0.3, 0.8


class TrainedModel:
    def __init__(
        self, source: str, image_size: Size | None = None, tile: Tile | None = None, config: str | None = None
    ) -> None:
        checkpoint, record = open_model(source, config)
        source = checkpoint.source
        self.conditions, self.figures = checkpoint.conditions, checkpoint.content['meta'].get('figures', {})
        if record.scope != 'mmdet' or record.test_pipeline is None:
            raise UserError(f'{source} is not a detector with a test pipeline. Evaluate it with `dsanet test`.')
        self.record = record
        self.model: Any = revert_sync_batchnorm(record.build(MODELS, record.model, source))
        load_strict(self.model.eval().requires_grad_(False), checkpoint.content['state_dict'], source)
        steps = [dict(step) for step in record.test_pipeline if not get_type_name(step).startswith('Load')]
        preprocessing = record.viewing.apply_overrides(steps, image_size, tile)
        self.pipeline = Compose([record.build(TRANSFORMS, step, source) for step in substitute_safe_steps(steps)])
        thresholds = record.thresholds or Thresholds(
            default := self._compute_default_threshold(), (default,) * len(record.classes)
        )
        classes, category_ids = list(record.classes), list(record.category_ids)
        self.metadata = ModelMetadata(source, classes, category_ids, thresholds, record.held_out, steps, preprocessing)

    def _compute_default_threshold(self) -> float:
        head = getattr(self.model, 'bbox_head', None)
        alpha = head.alpha if isinstance(head, ConfRetinaHead) else 0
        return float(fuse_scores(torch.tensor(DEFAULT_CLASS_SCORE), torch.tensor(TYPICAL_CONFIDENCE), alpha))
