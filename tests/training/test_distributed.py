"""Two real processes, over gloo on the loopback."""

import json
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

from tests.helpers import ROOT, read_metrics, read_scalars, read_weights, run, run_dsanet, write_hook_config

EVERY_GRADIENT = """
    def before_train(self, runner):
        def check(optimizer, *_):
            assert all(p.grad is not None for p in runner.model.parameters() if p.requires_grad)
        assert not runner.model.find_unused_parameters
        runner.optim_wrapper.optimizer.register_step_pre_hook(check)

    def before_train_iter(self, runner, batch_idx, data_batch):
        for sample in data_batch['data_samples'] if runner.rank == 1 and batch_idx != 1 else ():
            sample.gt_instances = sample.gt_instances[:0]
"""


def run_on_cpus():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return dict(PORT=str(probe.getsockname()[1]), CUDA_VISIBLE_DEVICES='')


@pytest.fixture(scope='module')
def two_device_run(tmp_path_factory, scenes):
    directory = tmp_path_factory.mktemp('distributed')
    config = write_hook_config(directory / 'checked.py', EVERY_GRADIENT)
    flags = ['--data', scenes, '--epochs', 2, '--accumulate', 2, '--cfg-options', 'model.backbone.with_cp=True']
    outcome = run(ROOT / 'tools/dist_train.sh', config, 2, *flags, '--work-dir', directory / 'run', **run_on_cpus())
    assert 'Warning' not in outcome.assert_success('Training on 2 x cpu', 'global batch of 4 ').output
    return config, flags, directory / 'run'


def test_training_validation_testing_and_resuming(two_device_run, scenes, tmp_path):
    config, flags, directory = two_device_run
    assert len(read_scalars(directory, 'loss')) == 6

    # Five images on two devices, under Slurm's variables, against one process.
    port = run_on_cpus()['PORT']
    slurm = dict(SLURM_NTASKS='2', SLURM_NODELIST='localhost', MASTER_ADDR='127.0.0.1', MASTER_PORT=port)

    def test_as(name):
        results = f'test_evaluator.outfile_prefix={tmp_path / name}'
        return [
            config,
            directory / 'epoch_2.pth',
            '--data',
            scenes,
            '--work-dir',
            tmp_path / name,
            '--cfg-options',
            results,
        ]

    def task(rank):
        command = [sys.executable, ROOT / 'tools/test.py', *test_as('two'), '--launcher', 'slurm']
        return run(*command, SLURM_PROCID=rank, SLURM_LOCALID=rank, CUDA_VISIBLE_DEVICES='', **slurm)

    with ThreadPoolExecutor() as pool:
        for outcome in pool.map(task, '01'):
            outcome.assert_success()
    run_dsanet('test', *test_as('one')).assert_success()
    run(
        ROOT / 'tools/dist_test.sh', *test_as('script')[:2], 2, *test_as('script')[2:], **run_on_cpus()
    ).assert_success()
    assert (tmp_path / 'script.bbox.json').read_text() == (tmp_path / 'two.bbox.json').read_text()
    assert (
        read_metrics(directory)
        == read_metrics(tmp_path / 'two')
        == pytest.approx(read_metrics(tmp_path / 'one'), abs=1e-6)
    )
    one, two = (json.loads((tmp_path / f'{name}.bbox.json').read_text()) for name in ('one', 'two'))
    assert {record['image_id'] for record in two} == {1, 2, 3, 4, 5}
    assert [record['score'] for record in one] == pytest.approx([record['score'] for record in two], abs=1e-4)

    # Resumed as two nodes of one device each.
    (resumed := tmp_path / 'resumed').mkdir()
    shutil.copy(directory / 'epoch_1.pth', resumed)
    env = dict(NNODES='2', **run_on_cpus())

    def node(rank):
        return run(
            ROOT / 'tools/dist_train.sh', config, 1, *flags, '--work-dir', resumed, '--resume', NODE_RANK=rank, **env
        )

    with ThreadPoolExecutor() as pool:
        for outcome in pool.map(node, '01'):
            outcome.assert_success()
    assert_close(read_weights(resumed / 'epoch_2.pth'), read_weights(directory / 'epoch_2.pth'), rtol=0, atol=0)
