import json

import numpy as np
import pytest

from dsanet_mmdet import Detections, Detector
from dsanet_mmdet.data.captions import CaptionLayout
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.video import VideoWriter

BOXES = np.array([[0, 0, 10, 10], [20, 20, 60, 60], [5, 40, 9, 44]], np.float32)
FOUND = Detections(BOXES, np.array([0.9, 0.6, 0.3]), np.array([1, 0, 1]), ['dog', 'cat', 'dog'], ('cat', 'dog', 'ox'))


def test_indexing_and_filtering_keep_the_columns_together():
    for part in (FOUND[::2], FOUND[[0, -1]], FOUND[FOUND.labels == 1], FOUND.filter('dog')):
        assert (part.names, part.scores.tolist(), part.boxes.tolist()) == (['dog'] * 2, [0.9, 0.3], BOXES[::2].tolist())
    assert [one.names for one in FOUND] == [['dog'], ['cat'], ['dog']]
    assert FOUND.filter(['dog', 'cat'], min_score=0.5, min_area=101).names == ['cat']
    assert len(FOUND.filter('ox').filter('cat')) == 0
    with pytest.raises(UserError, match="nearest is 'dog'"):
        FOUND.filter('Dogs')


def test_records_and_supervision():
    record = dict(name='cat', label=0, score=0.6, x1=20, y1=20, x2=60, y2=60)
    assert json.loads(json.dumps(FOUND.to_records()))[1] == record
    reference = FOUND.to_supervision()
    assert (reference.area.tolist(), reference['class_name'].tolist()) == ([100, 1600, 16], FOUND.names)
    assert len(FOUND[:0].to_supervision()) == 0


def test_drawing_keeps_the_colours_of_the_image():
    picture = np.asarray(FOUND.draw(np.full((100, 100, 3), (200, 0, 0), np.uint8), side=200))
    assert picture[190, 190].tolist() == [200, 0, 0] != picture[80, 119].tolist()


def test_captions_in_a_crowd_hide_neither_boxes_nor_each_other():
    boxes = np.array([[x, y, x + 30, y + 30] for x in range(0, 300, 50) for y in range(0, 300, 34)])
    layout, covered = CaptionLayout(boxes, (300, 310)), np.zeros((310, 300), int)
    for index in filter(None, (layout.place_caption(row, 60, 12, is_required=False) for row in range(len(boxes)))):
        x1, y1, x2, y2 = map(int, index)
        covered[y1:y2, x1:x2] += 1
    assert covered.max() == 1
    assert max(covered[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes) <= 0.3


def test_bytes_give_what_the_file_gives(detector, photos):
    expected = detector(photos[0]).to_records()
    assert (
        expected
        == detector(photos[0].read_bytes()).to_records()
        == detector([bytearray(photos[0].read_bytes())])[0].to_records()
    )
    with pytest.raises(UserError, match='The image is unreadable'):
        detector(b'no image')


def test_a_stream_reads_only_a_little_ahead(detector, photos, tmp_path, monkeypatch):
    video = VideoWriter(tmp_path / 'clip.mp4', (128, 128))
    for number, photo in enumerate(photos[:30]):
        video.add(np.ascontiguousarray(read_image(photo)[..., ::-1]), number / 25)
    video.close()
    prepared, prepare = [], detector.prepare
    monkeypatch.setattr(detector, 'prepare', lambda pixels: prepared.append(1) or prepare(pixels))
    results = detector.stream([photos[0], tmp_path])
    first = next(results)
    assert len(prepared) < 10
    assert (first.source, first.frame, first.names) == (str(photos[0]), None, detector(photos[0]).names)
    assert first.draw().tobytes() == first.draw(photos[0]).tobytes()
    assert [actual.frame for actual in results] == list(range(30))
    with pytest.raises(UserError, match='gone'):
        list(detector.stream([photos[0], 'gone.png']))


def test_each_class_is_cut_at_its_own_threshold(checkpoint, detector, photos):
    assert len(set(detector.class_thresholds)) == 3
    for shown, every in zip(detector(photos[:20]), Detector(checkpoint, 0, 'fp32')(photos[:20]), strict=True):
        expected = every[every.scores > np.array(detector.class_thresholds)[every.labels]]
        assert shown.scores == pytest.approx(expected.scores, abs=1e-5)
