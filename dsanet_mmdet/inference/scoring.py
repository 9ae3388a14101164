"""COCO's metrics for a `Detector`. An ONNX file is tested this way, because it has no runner."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.config.limits import COCO_LIMITS, compute_detection_limit
from dsanet_mmdet.data.classes import check_classes
from dsanet_mmdet.data.images import read_pixels
from dsanet_mmdet.data.reader import Split, read_split
from dsanet_mmdet.data.report import describe
from dsanet_mmdet.data.sets import open_data
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.evaluation.metric import CheckedCocoMetric
from dsanet_mmdet.evaluation.report import render_report
from dsanet_mmdet.inference.detector import Detector
from dsanet_mmdet.runs.run_directory import REPORT, RESULTS, RunDirectory


def score_images(
    detector: Detector, split: Split, rows: Sequence[int], results: str | None = None
) -> tuple[dict[str, float], CheckedCocoMetric]:
    """Return the metrics of `detector`, whose threshold should be 0, on `rows` of `split`, and the metric object.

    `results` is the prefix of a results file to write.
    """
    check_classes(detector.classes, split.annotations.class_names.tolist(), split.title, training=False)
    limit = compute_detection_limit(DataFacts(val=[split]))
    metric = CheckedCocoMetric(
        str(split.path), proposal_nums=(*COCO_LIMITS, *filter(None, [limit])), outfile_prefix=results
    )
    metric.dataset_meta = {'classes': detector.classes}
    for row in tqdm(rows, unit='image', leave=False, disable=None):
        path, upright = split.get_image_path(row), bool(split.files.upright[row])
        (detections,) = detector.detect_prepared([detector.prepare(pixels := read_pixels(path, upright))])
        columns = map(torch.from_numpy, (detections.boxes, detections.scores, detections.labels))
        sample = dict(img_id=split.annotations.image_ids[row], img_path=path, ori_shape=pixels.shape[:2])
        sample |= dict(pred_instances=dict(zip(('bboxes', 'scores', 'labels'), columns, strict=True)))
        metric.process({}, [{**sample, 'ignore_orientation': not upright}])
    return metric.evaluate(len(rows)), metric


def sample_rows(split: Split, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced image rows of `split`."""
    return np.unique(np.linspace(0, len(split) - 1, min(max_count, len(split))).round().astype(int)).tolist()


def test_onnx(model: str, flags: Flags) -> None:
    """Evaluate the ONNX file `model` on the data of `flags`, and write its metrics and report."""
    sizes = dict(image_size=flags.image_size, tile=flags.tile, max_detections=flags.max_detections)
    detector = Detector(model, score_thr=0, **sizes)  # type: ignore[arg-type]
    data = open_data(flags.data, needs_training=False, held_out_before=detector.predictor.metadata.held_out)
    if 'val' not in data.splits:
        raise UserError('Testing an ONNX file needs --data, or --val-ann and --val-images.')
    split, directory = (
        read_split(*data.splits['val']),
        RunDirectory(flags.work_dir or Path('work_dirs', Path(model).stem)),
    )
    print(*data.notes, *describe(split, detector.classes, {}), f'Testing {model}', sep='\n')
    metrics, metric = score_images(detector, split, range(len(split)), str(directory.path / RESULTS))
    if metric.last:
        metric.last.thresholds = detector.predictor.metadata.thresholds
    directory = directory.get_test_directory()
    directory.save_metrics(metrics)
    print(*(f'{name}: {value:.4f}' for name, value in metrics.items()), sep='  ')
    print(f'Report: {directory.write_text(REPORT, render_report(Path(model).name, metrics, {}, metric.last))}')
