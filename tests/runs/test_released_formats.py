"""`released/format_N.pth` is a tiny run's 20th epoch on drawn scenes, as a release wrote it. Never write one anew.

`format_N_run.tar.gz` is the directory of such a run, without its log. That of format 2 also lacks its report, and
has its scenes, which another release of Pillow would draw differently.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dsanet_mmdet import Detector
from tests.helpers import read_metrics, run_dsanet

RELEASED = Path(__file__).parent / 'released'
# The score threshold, and the best detection's score and box, that each file gave when it was written.
RESULTS = {
    1: (0.40796, 0.51682, [24.027, 17.067, 46.196, 38.303]),
    2: (0.40247, 0.62689, [23.502, 16.918, 46.701, 39.804]),
}

every_format = pytest.mark.parametrize('version', RESULTS)


@pytest.fixture
def unpacked_run(version, scenes, tmp_path):
    """Unpack `run/` and `scenes/` into `tmp_path`."""
    shutil.unpack_archive(RELEASED / f'format_{version}_run.tar.gz', tmp_path, filter='data')
    if not (tmp_path / 'scenes').exists():
        (tmp_path / 'scenes').symlink_to(scenes)
    return tmp_path / 'run'


@every_format
def test_a_released_checkpoint_detects_what_it_did(version):
    image = np.zeros((64, 64, 3), np.uint8)
    image[12:40, 20:50] = 250, 200, 90
    detector = Detector(RELEASED / f'format_{version}.pth', precision='fp32', device='cpu')
    detections, (threshold, score, box) = detector(image), RESULTS[version]
    assert detections.names[0] == 'square'
    assert (detector.score_thr, detections.scores[0]) == pytest.approx((threshold, score), abs=1e-4)
    assert detections.boxes[0].tolist() == pytest.approx(box, abs=0.01)


@every_format
def test_a_released_run_resumes_under_its_own_config(version, unpacked_run, tmp_path):
    saved = torch.load(shutil.copy(RELEASED / f'format_{version}.pth', tmp_path / 'epoch_20.pth'), weights_only=True)
    (tmp_path / 'model.py').write_text(saved['meta']['cfg'])
    flags = ['--data', tmp_path / 'scenes', '--work-dir', tmp_path, '--epochs', 21, '--resume']
    run_dsanet('train', tmp_path / 'model.py', *flags).assert_success('resumed epoch: 20')
    states = torch.load(tmp_path / 'epoch_21.pth', weights_only=True)['optimizer']['state'].values()
    assert {int(state['step']) for state in states} == {63}


@every_format
def test_a_released_run_directory_tests_predicts_and_resumes(version, unpacked_run, tmp_path):
    run, best = unpacked_run, 'best_coco_bbox_mAP_epoch_10.pth'
    for name in ('keep_epoch_20.pth', 'epoch_99.pth', 'best_of_mine_epoch_20.pth'):
        shutil.copy(run / 'epoch_20.pth', run / name)
    before = read_metrics(run)
    data = ['--data', 'scenes'] if version > 1 else []  # Its config has absolute paths.
    run_dsanet('test', 'run/epoch_20.pth', '--work-dir', 'tested', *data, cwd=tmp_path).assert_success()
    assert read_metrics(tmp_path / 'tested') == pytest.approx(before, abs=1e-3)
    run_dsanet('test', 'run', *data, cwd=tmp_path).assert_success(best)
    assert read_metrics(run) == before
    assert Detector(run).checkpoint == str(run / best)
    run_dsanet('train', '--resume', 'run', '--image-size', 96, *data, cwd=tmp_path).assert_failure(
        'the image size was [(64, 64)]'
    )
    run_dsanet('train', '--resume', 'run', '--epochs', 21, *data, cwd=tmp_path).assert_success('resumed epoch: 20')
    left = {path.name for path in run.iterdir() if path.is_file() and not path.name.startswith(('best_coco', '.'))}
    planted = {'keep_epoch_20.pth', 'epoch_99.pth', 'best_of_mine_epoch_20.pth'}
    assert left - planted == {
        'epoch_21.pth',
        'last_checkpoint',
        'metrics.json',
        'model.py',
        'report.html',
        'results.bbox.json',
    }
    assert planted <= left
    assert len(list(run.glob('best_coco*'))) == 1
