"""Error analysis of an evaluation. hotcoco computes the error types, the confusion matrix and the calibration."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from hotcoco import metrics
from scipy import stats

from dsanet_mmdet.data.survey import COCO_AREA_LIMITS
from dsanet_mmdet.evaluation.coco_eval import AREAS, Objects, match_detections
from dsanet_mmdet.evaluation.metric import Evaluation
from dsanet_mmdet.evaluation.mistakes import Mistake, find_mistakes
from dsanet_mmdet.evaluation.operating_point import IN_CROWD, IOU, OperatingPoint

HALVES, DETECTIONS_FOR_HALVES = (12, 100), 4_000_000  # Fewer for a large set, whose interval is narrow anyway
MIN_IMAGES = 4


class DetectionCounts(NamedTuple):
    """The counts and AP of one class, one size range or the whole set."""

    objects: int
    found: int
    false_positives: int
    ap: float  # -1 without objects

    @property
    def recall(self) -> float:
        return self.found / self.objects if self.objects else -1

    @property
    def precision(self) -> float:
        return self.found / shown if (shown := self.found + self.false_positives) else -1


@dataclass
class Diagnosis:
    evaluation: Evaluation
    point: OperatingPoint

    @cached_property
    def total(self) -> DetectionCounts:
        truth, detections = self.evaluation.truth, self.evaluation.detections
        aps = [self.evaluation.curves.summarize()['mAP']]
        return self._count_by_group(0 * truth.labels, 0 * detections.labels, aps)[0]

    @cached_property
    def by_class(self) -> list[DetectionCounts]:
        aps = [self.evaluation.curves.summarize(label)['mAP'] for label in range(len(self.evaluation.classes))]
        return self._count_by_group(self.evaluation.truth.labels, self.evaluation.detections.labels, aps)

    @cached_property
    def by_size(self) -> list[DetectionCounts]:
        """The counts for small, medium and large objects."""
        areas = self.evaluation.truth.areas, self.evaluation.detections.boxes[:, 2:].prod(1)
        aps = [self.evaluation.curves.summarize()[f'mAP_{name}'] for name in AREAS]
        truth_groups, detection_groups = (np.digitize(np.asarray(values), COCO_AREA_LIMITS) for values in areas)
        return self._count_by_group(truth_groups, detection_groups, aps)

    @cached_property
    def mistakes(self) -> list[Mistake]:
        return find_mistakes(self.evaluation.truth, self.evaluation.detections, self.point)

    @cached_property
    def errors_by_image(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of false negatives (I,) and false positives (I,)."""
        truth, detections, count = self.evaluation.truth, self.evaluation.detections, len(self.evaluation.results)
        misses, alarms = truth.images[self.point.is_missed], detections.images[self.point.is_false_positive]
        return np.bincount(misses, minlength=count), np.bincount(alarms, minlength=count)

    def find_worst_images(self, count: int) -> list[int]:
        """Return the indices of up to `count` images with the most errors."""
        errors = np.add(*self.errors_by_image)
        return np.argsort(-errors, kind='stable')[: min(count, np.count_nonzero(errors))].tolist()

    @cached_property
    def ap_lost(self) -> dict[str, float]:
        """The AP50 that correcting each type of error would gain (TIDE, arXiv 2008.08115)."""
        has_iou = np.isclose(self.evaluation.curves.iou_thresholds, IOU).any()
        evaluator = (
            self._evaluator if has_iou else self._run_matching(self.evaluation.truth, self.evaluation.detections, [IOU])
        )
        return evaluator.tide_errors(IOU)['delta_ap']

    @cached_property
    def confusions(self) -> np.ndarray:
        """(K + 1, K + 1) counts at the thresholds, by labelled class and then detected class. The last is neither."""
        shown = self.evaluation.detections.select_rows(self.point.is_shown & (self.point.matches != IN_CROWD))
        counted = self.evaluation.truth.select_rows(~self.evaluation.truth.ignored)
        max_detections = int(np.bincount(shown.images, minlength=1).max()) + 1
        return self._run_matching(counted, shown).confusion_matrix(IOU, max_detections)['matrix'].astype(np.int64)

    @cached_property
    def wrong_classes(self) -> np.ndarray:
        """(K, K): the confusions between two different classes."""
        counts = self.confusions[:-1, :-1].copy()
        np.fill_diagonal(counts, 0)
        return counts

    @cached_property
    def calibration(self) -> list[dict]:
        """The precision in each of ten score bins."""
        is_judged = self.point.matches != IN_CROWD
        scores = self.evaluation.detections.scores[is_judged].clip(0, 1)  # type: ignore[index]
        return [
            score_bin
            for score_bin in metrics.calibration_curve(scores, self.point.matches[is_judged] >= 0)
            if score_bin['count']
        ]

    @cached_property
    def margin(self) -> float | None:
        """Half the 95% confidence interval of AP, estimated from random halves of the images."""
        if (images := len(self.evaluation.results)) < MIN_IMAGES:
            return None
        count = np.clip(DETECTIONS_FOR_HALVES // max(len(self.evaluation.detections.images), 1), *HALVES)
        draws = np.random.default_rng(0)
        halves = {str(draw): draws.permutation(images)[: images // 2].tolist() for draw in range(count)}
        sliced = self._evaluator.slice_by(halves)
        aps = [ap for name in halves if (ap := sliced[name]['AP']) >= 0]
        return float(stats.t.ppf(0.975, min(len(aps), images) - 1) * np.std(aps, ddof=1)) if len(aps) > 1 else None

    @cached_property
    def file_names(self) -> list[str]:
        """The image paths, relative to their common directory."""
        paths = [os.path.abspath(result.path or str(result.image_id)) for result in self.evaluation.results]
        directory = os.path.join(os.path.commonpath(list(map(os.path.dirname, paths))), '')
        return [path.removeprefix(directory) for path in paths]

    @cached_property
    def _evaluator(self) -> Any:
        return self._run_matching(self.evaluation.truth, self.evaluation.detections)

    def _run_matching(self, truth: Objects, detections: Objects, ious: list[float] | None = None) -> Any:
        curves, sizes = self.evaluation.curves, np.array([result.size for result in self.evaluation.results])
        settings = dict(iouThrs=ious or curves.iou_thresholds, maxDets=[curves.limits[-1]])
        return match_detections(truth, detections, sizes, len(self.evaluation.classes), 'hotcoco', settings)

    def _count_by_group(
        self, of_truth: np.ndarray, of_detections: np.ndarray, aps: list[float]
    ) -> list[DetectionCounts]:
        """Return the counts of each group, from the group indices `of_truth` (G,) and `of_detections` (P,)."""
        counted = ~self.evaluation.truth.ignored
        groups = (
            of_truth[counted],
            of_truth[counted & ~self.point.is_missed],
            of_detections[self.point.is_false_positive],
        )
        columns = (np.bincount(indices, minlength=len(aps)).tolist() for indices in groups)
        return [DetectionCounts(*row) for row in zip(*columns, aps, strict=True)]
