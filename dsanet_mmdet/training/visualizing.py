"""mmdet's pictures of detections, at a model's own thresholds."""

from collections.abc import Sequence
from typing import Any

from mmdet.engine import DetVisualizationHook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class ThresholdVisualizationHook(DetVisualizationHook):
    """Takes a score threshold for each class, instead of `score_thr`."""

    def __init__(self, thresholds: Sequence[float], **kwargs: Any) -> None:
        super().__init__(score_thr=0, **kwargs)
        self.thresholds = list(thresholds)

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: dict, outputs: Sequence) -> None:
        shown = [sample.clone() for sample in outputs]
        for sample in shown:
            predicted = sample.pred_instances
            sample.pred_instances = predicted[
                predicted.scores > predicted.scores.new_tensor(self.thresholds)[predicted.labels]
            ]
        super().after_test_iter(runner, batch_idx, data_batch, shown)
