"""The score thresholds with the best F1 on the validation set, and the matches at those thresholds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pycocotools.mask import iou as box_iou

from dsanet_mmdet.evaluation.coco_eval import Objects

IOU = 0.5
FALSE_POSITIVE, IN_CROWD = -1, -2
MIN_OBJECTS = 30  # With fewer, a class's own threshold would mostly fit their noise.


class Thresholds(NamedTuple):
    overall: float
    by_class: tuple[float, ...]  # The overall one, for a class with few objects


class OperatingPoint(NamedTuple):
    thresholds: Thresholds
    matches: np.ndarray  # (P,): for each detection, the row of its object, or FALSE_POSITIVE or IN_CROWD
    is_shown: np.ndarray  # (P,): above its class's threshold
    is_missed: np.ndarray  # (G,)

    @property
    def is_true_positive(self) -> np.ndarray:
        return self.is_shown & (self.matches >= 0)

    @property
    def is_false_positive(self) -> np.ndarray:
        return self.is_shown & (self.matches == FALSE_POSITIVE)


def find_operating_point(
    truth: Objects, detections: Objects, classes: int, given: Thresholds | None = None
) -> OperatingPoint | None:
    """Match `detections` to `truth` at IoU 0.5, with the `given` thresholds or those of best F1.

    Without thresholds or any match, return None.
    """
    assert detections.scores is not None
    matches, counts = _match_detections(truth, detections), np.bincount(truth.labels[~truth.ignored], minlength=classes)
    if not given and not (matches >= 0).any():
        return None
    if not given:
        overall, class_thresholds = _find_best_threshold(detections.scores, matches, int(counts.sum())), []
        for count, rows in zip(counts.tolist(), group_rows(detections.labels, classes), strict=True):
            has_enough = count >= MIN_OBJECTS and (matches[rows] >= 0).any()
            class_thresholds.append(
                _find_best_threshold(detections.scores[rows], matches[rows], count) if has_enough else overall
            )
        given = Thresholds(overall, tuple(class_thresholds))
    is_shown, is_missed = detections.scores > np.array(given.by_class)[detections.labels], ~truth.ignored
    is_missed[matches[is_shown & (matches >= 0)]] = False
    return OperatingPoint(given, matches, is_shown, is_missed)


def iter_image_ious(truth: Objects, detections: Objects) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each image, yield its rows (G,) in `truth`, its rows (P,) in `detections` by score, and IoUs (P, G)."""
    assert detections.scores is not None
    count, ignored = max(objects.images.max(initial=0) for objects in (truth, detections)) + 1, truth.ignored
    for true, predicted in zip(group_rows(truth.images, count), group_rows(detections.images, count), strict=True):
        if len(true) and len(predicted):
            predicted = predicted[np.argsort(-detections.scores[predicted], kind='stable')]
            yield (
                true,
                predicted,
                box_iou(detections.boxes[predicted], truth.boxes[true], ignored[true].astype(np.uint8)),
            )


def group_rows(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Return, for each value in range(`count`), the indices at which `keys` has that value."""
    return np.split(np.argsort(keys, kind='stable'), np.cumsum(np.bincount(keys, minlength=count))[:-1])


def _find_best_threshold(scores: np.ndarray, matches: np.ndarray, objects: int) -> float:
    order = np.argsort(-scores, kind='stable')
    scores, hits, false_positives = (
        scores[order],
        np.cumsum(matches[order] >= 0),
        np.cumsum(matches[order] == FALSE_POSITIVE),
    )
    following = np.append(scores[1:], 0)
    last = int(
        (hits / (hits + false_positives + objects) * (scores > following)).argmax()
    )  # Equal scores cannot be parted.
    return float(scores[last] + following[last]) / 2


def _match_detections(truth: Objects, detections: Objects) -> np.ndarray:
    """Return each detection's object. As in COCO, by descending score, each takes the free object of highest IoU."""
    matches, ignored = np.full(len(detections.images), FALSE_POSITIVE), truth.ignored
    for true, predicted, overlaps in iter_image_ious(truth, detections):
        overlaps *= detections.labels[predicted, None] == truth.labels[true]
        matches[predicted[(overlaps[:, ignored[true]] >= IOU).any(1)]] = IN_CROWD
        overlaps[:, ignored[true]] = 0
        for row in np.flatnonzero(overlaps.max(1) >= IOU):
            if overlaps[row, best := overlaps[row].argmax()] >= IOU:
                matches[predicted[row]], overlaps[:, best] = true[best], 0
    return matches
