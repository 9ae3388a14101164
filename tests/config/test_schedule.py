from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.registry import PARAM_SCHEDULERS

from dsanet_mmdet.config.batch import count_micro_batches, resolve_batch_size
from dsanet_mmdet.config.resolve import resolve_defaults
from dsanet_mmdet.config.schedule import fit_schedule
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.config_files import load_config

WARMUP = dict(type='LinearLR', start_factor=0.001, by_epoch=False, begin=0, end=500)
STEPS = dict(type='MultiStepLR', begin=0, end=12, by_epoch=True, milestones=[8, 11], gamma=0.1)
COSINE = dict(type='CosineAnnealingLR', begin=6, end=12, T_max=6, by_epoch=True, convert_to_iter_based=True)


def compute_rates(schedulers, epochs, epoch_length):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    fitted = fit_schedule(schedulers, epochs / 12, epoch_length, epochs * epoch_length)
    built = [
        PARAM_SCHEDULERS.build(cfg, default_args=dict(optimizer=optimizer, epoch_length=epoch_length)) for cfg in fitted
    ]
    seen = []
    for done in range(1, epochs * epoch_length + 1):
        seen.append(optimizer.param_groups[0]['lr'])
        optimizer.step()
        for scheduler in built:
            if not scheduler.by_epoch or done % epoch_length == 0:
                scheduler.step()
    return seen


def test_the_papers_schedule_is_untouched_on_coco():
    assert fit_schedule([WARMUP, STEPS], 1, 7330, 12 * 7330) == [WARMUP, STEPS]


def test_twice_the_epochs_is_mmdets_2x_schedule():
    assert fit_schedule([WARMUP, STEPS], 2, 7330, 24 * 7330)[0]['end'] == 500
    assert fit_schedule([WARMUP, STEPS], 2, 7330, 24 * 7330)[1]['milestones'] == [16 * 7330, 22 * 7330]


@given(st.integers(1, 30), st.integers(1, 40))
def test_any_run_warms_up_within_a_quarter_and_decays_in_proportion(epochs, epoch_length):
    seen, total = compute_rates([WARMUP, STEPS], epochs, epoch_length), epochs * epoch_length
    assert seen[total // 4] == pytest.approx(1)
    if total >= 12:
        assert seen[0] == pytest.approx(0.001)
        assert sum(rate == pytest.approx(0.1) for rate in seen) == pytest.approx(total / 4, abs=1)
        assert seen[-1] == pytest.approx(0.01)


def test_a_stretched_cosine_ends_at_the_end():
    seen = compute_rates([WARMUP, COSINE], 3, 20)
    assert seen[29] == pytest.approx(1)
    assert all(later < earlier for earlier, later in pairwise(seen[30:]))
    assert 0 < seen[-1] < 0.01


def test_a_schedule_that_cannot_be_stretched_is_refused():
    with pytest.raises(UserError, match='ExponentialLR'):
        fit_schedule([dict(type='ExponentialLR', gamma=0.9)], 2, 10, 240)


@pytest.mark.parametrize(('optimizer', 'expected'), [('SGD', 0.25), ('AdamW', 0.5)])
def test_the_learning_rate_follows_the_batch_once(optimizer, expected):
    cfg = Config(dict(train_dataloader=dict(batch_size=8), optim_wrapper=dict(optimizer=dict(type=optimizer, lr=1.0))))
    for _ in range(2):  # As when a run's saved config is used again with the same flags
        resolve_batch_size(cfg, 2, 4, scales_lr=True)
    assert (cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr) == (2, expected)
    with pytest.raises(UserError, match='multiple of 2'):
        resolve_batch_size(cfg, 2, 5, scales_lr=True)


def test_a_cpu_takes_the_papers_batch_in_parts_unless_told_otherwise():
    cfg = resolve_defaults(load_config('dsanet_r50_fpn_1x_coco'))
    assert (count_micro_batches(cfg, 'cpu'), count_micro_batches(cfg, 'cuda')) == (8, 1)
    cfg.accumulate = 1
    assert count_micro_batches(cfg, 'cpu') == 1
