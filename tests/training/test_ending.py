"""--minutes and --patience."""

import math

import pytest

from tests.helpers import read_metrics, read_scalars, run_dsanet, write_hook_config

# Each step takes a second on the loop's own clock.
SLOW_CLOCK = """
    def before_run(self, runner):
        from types import SimpleNamespace
        from dsanet_mmdet.training import timed_loop
        timed_loop.time = SimpleNamespace(monotonic=lambda: runner.iter)

    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.iter == 7 and os.path.exists('crash'):
            os.remove('crash')
            os._exit(1)"""
FALLING_AP = """
    priority = 'HIGHEST'

    def __init__(self):
        from dsanet_mmdet.evaluation.metric import CheckedCocoMetric
        aps = iter([0.1, 0.3, 0.2, 0.3, 0.9])
        CheckedCocoMetric.compute_metrics = lambda *_: {'bbox_mAP': next(aps)}"""


def test_the_schedule_follows_the_clock_ends_annealed_and_survives_a_crash(scenes, tmp_path):
    config = write_hook_config(tmp_path / 'clock.py', SLOW_CLOCK)
    command = ['train', config, '--data', scenes, '--minutes', 0.27, '--seed', 0, '--work-dir']
    run_dsanet(*command, 'whole', cwd=tmp_path).assert_success('ends after 0.27 minutes')
    rates = read_scalars(tmp_path / 'whole', 'base_lr')
    assert len(rates) == 17  # Of 16.2 s, 0.6 are set aside for validation. An epoch has 3 steps.
    cosine = [(1 + math.cos(math.pi * step / (16.2 - 0.625))) / 2 for step in range(16)]
    assert [rate / rates[5] for rate in rates[5:16]] == pytest.approx(
        [entry / cosine[5] for entry in cosine[5:]], abs=0.01
    )
    assert rates[0] < rates[4] / 10
    assert rates[-1] < rates[4] / 1000
    assert (tmp_path / 'whole/epoch_6.pth').is_file()
    assert 'coco/bbox_mAP' in read_metrics(tmp_path / 'whole')

    (tmp_path / 'crash').touch()
    run_dsanet(*command, 'broken', cwd=tmp_path).assert_failure()
    assert 'Warning' not in run_dsanet('train', '--resume', 'broken', cwd=tmp_path).assert_success().output
    resumed = read_scalars(tmp_path / 'broken', 'base_lr')
    assert resumed[-1] == pytest.approx(rates[-1])
    assert resumed[7] == pytest.approx(rates[6], rel=0.15)
    run_dsanet('train', '--resume', 'broken', cwd=tmp_path).assert_success('Report')
    assert read_scalars(tmp_path / 'broken', 'base_lr') == resumed


def test_patience_stops_the_run_and_keeps_the_best_epoch(scenes, tmp_path):
    config = write_hook_config(tmp_path / 'falling.py', FALLING_AP)
    command = ['train', config, '--data', scenes, '--epochs', 9, '--patience', 2, '--work-dir', tmp_path / 'run']
    run_dsanet(*command).assert_success('has not risen since epoch 2', 'Report')
    assert read_scalars(tmp_path / 'run', 'coco/bbox_mAP') == [0.1, 0.3, 0.2, 0.3]
    assert (tmp_path / 'run/best_coco_bbox_mAP_epoch_2.pth').is_file()
