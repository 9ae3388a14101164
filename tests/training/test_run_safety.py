import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from dsanet_mmdet import output_directory
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import write_atomically
from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runs.run_directory import resolve_checkpoint
from tests.helpers import (
    Outcome,
    read_metrics,
    read_scalars,
    read_weights,
    run_dsanet,
    start_dsanet,
    write_hook_config,
    write_tiny_config,
)

WORKERS = ['train_dataloader.num_workers=2', 'train_dataloader.persistent_workers=True']
# Each kills the run once. `when` is true in the second epoch.
KILLS = {
    'in mid-epoch': """
    def after_train_iter(self, runner, **_):
        self.kill(runner.iter == 4)""",
    'while saving': """
    def before_save_checkpoint(self, runner, checkpoint):
        if runner.iter == 6 and 'optimizer' in checkpoint and not runner._resume:
            os.fsync = lambda file: (os.ftruncate(file, 999), self.kill(True))""",
    'in the last evaluation': """
    def before_val_iter(self, runner, **_):
        self.kill(runner.epoch == 3)""",
}
KILL = """
    def before_run(self, runner):
        self.kill = lambda now: now and not runner._resume and os.kill(os.getpid(), signal.SIGKILL)
"""


def list_names(directory):
    return sorted(path.name for path in directory.glob('*.pth'))


@pytest.mark.parametrize('moment', KILLS)
def test_a_killed_and_moved_run_ends_like_an_unbroken_one(finished_run, scenes, tmp_path, moment):
    command = ['train', write_hook_config(tmp_path / 'killed.py', KILLS[moment] + KILL), '--data', scenes]
    keep_one = ['--cfg-options', 'default_hooks.checkpoint.max_keep_ckpts=1']
    assert run_dsanet(*command, '--work-dir', tmp_path / 'old', *keep_one).status == -signal.SIGKILL
    directory = (tmp_path / 'old').rename(tmp_path / 'new')
    run_dsanet(*command, '--work-dir', directory, '--resume', *keep_one, *WORKERS).assert_success('resumed epoch')
    assert_close(read_weights(directory / 'epoch_3.pth'), read_weights(finished_run / 'epoch_3.pth'), rtol=0, atol=0)
    assert read_metrics(directory) == read_metrics(finished_run)
    assert list_names(directory) == [list_names(finished_run)[0], 'epoch_3.pth']
    assert not list(directory.glob('.*partial'))


def test_resuming_in_mid_epoch_and_with_ema(scenes, tmp_path):
    extra = "custom_hooks = [dict(type='EMAHook', momentum=0.3)]\n"
    extra += "default_hooks['checkpoint'].update(by_epoch=False, interval=1)"
    command = ['train', write_tiny_config(tmp_path / 'ema.py', extra), '--data', scenes, '--work-dir']
    run_dsanet(*command, tmp_path / 'whole').assert_success()
    run_dsanet(*command, tmp_path / 'resumed', '--resume', tmp_path / 'whole/iter_4.pth').assert_success()
    assert_close(
        read_weights(tmp_path / 'resumed/iter_9.pth'), read_weights(tmp_path / 'whole/iter_9.pth'), rtol=0, atol=0
    )


def test_the_best_checkpoint_is_kept_beside_the_latest(finished_run):
    scores = read_scalars(finished_run, 'coco/bbox_mAP')
    best = f'best_coco_bbox_mAP_epoch_{scores.index(max(scores)) + 1}.pth'
    assert list_names(finished_run) == [best, 'epoch_1.pth', 'epoch_2.pth', 'epoch_3.pth']
    assert (finished_run / 'last_checkpoint').read_text() == str(finished_run / 'epoch_3.pth')


def test_a_full_disk_costs_no_checkpoint(scenes, tmp_path):
    hook = """
    def before_train_epoch(self, runner):
        import resource
        if runner.epoch == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"""
    config, keep_one = write_hook_config(tmp_path / 'full.py', hook), 'default_hooks.checkpoint.max_keep_ckpts=1'
    run_dsanet('train', config, '--data', scenes, '--work-dir', tmp_path, '--cfg-options', keep_one).assert_failure(
        'Free some disk space', '--resume'
    )
    assert list_names(tmp_path) == ['best_coco_bbox_mAP_epoch_1.pth', 'epoch_1.pth']
    assert read_weights(tmp_path / 'epoch_1.pth')


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / 'file').write_text('old')
    with pytest.raises(OSError, match='full'), write_atomically(path) as partial:
        partial.write_text('ne')
        raise OSError('full')
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [('file', 'old')]


def list_session_processes(leader):
    fields = []
    for path in Path('/proc').glob('[0-9]*/stat'):
        with contextlib.suppress(OSError):
            fields.append(path.read_text().rpartition(')')[2].split())
    return sum(state != 'Z' and int(session) == leader for state, _, _, session, *_ in fields)


@pytest.mark.parametrize(
    ('number', 'send'), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGTERM, os.killpg)]
)
def test_a_signal_stops_the_run_and_its_workers(tiny, scenes, tmp_path, number, send):
    log = tmp_path / 'log'
    process = start_dsanet(
        log, 'train', tiny, '--data', scenes, '--epochs', 999, '--overwrite', '--cfg-options', *WORKERS
    )
    while process.is_alive() and not list(tmp_path.glob('work_dirs/tiny/epoch_1.pth')):
        time.sleep(0.05)
    living = list_session_processes(process.pid)
    send(process.pid, number)
    process.join(60)
    assert living > 1
    assert (process.exitcode, list_session_processes(process.pid)) == (128 + number, 0)
    Outcome(process.exitcode, log.read_text()).assert_failure(
        f'--epochs 999 --cfg-options {" ".join(WORKERS)} --resume\n'
    )


def test_another_runs_checkpoints_are_not_overwritten_unless_asked(finished_run, tiny, scenes, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / 'run')
    command, before = (
        ['train', tiny, '--data', scenes, '--work-dir', directory, '--epochs', 1],
        sorted(directory.rglob('*')),
    )
    run_dsanet(*command).assert_failure('--resume', '--work-dir', '--overwrite')
    assert sorted(directory.rglob('*')) == before
    run_dsanet(*command, '--resume', finished_run / 'epoch_1.pth').assert_failure('already holds')
    run_dsanet(*command, '--overwrite', '--cfg-options', 'load_from=missing.pth').assert_failure('does not exist')
    assert list_names(directory) == list_names(finished_run)
    run_dsanet(*command, '--overwrite').assert_success()
    assert list_names(directory) == ['best_coco_bbox_mAP_epoch_1.pth', 'epoch_1.pth']
    assert 'overwrite' not in (directory / 'tiny.py').read_text()


def test_two_runs_cannot_train_in_one_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, 'LOCK_SECONDS', 0)
    with (
        OutputDirectory(tmp_path).lock_directory(),
        pytest.raises(UserError, match='Another run'),
        OutputDirectory(tmp_path).lock_directory(),
    ):
        pass


def test_going_back_to_an_earlier_epoch_sets_the_later_ones_aside(finished_run, tiny, scenes, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / 'run')
    run_dsanet(
        'train', tiny, '--data', scenes, '--work-dir', directory, '--epochs', 2, '--resume', directory / 'epoch_1.pth'
    ).assert_success()
    assert not (directory / 'epoch_3.pth').exists()
    assert {'epoch_2.pth', 'epoch_3.pth'} <= set(list_names(next(directory.glob('superseded_*'))))


def test_resuming_follows_a_longer_schedule_and_refuses_another_batch(finished_run, tiny, scenes, tmp_path):
    command = ['train', tiny, '--data', scenes, '--resume', finished_run / 'epoch_3.pth', '--work-dir', tmp_path]
    run_dsanet(*command, '--batch-size', 2).assert_failure('the global batch was 4, and is now 2')
    run_dsanet(*command, '--epochs', 6).assert_success()
    assert read_scalars(tmp_path, 'lr')[0] == pytest.approx(
        3e-3 / 2, rel=0.1
    )  # Half-way down the cosine, not at its foot


def test_a_loss_that_is_not_finite_stops_the_run_before_a_checkpoint(scenes, tmp_path):
    hook = """
    def before_train_iter(self, runner, **_):
        if runner.iter == 4:
            runner.model.bbox_head.retina_cls.bias.data.fill_(float('nan'))"""
    outcome = run_dsanet(
        'train', write_hook_config(tmp_path / 'nan.py', hook), '--data', scenes, '--work-dir', tmp_path
    )
    outcome.assert_failure('iteration 5', 'loss_cls is nan', 'train2017/00', 'learning rate')
    assert list_names(tmp_path)[-1] == 'epoch_1.pth'


def test_weights_that_an_epochs_last_step_broke_are_not_saved(scenes, tmp_path):
    hook = """
    def after_train_epoch(self, runner):
        runner.model.bbox_head.retina_reg.bias.data.fill_(float('inf'))"""
    run_dsanet(
        'train', write_hook_config(tmp_path / 'inf.py', hook), '--data', scenes, '--work-dir', tmp_path
    ).assert_failure('not finite')
    assert list_names(tmp_path) == []


def test_an_fp16_overflow_that_the_scaler_handles_does_not_stop_the_run(scenes, tmp_path):
    hook = """
    def before_train(self, runner):
        runner.optim_wrapper.scaler._init_scale = 2.0**40"""
    config = write_hook_config(tmp_path / 'overflow.py', hook)
    run_dsanet(
        'train', config, '--data', scenes, '--work-dir', tmp_path, '--precision', 'fp16', '--epochs', 1
    ).assert_success()
    assert torch.load(tmp_path / 'epoch_1.pth')['optimizer']['loss_scaler']['scale'] == 2.0**37


def test_running_out_of_memory_names_the_flag(scenes, tmp_path):
    hook = """
    def before_train_iter(self, runner, **_):
        torch.empty(2**50, device=next(runner.model.parameters()).device)"""
    run_dsanet('train', write_hook_config(tmp_path / 'oom.py', hook), '--data', scenes).assert_failure(
        'Out of memory', '--accumulate'
    )


def test_accumulating_keeps_the_steps_and_the_learning_rate(finished_run, tiny, scenes, tmp_path):
    run_dsanet('train', tiny, '--data', scenes, '--work-dir', tmp_path, '--accumulate', 2).assert_success(
        'global batch of 4'
    )
    assert read_scalars(tmp_path, 'lr') == read_scalars(finished_run, 'lr')
    in_parts, whole = read_scalars(tmp_path, 'loss'), read_scalars(finished_run, 'loss')
    assert len(in_parts) == 9
    assert in_parts[0] != whole[0]  # The same weights and images, but each part normalises its own loss
    assert in_parts[0] == pytest.approx(whole[0], rel=0.2)


@pytest.mark.parametrize('batch_size', [1, 6])
def test_extreme_images_train_and_evaluate(tiny, tmp_path, batch_size):
    shapes = {(16, 16): 1, (10_000, 3): 1, (5, 4000): 1, (10_000, 2000): 2, (640, 480): 2000, (64, 64): 0}
    images, annotations = [], []
    for id, ((width, height), count) in enumerate(shapes.items()):
        Image.new('L', (width, height), 99).save(tmp_path / f'{id}.jpg')
        images.append(dict(id=id, file_name=f'{id}.jpg', width=width, height=height))
        boxes = ([k % 50 * width / 100, k // 50 * height / 80, width / 2, height / 2] for k in range(count))
        annotations += [dict(image_id=id, category_id=1, bbox=box) for box in boxes]
    (path := tmp_path / 'all.json').write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=[dict(id=1, name='x')]))
    )
    data = ['--train-ann', path, '--train-images', tmp_path, '--val-ann', path, '--val-images', tmp_path]
    outcome = run_dsanet(
        'train', tiny, *data, '--work-dir', tmp_path / 'run', '--batch-size', batch_size, '--epochs', 1
    )
    outcome.assert_success('in both splits, which flatter the AP: 6', '[6/6]    coco/bbox_mAP')
    assert len(read_scalars(tmp_path / 'run', 'loss')) >= 6 // batch_size
    assert min(read_scalars(tmp_path / 'run', 'loss_bbox')) >= 0 < max(read_scalars(tmp_path / 'run', 'loss_bbox'))


@pytest.mark.parametrize('stop', ['raise OSError(5, "gone")', 'os.kill(os.getpid(), signal.SIGTERM)'])
def test_a_validation_that_is_stopped_costs_no_epoch(scenes, tmp_path, stop):
    config = write_hook_config(tmp_path / 'stopped.py', f'    def before_val_iter(self, runner, **_):\n        {stop}')
    run_dsanet('train', config, '--data', scenes, '--work-dir', tmp_path).assert_failure()
    assert list_names(tmp_path) == ['epoch_1.pth']


def test_resuming_refuses_other_data_or_another_size(finished_run, tiny, scenes, tmp_path):
    command = ['train', tiny, '--resume', finished_run / 'epoch_1.pth', '--work-dir', tmp_path / 'run']
    run_dsanet(*command, '--data', scenes, '--image-size', 96).assert_failure(
        'images was [(64, 64)], and is now [(96, 96)]'
    )
    labels = shutil.copytree(scenes, tmp_path / 'other') / 'annotations/instances_train2017.json'
    labels.write_text(labels.read_text().replace('"category_id": 1', '"category_id": 2', 1))
    run_dsanet(*command, '--data', tmp_path / 'other').assert_failure('the training data was 12 images')
    run_dsanet(*command, '--data', scenes, '--batch-size', 5).assert_failure(
        'the global batch was 4'
    )  # As many iterations


@pytest.mark.parametrize('sampler', [None, 'DefaultSampler', 'InfiniteSampler'])
def test_a_run_without_a_seed_resumes_in_mid_epoch_in_the_same_order(scenes, tmp_path, sampler):
    hook = """
    def before_run(self, runner):
        runner.train_dataloader.dataset.pipeline.transforms.insert(0, lambda sample: print('LOADED') or sample)"""
    config = write_hook_config(tmp_path / 'unseeded.py', hook)
    extra = "randomness = dict(seed=None)\ndefault_hooks['checkpoint'].update(by_epoch=False, interval=1)\n"
    if sampler:
        extra += f"train_dataloader['sampler'] = dict(type={sampler!r})\nlog_processor['by_epoch'] = False\n"
        extra += "train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=9, val_interval=9)"
    config.write_text(config.read_text() + extra)
    command = ['train', config, '--data', scenes, '--work-dir']
    run_dsanet(*command, tmp_path / 'whole').assert_success()
    for done in (4, 6):  # The second ends an epoch.
        outcome = run_dsanet(
            *command, tmp_path / f'from_{done}', '--resume', tmp_path / f'whole/iter_{done}.pth'
        ).assert_success()
        assert outcome.output.count('LOADED') == 4 * (9 - done)
        assert_close(
            read_weights(tmp_path / f'from_{done}/iter_9.pth'),
            read_weights(tmp_path / 'whole/iter_9.pth'),
            rtol=0,
            atol=0,
        )


def test_a_resumed_runs_config_repeats_the_run(finished_run, scenes, tmp_path):
    config = write_hook_config(tmp_path / 'tuned.py', KILLS['in mid-epoch'] + KILL)
    options = ['--cfg-options', f'load_from={finished_run}', 'randomness.seed=None']
    run_dsanet(
        'train', config, '--data', scenes, '--work-dir', tmp_path / 'old', '--batch-size', 3, *options
    ).assert_failure()
    run = (tmp_path / 'old').rename(tmp_path / 'run')
    run_dsanet('train', '--resume', run, cwd=tmp_path).assert_success('resumed epoch: 1')
    again = [run / 'tuned.py', '--work-dir', tmp_path / 'again', '--cfg-options', 'custom_hooks=None']
    run_dsanet('train', *again, cwd=tmp_path).assert_success(f'Loaded {finished_run}/best_coco_bbox_mAP_epoch')
    assert_close(read_weights(tmp_path / 'again/epoch_3.pth'), read_weights(run / 'epoch_3.pth'), rtol=0, atol=0)


@pytest.mark.parametrize(('key', 'best'), [('lvis/bbox_AP', 1), ('coco_panoptic/PQ', 1), ('mine/oddity', 0)])
def test_any_metric_trains_and_known_ones_keep_their_best(scenes, tmp_path, key, best):
    hook = f"""
    def after_val_epoch(self, runner, metrics):
        metrics.clear()
        metrics[{key!r}] = 0.5"""
    config = write_hook_config(tmp_path / 'other.py', hook)
    run_dsanet('train', config, '--data', scenes, '--work-dir', tmp_path, '--epochs', 1).assert_success()
    assert len(list(tmp_path.glob('best_*'))) == best


def test_checkpoints_can_go_to_another_directory(finished_run, scenes, tmp_path):
    command = ['train', write_hook_config(tmp_path / 'killed.py', KILLS['in mid-epoch'] + KILL), '--data', scenes]
    command += ['--work-dir', tmp_path / 'run', '--cfg-options', f'default_hooks.checkpoint.out_dir={tmp_path / "big"}']
    run_dsanet(*command).assert_failure()
    run_dsanet(*command, '--resume').assert_success('resumed epoch: 1')
    assert (list_names(tmp_path / 'run'), list_names(tmp_path / 'big/run')) == ([], list_names(finished_run))
    assert_close(
        read_weights(tmp_path / 'big/run/epoch_3.pth'), read_weights(finished_run / 'epoch_3.pth'), rtol=0, atol=0
    )
    assert Path(resolve_checkpoint(tmp_path / 'run')) == tmp_path / 'big/run' / list_names(finished_run)[0]
