"""Soft-NMS and NMS matching against their written-out rules and, where mmcv is compiled, against its own."""

import math

import mmcv.ops
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou

from dsanet_mmdet.compat import nms_variants
from tests.compat.test_ops import sample_boxes, with_compiled

DECAYS = {
    'naive': lambda iou: float(iou < 0.3),
    'linear': lambda iou: 1 if iou < 0.3 else 1 - iou,
    'gaussian': lambda iou: math.exp(-(iou**2) / 0.7),
}
OPTIONS = dict(iou_threshold=0.3, sigma=0.7, min_score=0.1)


@pytest.mark.parametrize('method', DECAYS)
@pytest.mark.parametrize(('count', 'offset'), [(0, 0), (1, 0), (120, 0), (120, 1)])
def test_soft_nms_equals_the_written_out_rule(method, count, offset):
    boxes, scores = sample_boxes(count), torch.rand(count)
    ious = box_iou(*[boxes + torch.tensor([0, 0, offset, offset])] * 2).tolist()
    remaining, expected = dict(enumerate(scores.tolist())), {}
    while remaining:
        best = max(remaining, key=remaining.get)
        expected[best] = remaining.pop(best)
        decayed = {index: score * DECAYS[method](ious[best][index]) for index, score in remaining.items()}
        remaining = {index: score for index, score in decayed.items() if score >= 0.1}
    detections, indices = mmcv.ops.soft_nms(boxes, scores, method=method, offset=offset, **OPTIONS)
    assert indices.tolist() == list(expected)
    assert_close(detections, torch.cat([boxes[indices], torch.tensor(list(expected.values()))[:, None]], dim=1))


def test_nms_match_groups_each_box_under_the_first_kept_box_that_overlaps_it():
    boxes, scores = sample_boxes(150), torch.rand(150)
    ious, expected = box_iou(boxes, boxes), {}
    for index in scores.argsort(descending=True).tolist():
        kept = next((kept for kept in expected if ious[kept, index] >= 0.3), index)
        expected.setdefault(kept, []).append(index)
    groups = mmcv.ops.nms_match(torch.cat([boxes, scores[:, None]], dim=1), 0.3)
    assert [group.tolist() for group in groups] == list(expected.values())


@with_compiled
@pytest.mark.parametrize('method', DECAYS)
def test_both_equal_the_compiled_ops(method, monkeypatch):
    import mmcv._ext

    boxes, scores = sample_boxes(300), torch.rand(300)

    def run_ops():
        groups = mmcv.ops.nms_match(torch.cat([boxes, scores[:, None]], dim=1), 0.3)
        return groups, mmcv.ops.soft_nms(boxes, scores, method=method, offset=1, **OPTIONS)

    expected = run_ops()
    for name in ('softnms', 'nms_match'):
        monkeypatch.setattr(mmcv._ext, name, getattr(nms_variants, name))
    assert_close(run_ops(), expected)
