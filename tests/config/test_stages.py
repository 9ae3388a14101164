"""The settings that count epochs follow --epochs and --minutes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.config.stages import stretch_stages
from dsanet_mmdet.runtime.devices import Devices
from tests.helpers import load_stock_config, resolve_config, run_dsanet, write_tiny_config

SWITCHING = """
train_cfg = dict(max_epochs=300, val_interval=1000, dynamic_intervals=[(200, 1)])
custom_hooks = [dict(type='PipelineSwitchHook', switch_epoch=200, switch_pipeline=train_pipeline)]
"""


def resolve_epochs(cfg, epochs):
    return resolve_config(cfg, Flags(epochs=epochs), DataFacts(), Devices()).cfg


def test_rtmdet_keeps_its_last_stage_however_often_it_is_stretched():
    cfg = load_stock_config('rtmdet/rtmdet_l_8xb32-300e_coco.py')
    for epochs, switch_epoch in [(15, 14), (None, 14), (2, 1), (600, 560), (300, 280)]:
        cfg = resolve_epochs(cfg, epochs)
        assert cfg.custom_hooks[1].switch_epoch == switch_epoch
        assert cfg.train_cfg.dynamic_intervals == [(switch_epoch, 1)]
    cfg = resolve_epochs(cfg, 30)
    cfg.custom_hooks[1].switch_epoch = 10  # An edit to a stored config
    assert resolve_epochs(cfg, 60).custom_hooks[1].switch_epoch == 20


def test_yolox_and_tood_are_stretched():
    assert resolve_epochs(load_stock_config('yolox/yolox_s_8xb8-300e_coco.py'), 60).custom_hooks[0].num_last_epochs == 3
    assert resolve_epochs(load_stock_config('tood/tood_r50_fpn_1x_coco.py'), 3).model.train_cfg.initial_epoch == 1


@given(st.integers(2, 400), st.integers(2, 400), st.floats(0, 1))
def test_every_stage_keeps_an_epoch_and_its_share_of_the_run(recipe_epochs, epochs, share):
    boundary = 1 + round(share * (recipe_epochs - 2))
    recipes = [dict(action_epoch=boundary + 1), dict(action_epoch=boundary + 2)]
    hooks = [dict(switch_epoch=boundary), dict(schedule=recipes)]
    cfg = Config(dict(schedule_epochs=recipe_epochs, custom_hooks=hooks, train_cfg=dict(val_begin=1)))
    stretch_stages(cfg, recipe_epochs, epochs)
    switch_epoch, (first, second) = cfg.custom_hooks[0].switch_epoch, cfg.custom_hooks[1].schedule
    assert 0 < switch_epoch < epochs
    assert abs(switch_epoch - boundary * epochs / recipe_epochs) < 1
    assert switch_epoch + 1 == first.action_epoch < second.action_epoch
    assert cfg.train_cfg.val_begin == 1


@pytest.mark.parametrize(('length', 'switch_epoch'), [(('--epochs', 6), 4), (('--minutes', 0.27), 3)])  # 5.2 epochs
def test_the_pipeline_switches_after_two_thirds_of_a_run(scenes, tmp_path, length, switch_epoch):
    (tmp_path / 'step_clock.py').write_text(
        'from types import SimpleNamespace\nfrom mmengine.logging import MessageHub\n'
        'from dsanet_mmdet.training import timed_loop\n'
        'def count_steps():\n    return MessageHub.get_current_instance().get_info("iter", -1) + 1\n'
        'timed_loop.time = SimpleNamespace(monotonic=count_steps)'
    )
    config = write_tiny_config(tmp_path / 'switching.py', SWITCHING + "custom_imports = dict(imports=['step_clock'])")
    output = (
        run_dsanet('train', config, '--data', scenes, *length, cwd=tmp_path)
        .assert_success('Switch pipeline now!')
        .output
    )
    assert output.partition('Switch pipeline now!')[0].count('[3/3]') == switch_epoch
    assert output.count('Saving checkpoint') == 6
