"""At two images a device, a GPU waits for launches. These are the budgets, counted on the simulated one."""

import pytest
import torch

from benchmarks.operators import count
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.training.muon import MuonAdamW
from tests.helpers import build
from tests.simulated_gpu import simulate_gpu


@pytest.mark.parametrize(
    ('name', 'most_calls'), [('dsanet-conf_r50_fpn_1x_coco', 1400), ('dsanet-conf_spa-r50_fpn_1x_coco', 2000)]
)
def test_a_training_step_keeps_to_its_budget(name, most_calls):
    counts = count(name, training=True, batch=2)
    assert 500 < counts['calls'] <= most_calls
    assert counts['waits'] <= 1  # The runner's logging adds one.


def test_muon_keeps_to_its_budget():
    model = build(load_config('dsanet-conf_r18_fpn_finetune').model)
    with simulate_gpu() as operators:
        learnt = [
            weight
            for weight in model.to('cuda', memory_format=torch.channels_last).parameters()
            if weight.requires_grad
        ]
        optimizer = MuonAdamW([dict(params=[weight]) for weight in learnt], lr=1e-3)
        for _ in range(2):
            for weight in learnt:
                weight.grad = torch.randn_like(weight)
            operators.counts.clear(), operators.by_name.clear()
            optimizer.step()
    on_the_host = operators.by_name['_local_scalar_dense']  # AdamW's step counters
    assert 50 < operators.counts['calls'] - on_the_host <= 400
    assert operators.counts['waits'] == 0


def test_the_simulation_catches_mixed_devices_and_counts_waits():
    with simulate_gpu() as operators:
        x = torch.ones(3, device='cuda')
        with pytest.raises(RuntimeError, match='same device'):
            x + torch.ones(3)
        x.sum().item(), x[x > 0], x.cpu()
    assert operators.counts['waits'] == 3
