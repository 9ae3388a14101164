import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from dsanet_mmdet import Detector
from dsanet_mmdet.errors import UserError


def assert_same(a, b, atol=1e-3):
    assert a.names == b.names != []
    np.testing.assert_allclose(a.boxes, b.boxes, atol=atol)


def test_every_kind_of_input_gives_the_same(detector, photos):
    expected, image = detector(photos[0]), Image.open(photos[0])
    turned, exif = image.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    turned.info['exif'] = exif.tobytes()
    for actual in detector([str(photos[0]), image, image.convert('RGBA'), np.asarray(image), turned]):
        assert_same(actual, expected)
    assert_same(detector(cv2.imread(str(photos[0])), bgr=True), expected)
    assert not np.array_equal(detector(cv2.imread(str(photos[0]))).scores, expected.scores)


@pytest.mark.parametrize(
    'array', [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((2, 8, 8, 3), np.uint8)]
)
def test_an_ambiguous_array_is_refused(detector, array):
    with pytest.raises(UserError, match='uint16, of shape'):
        detector(array)


def test_batching_changes_no_result(checkpoint, detector, photos):
    batched = Detector(checkpoint, precision='fp32', batch_size=4)(photos[:9])
    for actual, path in zip(batched, photos, strict=False):
        np.testing.assert_allclose(actual.boxes, detector(path).boxes, atol=1e-2)


def test_the_default_threshold_has_the_best_f1(demo_run, checkpoint, detector, photos):
    truth = json.loads((demo_run / 'scenes/annotations/instances_val2017.json').read_text())['annotations']
    outcomes = []
    for image_id, actual in enumerate(Detector(checkpoint, score_thr=0.05, precision='fp32')(photos), 1):
        free = [record for record in truth if record['image_id'] == image_id]
        for box, score, label in zip(actual.boxes, actual.scores, actual.labels, strict=True):
            for record in free:  # The objects do not overlap, so one fits at most.
                x, y, width, height = record['bbox']
                iou = box_iou(torch.tensor([[x, y, x + width, y + height]]), torch.from_numpy(box[None]))
                if record['category_id'] == label + 1 and iou >= 0.5:
                    free.remove(record)
                    outcomes.append((score, 1))
                    break
            else:
                outcomes.append((score, 0))

    def f1(threshold):
        shown = [hit for score, hit in outcomes if score > threshold]
        return 2 * sum(shown) / (len(shown) + len(truth))

    assert f1(detector.score_thr) == pytest.approx(max(map(f1, np.linspace(0, 1, 200))), abs=0.01)
    assert f1(detector.score_thr) > f1(0.05) + 0.1
    assert Detector(next(demo_run.glob('best_*.pth'))).score_thr == detector.score_thr


def test_without_validation_the_threshold_allows_for_the_fusion(checkpoint, tmp_path):
    content = torch.load(checkpoint)
    content['meta']['dsanet']['record']['score_threshold'] = None
    torch.save(content, tmp_path / 'unvalidated.pth')
    assert Detector(tmp_path / 'unvalidated.pth').score_thr == pytest.approx((0.3 * 0.8) ** 0.5)


def test_mmdets_own_interfaces_agree(demo_run, checkpoint, detector, photos):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    expected, path = detector(photos[0]), str(photos[0])
    model = init_detector(next(demo_run.glob('*.py')), str(checkpoint), device='cpu')
    inferencer = DetInferencer(weights=str(checkpoint), device='cpu', show_progress=False)
    for boxes in (inference_detector(model, path).pred_instances.bboxes, inferencer(path)['predictions'][0]['bboxes']):
        np.testing.assert_allclose(np.asarray(boxes)[: len(expected)], expected.boxes, atol=0.05)
