"""The COCO metric, on the same reader as the dataset."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from mmdet.registry import METRICS
from mmdet.structures.mask import encode_mask_results
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from dsanet_mmdet.data.coco_json import normalize_class_name, normalize_id
from dsanet_mmdet.data.reader import map_labels_by_name, read_annotations
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.coco_eval import BACKENDS, IGNORED_AREA, IOU_THRESHOLDS, Curves, Objects, evaluate
from dsanet_mmdet.evaluation.operating_point import OperatingPoint, Thresholds, find_operating_point
from dsanet_mmdet.output_directory import OutputDirectory

KINDS = ('bbox', 'segm')


@dataclass
class ImageResult:
    image_id: int | str
    size: tuple[int, int]  # Width and height
    corners: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: list[dict]
    path: str
    upright: bool
    pixel_range: tuple[int, int] | None
    ann_file: str

    @classmethod
    def from_sample(cls, sample: dict, with_masks: bool = False) -> 'ImageResult':
        """Return the predictions of one of mmdet's samples, with RLE masks if `with_masks`."""
        predicted = sample['pred_instances']
        corners, scores, labels = (predicted[name].cpu().numpy() for name in ('bboxes', 'scores', 'labels'))
        masks = encode_mask_results(predicted['masks'].cpu().numpy()) if with_masks else []
        return cls(
            image_id=sample.get('img_id', ''),
            size=sample['ori_shape'][::-1],
            corners=corners,
            scores=scores,
            labels=labels.astype(np.int64),  # CrowdDet gives floats.
            masks=[{**mask, 'counts': mask['counts'].decode()} for mask in masks],
            path=sample.get('img_path', ''),
            upright=not sample.get('ignore_orientation'),
            pixel_range=sample.get('pixel_range'),
            ann_file=os.path.normpath(sample.get('ann_file', '')),
        )


@dataclass
class Evaluation:
    """The inputs and tables of a box evaluation. Image indices refer to `results`."""

    classes: Sequence[str]
    results: list[ImageResult]
    truth: Objects
    detections: Objects
    curves: Curves
    thresholds: Thresholds | None = None  # Those of a model under test. Otherwise the best are found.

    @cached_property
    def operating_point(self) -> OperatingPoint | None:
        return find_operating_point(self.truth, self.detections, len(self.classes), self.thresholds)


def get_last_evaluation(loop: Any) -> Evaluation | None:
    """Return the latest evaluation of the validation or test `loop`, which only the first process has."""
    metrics = () if loop is None else loop.evaluator.metrics
    return next((metric.last for metric in metrics if isinstance(getattr(metric, 'last', None), Evaluation)), None)


@METRICS.register_module()
class CheckedCocoMetric(BaseMetric):
    """COCO's 12 figures, unrounded, under `CocoMetric`'s keys. Classes are matched by name.

    Args:
        ann_file: The ground truth, or a list of the datasets' files, for the AP of their union. Only the images
            that were predicted count.
        metric: 'bbox', 'segm' or both.
        classwise: Adds each class's AP, as `<name>_precision`.
        proposal_nums: The limits on detections per image and class. By default COCO's. AP is at the greatest.
        iou_thrs: By default COCO's 0.5, 0.55, ..., 0.95.
        format_only: Only write the results file.
        outfile_prefix: Write results, with the file's own ids, to `<prefix>.bbox.json` and `<prefix>.segm.json`.
        backend: 'hotcoco', or the much slower reference 'pycocotools'.
    """

    default_prefix = 'coco'

    def __init__(
        self,
        ann_file: str | Sequence[str],
        metric: str | Sequence[str] = 'bbox',
        classwise: bool = False,
        proposal_nums: Sequence[int] = (1, 10, 100),
        iou_thrs: float | Sequence[float] | None = None,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend: str = 'hotcoco',
        backend_args: None = None,
        prefix: str | None = None,
    ) -> None:
        # 'gpu' means through the process group, on CPUs too. 'cpu' needs a directory that all nodes share.
        super().__init__(collect_device='gpu', prefix=prefix)
        self.kinds = [metric] if isinstance(metric, str) else list(metric)
        if not set(self.kinds) <= set(KINDS) or backend not in BACKENDS or backend_args is not None:
            raise UserError(f'CheckedCocoMetric takes local files, metric in {KINDS} and backend in {tuple(BACKENDS)}.')
        if format_only and outfile_prefix is None:
            raise UserError('CheckedCocoMetric needs an outfile_prefix with format_only.')
        self.ann_file = ann_file
        files = [ann_file] if isinstance(ann_file, str) else ann_file
        self.files = {os.path.normpath(file): read_annotations(file) for file in files}
        self.classwise = classwise
        self.limits = sorted(proposal_nums)
        self.iou_thresholds = IOU_THRESHOLDS if iou_thrs is None else np.atleast_1d(iou_thrs)
        self.format_only = format_only
        self.outfile_prefix = outfile_prefix
        self.backend = backend
        self.last: Evaluation | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [ImageResult.from_sample(sample, 'segm' in self.kinds) for sample in data_samples]

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, float]:
        results = self._sort_results(results)
        classes, sizes = self.dataset_meta['classes'], np.array([result.size for result in results])
        figures: dict[str, float] = {}
        for kind in self.kinds:
            detections = collect_detections(results, kind)
            for index, file in enumerate(self.files, 1) if self.outfile_prefix is not None else ():
                number = f'.{index}' if len(self.files) > 1 else ''
                file_results = [result for result in results if result.ann_file == file]
                self._write_results(Path(f'{self.outfile_prefix}{number}.{kind}.json'), file, file_results, kind)
            if self.format_only:
                continue
            if not any(len(annotations.boxes) for annotations in self.files.values()):
                print_log(f'{self.ann_file} has no boxes, so there is no AP to report.', 'current')
                continue
            truth = self._collect_targets(results, kind)
            curves = evaluate(truth, detections, sizes, len(classes), self.backend, self.iou_thresholds, self.limits)
            if kind == 'bbox':
                self.last = Evaluation(classes, results, truth, detections, curves)
            figures |= {f'{kind}_{name}': value for name, value in curves.summarize().items()}
            if self.classwise:
                figures |= {f'{name}_precision': curves.summarize(label)['mAP'] for label, name in enumerate(classes)}
        return figures

    def _sort_results(self, results: list[ImageResult]) -> list[ImageResult]:
        """Return `results` without duplicates and sorted by id, which is how pycocotools breaks score ties."""
        by_id: dict[tuple, ImageResult] = {}
        for result in results:
            if isinstance(self.ann_file, str):
                result.ann_file = next(iter(self.files))
            key = (result.ann_file, isinstance(record_id := normalize_id(result.image_id), str), record_id)
            if result.ann_file in self.files and by_id.setdefault(key, result).path != result.path:
                raise UserError(
                    f"{by_id[key].path} and {result.path} both have the id {record_id!r}. Give the evaluator's "
                    "ann_file a list of the datasets' files."
                )
        if not by_id:
            raise UserError(f'No image is from {self.ann_file}. Give the evaluator the same ann_file as the dataset.')
        return [by_id[key] for key in sorted(by_id)]

    def _collect_targets(self, results: list[ImageResult], kind: str) -> Objects:
        images, labels, boxes, _, areas, crowd, masks = zip(
            *(self._read_targets(file, results, kind) for file in self.files), strict=True
        )
        columns = map(np.concatenate, (images, labels, boxes))
        joined = [mask for image_masks in masks for mask in image_masks] if kind == 'segm' else None
        return Objects(*columns, areas=np.concatenate(areas), crowd=np.concatenate(crowd), masks=joined)  # type: ignore[misc, arg-type]

    def _read_targets(self, file: str, results: list[ImageResult], kind: str) -> Objects:
        annotations = self.files[file]
        rows = {normalize_id(image_id): row for row, image_id in enumerate(annotations.image_ids.tolist())}
        result_indices = np.full(len(rows), -1)
        for index, result in ((index, result) for index, result in enumerate(results) if result.ann_file == file):
            row = rows.get(normalize_id(result.image_id))
            if row is None or any(annotations.sizes[row] * (annotations.sizes[row] != result.size)):
                raise UserError(
                    f'Image {result.image_id!r} ({result.size[0]}x{result.size[1]}) is not in {file}. Give the '
                    'evaluator the same ann_file as the dataset.'
                )
            result_indices[row] = index
        images, labels = (
            result_indices[annotations.images],
            map_labels_by_name(annotations, self.dataset_meta['classes']),
        )
        kept = np.flatnonzero((images >= 0) & (labels >= 0))
        masks = [annotations.segmentations[box] for box in kept] if kind == 'segm' else None
        if masks is not None and not all(masks):
            raise UserError(f"{file} has annotations without a segmentation. Use metric='bbox'.")
        areas, crowd = np.where(annotations.difficult, IGNORED_AREA, annotations.areas)[kept], annotations.crowd[kept]
        return Objects(images[kept], labels[kept], annotations.boxes[kept], areas=areas, crowd=crowd, masks=masks)

    def _write_results(self, path: Path, file: str, results: list[ImageResult], kind: str) -> None:
        annotations, detections = self.files[file], collect_detections(results, kind)
        ids = dict(zip(annotations.class_names.tolist(), annotations.class_ids.tolist(), strict=True))
        category_ids = [ids.get(normalize_class_name(name)) for name in self.dataset_meta['classes']]
        rows = zip(*(column.tolist() for column in detections[:4]), strict=True)  # type: ignore[union-attr]
        records = [
            {'image_id': results[image].image_id, 'category_id': category_ids[label], 'bbox': box, 'score': score}
            for image, label, box, score in rows
        ]
        for record, mask in zip(records, detections.masks or (), strict=False):
            record['segmentation'] = mask
        known = [record for record in records if record['category_id'] is not None]
        if len(known) < len(records):
            left_out = len(records) - len(known)
            print_log(f'{path} leaves out {left_out:,} detections of classes that {file} lacks.', 'current')
        OutputDirectory(path.parent).write_text(path.name, orjson.dumps(known).decode())


def collect_detections(results: list[ImageResult], kind: str) -> Objects:
    """Return the detections of all `results`, with their masks if `kind` is 'segm'."""
    corners = np.concatenate([result.corners for result in results]).astype(np.float64)
    return Objects(
        images=np.repeat(np.arange(len(results)), [len(result.scores) for result in results]),
        labels=np.concatenate([result.labels for result in results]),
        boxes=np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1),
        scores=np.concatenate([result.scores for result in results]).astype(np.float64),
        masks=[mask for result in results for mask in result.masks] if kind == 'segm' else None,
    )
