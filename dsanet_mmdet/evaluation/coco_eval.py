"""Runs COCO's evaluation on arrays, with either of two libraries that give the same figures."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

AREAS = ('s', 'm', 'l')
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IGNORED_AREA = 1e12  # Beyond every range, so that such an object is neither rewarded nor missed


class Objects(NamedTuple):
    """True or detected objects, one a row. Images and labels are numbered from 0."""

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray  # x, y, width, height
    scores: np.ndarray | None = None  # Of detections
    areas: np.ndarray | None = None  # Of the ground truth
    crowd: np.ndarray | None = None  # Of the ground truth
    masks: list | None = None

    @property
    def ignored(self) -> np.ndarray:
        """A mask of the ground-truth objects that count as neither a true positive nor a false negative."""
        return np.asarray(self.crowd, bool) | (self.areas == IGNORED_AREA)

    @property
    def corners(self) -> np.ndarray:
        return np.hstack([self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:].clip(min=0)])

    def select_rows(self, rows: Any) -> 'Objects':
        """Return the objects at `rows`, without their masks."""
        return Objects(*(None if column is None else column[rows] for column in self[:-1]))  # type: ignore[arg-type]


class Curves(NamedTuple):
    """COCOeval's tables, -1 where there is no object. T IoU thresholds, R recalls, 4 areas, L limits."""

    precision: np.ndarray  # (T, R, K, 4, L)
    recall: np.ndarray  # (T, K, 4, L)
    iou_thresholds: np.ndarray
    limits: Sequence[int]  # Detections per image and class

    def summarize(self, label: int | None = None) -> dict[str, float]:
        """Return COCO's 12 metrics under mmdet's names, for the class `label` or by default for all."""
        classes = slice(None) if label is None else [label]
        precision, recall = self.precision[:, :, classes], self.recall[:, classes]
        iou_masks = {iou: np.isclose(self.iou_thresholds, iou / 100) for iou in (50, 75)}
        tables = {
            'mAP': precision[..., 0, -1],
            **{f'mAP_{iou}': precision[chosen][..., 0, -1] for iou, chosen in iou_masks.items()},
            **{f'mAP_{area}': precision[..., index, -1] for index, area in enumerate(AREAS, 1)},
            **{f'AR@{limit}': recall[..., 0, index] for index, limit in enumerate(self.limits)},
            **{f'AR_{area}@{self.limits[-1]}': recall[..., index, -1] for index, area in enumerate(AREAS, 1)},
        }
        return {name: float(table[table > -1].mean()) if (table > -1).any() else -1.0 for name, table in tables.items()}


def evaluate(
    truth: Objects,
    detections: Objects,
    image_sizes: np.ndarray,
    class_count: int,
    backend: str,
    iou_thresholds: np.ndarray,
    limits: Sequence[int],
) -> Curves:
    """Return COCOeval's tables for `detections` against `truth`, on masks if they have them and on boxes otherwise.

    `image_sizes` (I, 2) are widths and heights, and `limits` are COCO's maxDets.
    """
    settings = dict(iouThrs=iou_thresholds, maxDets=list(limits))
    evaluator = match_detections(truth, detections, image_sizes, class_count, backend, settings)
    with redirect_stdout(io.StringIO()):
        evaluator.accumulate()
    tables = evaluator.eval
    return Curves(np.asarray(tables['precision']), np.asarray(tables['recall']), iou_thresholds, limits)


def match_detections(
    truth: Objects, detections: Objects, image_sizes: np.ndarray, class_count: int, backend: str, settings: dict
) -> Any:
    """Return a `COCOeval` of `backend` that has matched `detections` to `truth`. `settings` go to its `params`."""
    images = [{'id': row, 'width': width, 'height': height} for row, (width, height) in enumerate(image_sizes.tolist())]
    categories = [{'id': label, 'name': str(label)} for label in range(class_count)]
    with redirect_stdout(io.StringIO()):
        evaluator = BACKENDS[backend](images, categories, truth, detections)
        params = evaluator.params
        for name, value in settings.items():
            setattr(params, name, value)
        evaluator.params = params
        evaluator.evaluate()
    return evaluator


def _build_hotcoco_evaluator(images: list[dict], categories: list[dict], truth: Objects, detections: Objects) -> Any:
    from hotcoco import COCO, COCOeval

    columns = (truth.images, truth.labels, truth.boxes)
    true = COCO.from_arrays(
        images, categories, *columns, area=truth.areas, iscrowd=truth.crowd, segmentation=truth.masks
    )
    if detections.masks is not None:
        return COCOeval(true, true.load_res(_build_records(detections)), 'segm')
    rows = np.column_stack([detections.images, detections.boxes, detections.scores, detections.labels])  # type: ignore
    return COCOeval(true, true.load_res(rows.astype(np.float64)), 'bbox')


def _build_pycocotools_evaluator(
    images: list[dict], categories: list[dict], truth: Objects, detections: Objects
) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    true = COCO()
    # Ids start at 1: pycocotools takes a match with annotation 0 for a miss.
    annotations = [{'id': index, **record} for index, record in enumerate(_build_records(truth), 1)]
    true.dataset = {'images': images, 'categories': categories, 'annotations': annotations}
    true.createIndex()
    predicted = true.loadRes(_build_records(detections)) if len(detections.images) else COCO()
    return COCOeval(true, predicted, 'bbox' if detections.masks is None else 'segm')


def _build_records(objects: Objects) -> list[dict]:
    names = ('image_id', 'category_id', 'bbox', 'score', 'area', 'iscrowd', 'segmentation')
    columns = {
        name: column.tolist() if isinstance(column, np.ndarray) else column
        for name, column in zip(names, objects, strict=True)
        if column is not None
    }
    if objects.masks is not None and objects.scores is not None:
        del columns['bbox']  # Or the box's area would be taken for the mask's.
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]  # type: ignore


BACKENDS = {'hotcoco': _build_hotcoco_evaluator, 'pycocotools': _build_pycocotools_evaluator}
