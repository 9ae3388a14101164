"""The thresholds and the report for a config whose entry metric is not COCO's, such as `VOCMetric`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from dsanet_mmdet.evaluation.coco_eval import IGNORED_AREA, IOU_THRESHOLDS, Objects, evaluate
from dsanet_mmdet.evaluation.metric import Evaluation, ImageResult, collect_detections


class SampleMetric(BaseMetric):
    """Takes the objects from the samples, in the original image's pixels, and adds no figure to the config's entry."""

    default_prefix = 'report'

    def __init__(self) -> None:
        super().__init__(collect_device='gpu')
        self.last: Evaluation | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            groups = sample['gt_instances'], sample['ignored_instances']
            corners, labels = (
                np.concatenate(
                    [getattr(instances[name], 'tensor', instances[name]).cpu().numpy() for instances in groups]
                )
                for name in ('bboxes', 'labels')
            )
            is_ignored = np.arange(len(labels)) >= len(groups[0]['labels'])
            self.results.append((ImageResult.from_sample(sample), corners.astype(np.float64), labels, is_ignored))

    def compute_metrics(self, results: list) -> dict:
        images, *columns = zip(*results, strict=True)
        corners, labels, is_ignored = map(np.concatenate, columns)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        rows = np.repeat(np.arange(len(images)), list(map(len, columns[1])))
        areas = np.where(is_ignored, IGNORED_AREA, boxes[:, 2:].prod(1))
        truth = Objects(rows, labels, boxes, areas=areas, crowd=np.zeros(len(rows), bool))
        detections, classes = collect_detections(list(images), 'bbox'), self.dataset_meta['classes']
        sizes, limit = np.array([image.size for image in images]), max(100, *(len(entry.scores) for entry in images))
        curves = evaluate(truth, detections, sizes, len(classes), 'hotcoco', IOU_THRESHOLDS, [limit])
        self.last = Evaluation(classes, list(images), truth, detections, curves) if len(rows) else None
        return {}
