import json
import re
import shutil

import numpy as np
import pytest

from dsanet_mmdet.evaluation.coco_eval import Objects
from dsanet_mmdet.evaluation.history import read_history
from dsanet_mmdet.evaluation.operating_point import find_operating_point
from tests.helpers import read_scalars, read_weights, run_dsanet, write_tiny_config


def test_gamma_is_logged_for_each_level_and_task(finished_run):
    assert len(read_scalars(finished_run, 'gamma/P4_reg')) == len(read_scalars(finished_run, 'loss'))
    gamma = read_weights(finished_run / 'epoch_3.pth')['neck.attention.2.cls.gamma'].item()
    assert read_scalars(finished_run, 'gamma/P5_cls')[-1] == gamma != 0


def test_the_report_is_one_file_in_which_names_stay_text(demo_run, tmp_path):
    import torch

    name = '<script>$\\alert$'
    directory = shutil.copytree(demo_run, tmp_path / 'run')
    for path in directory.glob('scenes/annotations/*.json'):
        path.write_text(path.read_text().replace('"circle"', json.dumps(name)))
    checkpoint = torch.load(directory / 'epoch_3.pth')
    checkpoint['meta']['dsanet']['record']['classes'] = (name, 'square', 'triangle')
    torch.save(checkpoint, directory / 'epoch_3.pth')
    run_dsanet(
        'test',
        next(directory.glob('*.py')),
        directory / 'epoch_3.pth',
        '--data',
        directory / 'scenes',
        '--work-dir',
        directory,
    ).assert_success()
    page = next(directory.glob('*/report.html')).read_text()
    assert '<script' not in page
    assert '&lt;script&gt;' in page
    assert page.count('<polyline') == 3
    assert {source[:15] for source in re.findall(r'src="(.*?)"', page)} == {'data:image/svg+', 'data:image/jpeg'}
    assert all(f'alt="{title}' in page for title in ('Loss', 'Validation', 'γ'))


def test_history_drops_what_a_restart_went_back_over(tmp_path):
    for start, steps in enumerate([(1, 2, 3, 4), (3,)]):
        (tmp_path / f'{start}/vis_data').mkdir(parents=True)
        lines = [json.dumps({'step': step, 'loss': start}) for step in steps]
        (tmp_path / f'{start}/vis_data/scalars.json').write_text('\n'.join([*lines, '{"step": 5, "lo']))
    assert read_history(sorted(tmp_path.rglob('*.json'))) == {'loss': {1: 0, 2: 0, 3: 1}}


def test_duplicates_are_false_alarms_and_crowds_are_neither():
    a, b, crowd = [0.0, 0, 10, 10], [20.0, 0, 10, 10], [50.0, 50, 40, 40]
    truth = Objects(
        np.array([0, 1, 0]), np.zeros(3, int), np.array([a, b, crowd]), crowd=np.array([False, False, True])
    )
    boxes, scores = np.array([a, [55, 55, 9, 9], a, a, a, a, b]), np.array([0.9, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2])
    point = find_operating_point(truth, Objects(np.array([0] * 6 + [1]), np.zeros(7, int), boxes, scores), 1)
    assert point.thresholds.overall == pytest.approx(0.85)
    assert (point.matches.tolist(), point.is_missed.tolist()) == ([0, -2, -1, -1, -1, -1, 1], [False, True, False])


def test_the_validation_loss_is_the_training_loss_of_the_same_images(scenes, tmp_path):
    same = """train_pipeline[2] = dict(type='Resize', scale=(128, 128), keep_ratio=True)
test_pipeline[1].scale, train_pipeline[3].prob = (128, 128), 0.0
auto_scale_lr, optim_wrapper = dict(base_batch_size=1), dict(optimizer=dict(lr=0))
model['backbone']['frozen_stages'] = 4"""
    files = scenes / 'annotations/instances_val2017.json', scenes / 'val2017'
    data = [
        f'--{split}-{kind}={path}'
        for split in ('train', 'val')
        for kind, path in zip(('ann', 'images'), files, strict=True)
    ]
    run_dsanet(
        'train', write_tiny_config(tmp_path / 'same.py', same), *data, '--epochs', 1, '--work-dir', tmp_path
    ).assert_success()
    assert read_scalars(tmp_path, 'val_loss') == pytest.approx([np.mean(read_scalars(tmp_path, 'loss'))], rel=1e-4)
