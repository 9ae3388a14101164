import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.inference import predict
from dsanet_mmdet.inference.attention_maps import compute_attention_maps
from dsanet_mmdet.inference.sources import Frame, Source
from tests.helpers import run_dsanet


def read_records(directory):
    return json.loads((directory / 'predictions.json').read_text())


def list_pictures(directory):
    return sorted(str(path.relative_to(directory / 'pictures')) for path in (directory / 'pictures').rglob('*.*'))


def test_files_and_directories_with_clashing_names_and_an_unreadable_one(checkpoint, detector, photos, tmp_path):
    for name, photo in zip(['a/x.png', 'b/x.png', 'b/deep/é x.png'], photos, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(photo, tmp_path / name)
    (tmp_path / 'b/bad.jpg').write_text('not an image')
    command = ['predict', checkpoint, 'a/x.png', 'b', 'gone.png', '--out', 'b/out', '--precision', 'fp32']
    for _ in range(2):  # The second run must not take the first one's pictures for inputs.
        run_dsanet(*command, cwd=tmp_path).assert_failure(
            'Skipped: b/bad.jpg is unreadable', 'Skipped: gone.png', 'in 3 files'
        )
        assert list_pictures(tmp_path / 'b/out') == ['deep/é x.jpg', 'x.jpg', 'x_2.jpg']
    first, expected = read_records(tmp_path / 'b/out')[0], detector(photos[0])
    x1, y1, x2, y2 = expected.boxes[0]
    assert first == {
        'file_name': 'a/x.png',
        'bbox': pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.02),
        'score': pytest.approx(expected.scores[0], abs=1e-4),
        'category_id': expected.labels[0] + 1,
        'category': expected.names[0],
    }


def test_an_input_is_never_overwritten(detector, photos, tmp_path):
    (tmp_path / 'pictures').mkdir()
    Image.open(photos[0]).save(path := tmp_path / 'pictures/x.jpg')
    before = path.read_bytes()
    predict.predict(detector, [tmp_path / 'pictures'], tmp_path)
    assert (path.read_bytes(), list_pictures(tmp_path)) == (before, ['x.jpg', 'x_2.jpg'])


def test_video(detector, photos, tmp_path):
    frame = read_image(photos[0])
    video = cv2.VideoWriter(str(tmp_path / 'clip.avi'), cv2.VideoWriter.fourcc(*'MJPG'), 10, frame.shape[1::-1])
    for _ in range(7):
        video.write(frame)
    video.release()
    (tmp_path / 'broken.mp4').write_text('not a video')
    assert predict.predict(detector, [tmp_path], tmp_path / 'out') == 1
    assert {record['frame'] for record in read_records(tmp_path / 'out')} == set(range(7))
    written = cv2.VideoCapture(str(tmp_path / 'out/pictures/clip.mp4'))
    assert (written.get(cv2.CAP_PROP_FRAME_COUNT), written.get(cv2.CAP_PROP_FPS)) == pytest.approx((7, 10), rel=0.12)


def test_only_a_few_frames_are_read_ahead(detector, photos):
    read = []
    endless = (
        Frame(Source(photos[0], photos[0]), lambda: read.append(1) or read_image(photos[0])) for _ in range(10**6)
    )
    next(detector.detect_frames(endless))
    assert len(read) <= 4 * detector.batch_size


def test_no_detections_are_an_empty_list(checkpoint, photos, tmp_path):
    run_dsanet('predict', checkpoint, photos[0], '--out', tmp_path, '--score-thr', 1, '--attention').assert_success(
        '--point X Y'
    )
    assert read_records(tmp_path) == []


@pytest.mark.parametrize('choice', [['--attention'], ['--point', 20, 30]])
def test_attention_pictures(checkpoint, photos, tmp_path, choice):
    assert (
        'Warning'
        not in run_dsanet('predict', checkpoint, photos[0], '--out', tmp_path, *choice).assert_success().output
    )
    assert Image.open(tmp_path / 'pictures/0001_attention.jpg').width > 2 * 640


@pytest.mark.parametrize(('box', 'level'), [([10, 20, 30, 40], 'P4'), ([0, 0, 500, 500], 'P5')])
def test_each_branch_has_its_own_map_on_the_level_that_fits(detector, photos, box, level):
    cls, reg = compute_attention_maps(detector, read_image(photos[0]), box)
    assert (cls.placement.name, reg.placement.name) == (f'{level}_cls', f'{level}_reg')
    assert cls.weights.sum() == pytest.approx(1)
    assert not np.allclose(cls.weights, reg.weights)
