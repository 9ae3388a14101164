"""Runs a checkpoint on the fast path."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from dsanet_mmdet.backends import apply_fast_path, cache_weights
from dsanet_mmdet.data.tiling import Boxes
from dsanet_mmdet.inference.trained_model import TrainedModel
from dsanet_mmdet.models.candidates import allow_detections
from dsanet_mmdet.nested import iter_sections
from dsanet_mmdet.runtime.devices import resolve_precision, select_device

MIN_SCORE_FRACTION = 0.5  # Of the threshold. Merging tiles looks at boxes somewhat under it.


class TorchModel(TrainedModel):
    """A `Predictor`, once `start` has been called."""

    def start(self, score_thr: float, limit: int, precision: str, device: str | None) -> None:
        """Move the model to `device` in `precision`, to return up to `limit` detections above `score_thr`."""
        self.max_detections, self.device = limit, select_device(device)
        for section in iter_sections(self.model.test_cfg):
            section.update({'score_thr': min(section['score_thr'], score_thr)} if 'score_thr' in section else {})
        self.model.test_cfg['min_score'] = MIN_SCORE_FRACTION * score_thr
        allow_detections(self.model.test_cfg, limit, at_least=True)
        apply_fast_path(self.model.to(self.device), resolve_precision(precision, self.device), self.device)
        self._contexts = ExitStack()  # Never closed, since the weights never change
        self._contexts.enter_context(cache_weights(self.model))

    def preprocess(self, bgr: np.ndarray, zoom: float | None = None) -> dict:
        shape = bgr.shape[:2]
        return self.pipeline(dict(img=bgr, img_id=0, img_path=None, img_shape=shape, ori_shape=shape, zoom=zoom))

    def get_batch_key(self, sample: dict) -> tuple:
        return tuple(-(-side // self.model.data_preprocessor.pad_size_divisor) for side in sample['inputs'].shape[1:])

    @torch.no_grad()
    def detect(self, batch: Sequence[dict]) -> list[Boxes]:
        return [Boxes.from_instances(result.pred_instances) for result in self.model.test_step(pseudo_collate(batch))]
