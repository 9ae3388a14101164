import pytest
import torch
from mmengine.device import utils

from dsanet_mmdet.errors import ResultWarning, UserError
from dsanet_mmdet.runtime import devices, gpu_health
from dsanet_mmdet.training import self_check
from dsanet_mmdet.training.trials import partition_gpus
from tests.helpers import ROOT, run, run_python


def mock_gpu(monkeypatch, name, capability, number=1):
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    answers = dict(is_available=True, device_count=number, get_device_name=name, get_device_capability=capability)
    for question, answer in {**answers, 'get_arch_list': ['sm_75', 'sm_80', 'sm_90', 'compute_90']}.items():
        monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ('name', 'capability', 'expected'),
    [
        ('NVIDIA H100', (9, 0), 'bf16'),
        ('NVIDIA GeForce RTX 3060', (8, 6), 'bf16'),
        ('Tesla T4', (7, 5), 'fp16'),
        ('NVIDIA GeForce GTX 1660 Ti', (7, 5), 'fp32'),
        ('NVIDIA T1000', (7, 5), 'fp32'),
        ('NVIDIA GeForce GTX 1080', (6, 1), 'fp32'),
    ],
)
def test_auto_precision_on_gpus(monkeypatch, name, capability, expected):
    mock_gpu(monkeypatch, name, capability)
    assert devices.resolve_precision('auto', 'cuda') == expected


def test_auto_precision_never_emulates_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cpu, '_is_avx512_bf16_supported', lambda: False)
    assert devices.resolve_precision('auto', 'cpu') == 'fp32'


@pytest.mark.parametrize(('capability', 'runs'), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((12, 0), True)])
def test_a_card_without_kernels_is_named(monkeypatch, capability, runs):
    mock_gpu(monkeypatch, 'The card', capability)
    problem = gpu_health.find_gpu_problem()
    assert problem is None if runs else 'The card, capability 7.0' in problem.cause


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip('needs a machine on which CUDA does not start')
    (tool := tmp_path / 'nvidia-smi').write_text('#!/bin/sh\necho "Tesla T4, 470.82"\n')
    tool.chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path), prepend=':')
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)


def test_a_gpu_that_cannot_start_is_never_passed_over_in_silence(old_driver, monkeypatch):
    with pytest.warns(ResultWarning, match='Tesla T4, driver 470.82'):
        assert devices.select_device() == 'cpu'
    run_python('from dsanet_mmdet.cli import main; exit(main(["doctor"]))').assert_failure('driver 470.82', 'Remedy: ')
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    assert gpu_health.find_gpu_problem() is None


def test_dist_train_does_not_fall_back_to_the_cpus(old_driver, tiny, scenes, tmp_path):
    outcome = run(ROOT / 'tools/dist_train.sh', tiny, 2, '--data', scenes, '--work-dir', tmp_path / 'run', PORT='29571')
    assert outcome.status != 0
    assert 'driver 470.82' in outcome.output


def test_apples_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(utils, 'DEVICE', 'mps')
    assert devices.select_device() == 'cpu'
    with pytest.raises(UserError, match="device='cpu'"):
        devices.select_device('mps')


def test_runs_at_once_get_gpus_of_their_own(monkeypatch):
    mock_gpu(monkeypatch, 'NVIDIA H100', (9, 0), number=4)
    assert partition_gpus(1) == ['0', '1', '2', '3']
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '7,5,3,1')
    assert partition_gpus(2) == ['7,5', '3,1']


def test_the_doctors_check_passes_and_can_fail(device, monkeypatch):
    assert self_check.check_fast_path(device, 'fp32').has_passed
    apply = self_check.apply_fast_path
    monkeypatch.setattr(
        self_check, 'apply_fast_path', lambda model, *_: (apply(model, *_), model.backbone.conv1.weight.data.mul_(1.1))
    )
    assert not self_check.check_fast_path(device, 'fp32').has_passed
