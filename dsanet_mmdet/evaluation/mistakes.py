"""Classifies a model's errors, and finds those that are probably label errors."""

from typing import NamedTuple

import numpy as np

from dsanet_mmdet.evaluation.coco_eval import Objects
from dsanet_mmdet.evaluation.operating_point import IOU, OperatingPoint, group_rows, iter_image_ious

BACKGROUND_IOU = 0.1  # TIDE's IoU, under which a box is on the background
NONE = -1
WRONG_CLASS, DUPLICATE, MISPLACED, BACKGROUND, MISSED = KINDS = ('Cls', 'Dupe', 'Loc', 'Bkg', 'Miss')
MIN_SUSPICION = 0.25


class Mistake(NamedTuple):
    kind: str
    image: int
    detection: int  # A row, or NONE
    truth: int  # A row, or NONE
    doubt: float  # In the label, from 0 to 1. It is for ranking, and is no probability.


def find_mistakes(truth: Objects, detections: Objects, point: OperatingPoint) -> list[Mistake]:
    """Return the false positives at `point` by descending score, then the false negatives that they do not explain."""
    assert detections.scores is not None
    false_positives, ignored = np.flatnonzero(point.is_false_positive), truth.ignored
    causes = dict.fromkeys(
        false_positives[np.argsort(-detections.scores[false_positives], kind='stable')].tolist(), (BACKGROUND, NONE)
    )
    best_score, is_noticed = np.zeros(len(ignored)), np.zeros(len(ignored), bool)
    is_false_positive = point.is_false_positive
    for true, predicted, overlaps in iter_image_ious(truth, detections):
        overlaps[:, ignored[true]] = 0
        same = overlaps * (detections.labels[predicted, None] == truth.labels[true])
        best_score[true] = (detections.scores[predicted, None] * (same >= IOU)).max(0)
        is_noticed[true] = overlaps.max(0) >= 3 * BACKGROUND_IOU
        for row in np.flatnonzero(is_false_positive[predicted]).tolist():
            if cause := _classify_false_positive(same[row], overlaps[row], point.is_missed[true]):
                causes[int(predicted[row])] = cause[0], int(true[cause[1]])

    classes, mistakes = len(point.thresholds.by_class), []
    percentiles = _compute_score_percentiles(detections, point, classes)
    for row, (kind, other) in causes.items():
        doubt = percentiles[row] * (kind != DUPLICATE)
        if kind == WRONG_CLASS:  # A model that is this sure is seldom wrong about the class too.
            doubt = (0.75 + doubt / 4) * max(1 - best_score[other] / detections.scores[row], 0) ** 0.25
        mistakes.append(Mistake(kind, int(detections.images[row]), row, other, float(doubt)))
    explained = {mistake.truth for mistake in mistakes}
    recall = 1 - np.bincount(truth.labels, point.is_missed, classes) / np.bincount(truth.labels, None, classes).clip(1)
    for row in sorted(set(np.flatnonzero(point.is_missed).tolist()) - explained, key=lambda row: best_score[row]):
        # A label on which the model sees nothing at all is suspect only if it finds nearly all the others.
        doubt = 0 if is_noticed[row] else recall[truth.labels[row]] ** 4
        mistakes.append(Mistake(MISSED, int(truth.images[row]), NONE, row, float(doubt)))
    return mistakes


def find_suspect_labels(mistakes: list[Mistake]) -> list[Mistake]:
    """Return those of `mistakes` that are probably label errors, the most probable first."""
    return sorted(
        (mistake for mistake in mistakes if mistake.doubt >= MIN_SUSPICION), key=lambda mistake: -mistake.doubt
    )


def _classify_false_positive(
    same_class: np.ndarray, any_class: np.ndarray, is_missed: np.ndarray
) -> tuple[str, int] | None:
    """Return the error type and object index for a false positive's IoUs (G,), or None for background."""
    if same_class.max() >= IOU:
        return DUPLICATE, int(same_class.argmax())
    if any_class.max() >= IOU:
        return WRONG_CLASS, int(any_class.argmax())
    # In a crowded image, any box touches a neighbour that has been found already.
    near = same_class * (is_missed | (same_class >= 3 * BACKGROUND_IOU))
    return (MISPLACED, int(near.argmax())) if near.max() >= BACKGROUND_IOU else None


def _compute_score_percentiles(detections: Objects, point: OperatingPoint, classes: int) -> np.ndarray:
    """Return (P,): the fraction of its class's true positives that each of `detections` outscores."""
    assert detections.scores is not None
    percentiles, is_true_positive = np.zeros(len(detections.scores)), point.is_true_positive
    for rows in group_rows(detections.labels, classes):
        hit_rows = rows[is_true_positive[rows]]
        hits = np.sort(detections.scores[hit_rows])
        percentiles[rows] = np.searchsorted(hits, detections.scores[rows]) / (len(hits) + 5)  # A few hits say little.
    return percentiles
