"""`MuonAdamW` against the singular value decomposition, and against `torch.optim.AdamW`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import OPTIMIZERS
from torch import nn
from torch.testing import assert_close

from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runtime.devices import Devices
from dsanet_mmdet.training.muon import MuonAdamW, orthogonalize
from dsanet_mmdet.training.optimizer import ScalingOptimWrapper
from tests.helpers import resolve_config


def orthogonalize_by_svd(matrices):
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.pow(4).sum(-1, keepdim=True) ** 0.25
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values[..., None, :] @ right


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-6, 1, 1e4]))
def test_orthogonalizing_changes_only_the_singular_values(blocks, rows, columns, size):
    matrices = size * torch.randn(blocks, rows, columns, dtype=torch.double)
    assert_close(orthogonalize(matrices), orthogonalize_by_svd(matrices), atol=1e-3, rtol=0)


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_two_steps_equal_the_formula(device, layout, precision):
    weight = nn.Parameter(torch.randn(256, 24, 3, 3, device=device).to(memory_format=layout))
    optimizer, start = MuonAdamW([weight], precision, lr=0.1, weight_decay=0.5), weight.detach().clone()
    expected, momentum = start, 0
    for _ in range(2):
        weight.grad = torch.randn_like(weight)
        momentum = 0.9 * momentum + weight.grad
        update = orthogonalize_by_svd((weight.grad + 0.9 * momentum).reshape(2, 128, -1)).reshape(weight.shape)
        expected = 0.95 * expected - 0.1 * 0.2 * (24 * 9) ** 0.5 * update
        optimizer.step()
    assert (weight - expected).norm() < (0.1 if precision == 'bf16' else 1e-3) * (0.95**2 * start - expected).norm()


def test_other_weights_get_adamw():
    ours = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(8, 3))
    reference = copy.deepcopy(ours)
    groups = [dict(params=ours[0].parameters(), muon=False), dict(params=ours[2].parameters())]
    pairs = ((ours, MuonAdamW(groups, lr=0.1)), (reference, torch.optim.AdamW(reference.parameters(), lr=0.1)))
    for x in torch.randn(3, 2, 8, 1, 1):
        for model, optimizer in pairs:
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), reference.state_dict())


@pytest.mark.parametrize('slope', [0, torch.inf])
def test_a_gradient_of_zero_or_one_that_overflows_changes_nothing(slope):
    weight = nn.Parameter(torch.ones(8, 8, 1, 1))
    wrapper = ScalingOptimWrapper(scales_loss=True, optimizer=MuonAdamW([weight], weight_decay=0, fused=True))
    wrapper.update_params((slope * weight).sum())
    assert (weight == 1).all()


@pytest.mark.parametrize(('precision', 'dtype'), [('fp32', torch.float32), ('bf16', torch.bfloat16)])
def test_it_works_in_the_precision_of_the_run(precision, dtype):
    cfg = resolve_config(
        load_config('dsanet-conf_r18_fpn_finetune'), Flags(precision=precision), DataFacts(), Devices()
    ).cfg
    settings = cfg.optim_wrapper.optimizer
    assert OPTIMIZERS.build(dict(settings, params=nn.Conv2d(8, 8, 1).parameters())).dtype == dtype
