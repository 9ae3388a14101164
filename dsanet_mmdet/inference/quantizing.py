"""`dsanet export --int8`: static quantisation, with the sensitive parts kept in float."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from dsanet_mmdet.data.images import read_pixels
from dsanet_mmdet.data.reader import Split
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.detector import Detections, Detector
from dsanet_mmdet.inference.onnx_model import import_onnxruntime
from dsanet_mmdet.inference.scoring import sample_rows, score_images

MAX_AP_LOSS = 0.005  # Of AP, from 0 to 1
CALIBRATION_IMAGES, PROBE_IMAGES, MAX_VAL_IMAGES = 48, 8, 500
# A node's name starts with that of its module.
PARTS = re.compile(r'backbone\.(layer\d)?|neck\.(attention)?|(cls|reg)_convs|retina_')


class Quantized(NamedTuple):
    path: Path
    before: float
    after: float


def quantize(original: Path, train: Split, val: Split) -> Quantized:
    """Return an int8 model beside `original`, calibrated on `train`, with its AP on `val` before and after."""
    rows, detector = sample_rows(val, MAX_VAL_IMAGES), Detector(original, score_thr=0, device='cpu')
    before = _measure_ap(detector, val, rows)
    print(f'In float, AP is {100 * before:.1f} on {len(rows):,} validation images.')
    nodes, write = (
        group_nodes_by_part(original),
        calibrate_quantizer(original, detector, _iter_pixels(train, CALIBRATION_IMAGES)),
    )
    in_float: list[str] = []
    by_sensitivity = None
    while in_int8 := [part for part in nodes if part not in in_float]:
        path = write([node for part in in_int8 for node in nodes[part]])
        after = _measure_ap(Detector(path, score_thr=0, device='cpu'), val, rows)
        print(f'In int8{" but for " * bool(in_float)}{", ".join(in_float)}, it is {100 * after:.1f}.')
        if before - after <= MAX_AP_LOSS:
            return Quantized(path, before, after)
        by_sensitivity = by_sensitivity or _rank_by_sensitivity(detector, train, nodes, write)
        in_float.append(by_sensitivity[len(in_float)])
    raise UserError(f'No part of this model keeps its AP within {100 * MAX_AP_LOSS} in int8. Export it without --int8.')


def _measure_ap(detector: Detector, val: Split, rows: list[int]) -> float:
    if (figure := score_images(detector, val, rows)[0].get('coco/bbox_mAP', -1)) < 0:
        raise UserError(
            f'--int8 measures AP, and {val.title} has no boxes. Pass --data with labelled validation images.'
        )
    return figure


def group_nodes_by_part(model: Path) -> dict[str, list[str]]:
    """Return the names of the quantisable nodes of `model` by part.

    In the backbone they include Add and MaxPool, so that its maps stay in int8.
    """
    import onnx

    nodes = defaultdict(list)
    for node in onnx.load(model).graph.node:
        part = PARTS.search(node.name)
        is_between = node.op_type in ('Add', 'MaxPool') and 'backbone.' in node.name and '.gate' not in node.name
        if part and (node.op_type in ('Conv', 'Relu') or is_between):
            nodes[part[0].rstrip('._')].append(node.name)
    return nodes


def calibrate_quantizer(
    original: Path, detector: Detector, images: Iterable[np.ndarray]
) -> Callable[[list[str]], Path]:
    """Calibrate `original` on `images`, and return a function that writes it with the named nodes in int8."""
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantType, create_calibrator
    from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

    class Images(CalibrationDataReader):
        def __init__(self) -> None:
            self.inputs = (next(iter(detector.prepare(pixels).samples))['inputs'] for pixels in images)

        def get_next(self) -> dict | None:
            return next(({'images': image[None]} for image in self.inputs), None)

    kinds, path = ['Conv', 'Relu', 'Add', 'MaxPool'], original.with_name('int8.onnx')
    logging.getLogger().setLevel(logging.ERROR)  # It advises of each tensor that has no range.
    calibrator = create_calibrator(
        original, kinds, str(original.with_name('calibrating.onnx')), extra_options={'moving_average': True}
    )
    calibrator.collect_data(Images())
    ranges = calibrator.compute_data()

    def write(nodes: list[str]) -> Path:
        model = onnx.shape_inference.infer_shapes(onnx.load(original))
        # With 7-bit weights, sums cannot saturate on a CPU without VNNI.
        quantizer = QDQQuantizer(
            model, True, True, QuantType.QInt8, QuantType.QUInt8, deepcopy(ranges), nodes, [], kinds, {}
        )
        quantized = quantizer.quantize_model()
        del quantized.graph.value_info[:]
        onnx.save(quantized, path)
        return path

    return write


def _rank_by_sensitivity(
    detector: Detector, train: Split, nodes: dict[str, list[str]], write: Callable[[list[str]], Path]
) -> list[str]:
    """Return the parts in `nodes`, by how much quantising each changes the detections on `train`, largest first."""
    images = list(_iter_pixels(train, PROBE_IMAGES))
    expected = detector(images, bgr=True)
    actual = {
        part: Detector(write(part_nodes), score_thr=0, device='cpu')(images, bgr=True)
        for part, part_nodes in nodes.items()
    }
    return sorted(nodes, key=lambda part: -sum(map(_measure_change, expected, actual[part])))


def _measure_change(expected: Detections, actual: Detections) -> float:
    """Return the score-weighted difference in boxes and scores between `expected` and `actual`."""
    if not len(expected) or not len(actual):
        return float(expected.scores.sum())
    overlaps = box_iou(*(torch.from_numpy(detections.boxes) for detections in (expected, actual))).numpy()
    overlaps *= expected.labels[:, None] == actual.labels
    changes = 1 - overlaps.max(1) + np.abs(expected.scores - actual.scores[overlaps.argmax(1)])
    return float(changes @ expected.scores**4)


def _iter_pixels(split: Split, max_count: int) -> Iterator[Any]:
    return (read_pixels(split.get_image_path(row), split.files.upright[row]) for row in sample_rows(split, max_count))
