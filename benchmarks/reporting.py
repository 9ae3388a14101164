"""Times the report of a made-up evaluation with COCO's 80 classes and 100 detections an image."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmdet.datasets import CocoDataset

from dsanet_mmdet.data.images import probe_image
from dsanet_mmdet.evaluation.coco_eval import IOU_THRESHOLDS, Objects, evaluate
from dsanet_mmdet.evaluation.metric import Evaluation, ImageResult, collect_detections
from dsanet_mmdet.evaluation.report import render_report


def synthesize_evaluation(photos: Sequence[Path], images: int, objects: int = 7, detections: int = 100) -> Evaluation:
    """The first detections of each image lie on its objects, and some of those have the next class."""
    draws, classes = np.random.default_rng(0), CocoDataset.METAINFO['classes']
    sizes, results, boxes, labels = [probe_image(photo)[:2] for photo in photos], [], [], []
    for image in range(images):
        size = sizes[image % len(photos)]
        own = np.tile(size, 2) * draws.uniform((0, 0, 0.03, 0.03), (0.7, 0.7, 0.3, 0.3), (detections, 4))
        kinds, is_near = draws.integers(0, len(classes), detections), np.arange(detections) < objects
        boxes.append(own[:objects].copy())
        labels.append(kinds[:objects])
        own[:, :2] += own[:, 2:] * draws.normal(0, 0.1, (detections, 2))
        corners, scores = np.hstack([own[:, :2], own[:, :2] + own[:, 2:]]), draws.beta(1 + 3 * is_near, 8 - 6 * is_near)
        actual = (kinds + (draws.random(detections) < 0.1)) % len(classes)
        path = str(photos[image % len(photos)])
        results.append(ImageResult(image, size, corners, scores, actual, [], path, True, None, ''))
    true, rows = np.concatenate(boxes), np.arange(images).repeat(objects)
    truth = Objects(rows, np.concatenate(labels), true, areas=true[:, 2:].prod(1), crowd=np.zeros(len(rows), bool))
    all_found, all_sizes = collect_detections(results, 'bbox'), np.array([result.size for result in results])
    curves = evaluate(truth, all_found, all_sizes, len(classes), 'hotcoco', IOU_THRESHOLDS, (1, 10, 100))
    return Evaluation(classes, results, truth, all_found, curves)


def measure_report(photos: Sequence[Path]) -> None:
    print('| Images | Seconds | MB |\n| --- | --- | --- |')
    for images in (500, 5000):
        evaluation, start = synthesize_evaluation(photos, images), time.perf_counter()
        page = render_report('Made up', {}, {}, evaluation)
        print(f'| {images:,} | {time.perf_counter() - start:.1f} | {len(page.encode()) / 1e6:.1f} |', flush=True)
