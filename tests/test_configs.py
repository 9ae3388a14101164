import copy

import pytest
import torch
from mmengine.registry import MODELS, DefaultScope

from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.runs.config_files import format_config, list_shipped_configs, load_config
from dsanet_mmdet.runtime.complexity import measure_complexity
from dsanet_mmdet.runtime.devices import Devices
from tests.helpers import (
    build,
    compute_total_loss,
    load_stock_config,
    make_batch,
    resolve_config,
    run_python,
    shrink_model,
)


def count_parameters(model_cfg):
    with torch.device('meta'):
        return sum(parameter.numel() for parameter in build(model_cfg).parameters())


def resolve_on_devices(name, number):
    return resolve_config(load_config(name), Flags(), DataFacts(), Devices('cuda', number)).cfg


def test_each_loads_in_a_new_interpreter():
    # A forked child for each, so that no config profits from another's imports.
    code = """
import os, sys
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
for path in sys.argv[1:]:
    if os.fork() == 0:
        cfg = Config.fromfile(path)
        os._exit(0 if 'dsanet_mmdet' in sys.modules and 'type' in cfg.model else 1)
    assert os.wait()[1] == 0, path
"""
    run_python(code, *(path for name, path in list_shipped_configs().items() if '/' not in name)).assert_success()


@pytest.mark.parametrize('depth', [50, 101])
@pytest.mark.parametrize(
    ('model', 'added'), [('retinanet', 0), ('retinanet-conf', 20_745), ('dsanet', 657_928), ('dsanet-conf', 678_673)]
)
def test_parameters_added_to_mmdets_retinanet(model, depth, added):
    stock = load_stock_config(f'retinanet/retinanet_r{depth}_fpn_1x_coco.py').model
    assert count_parameters(load_config(f'{model}_r{depth}_fpn_1x_coco').model) == count_parameters(stock) + added


@pytest.mark.parametrize('devices', [1, 2, 4, 8])
def test_the_papers_recipe_holds_on_any_number_of_devices(devices):
    cfg = resolve_on_devices('dsanet-conf_spa-r50_fpn_1x_coco', devices)
    assert cfg.train_dataloader.batch_size * devices == 16
    assert cfg.optim_wrapper.optimizer == dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)
    assert (cfg.param_scheduler[0].end, cfg.param_scheduler[1].milestones, cfg.train_cfg.max_epochs) == (
        500,
        [8, 11],
        12,
    )
    loaders = (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader)
    assert [step.scale for loader in loaders for step in loader.dataset.pipeline if 'scale' in step] == [
        (1000, 600)
    ] * 3


def test_a_written_out_config_stands_alone_and_still_shares_its_batch(tmp_path):
    path = tmp_path / 'mine.py'
    path.write_text(format_config(load_config('dsanet-conf_r50_fpn_1x_coco')))
    assert '_base_ =' not in path.read_text()
    cfg = resolve_on_devices(path, 4)
    assert cfg.train_dataloader.batch_size == 4
    assert count_parameters(cfg.model) == count_parameters(load_config('dsanet-conf_r50_fpn_1x_coco').model)


@pytest.mark.parametrize('name', list_shipped_configs())
def test_every_config_builds_and_each_detector_takes_a_step(name):
    cfg = resolve_on_devices(name, 2)
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.device('meta'):
        MODELS.build(copy.deepcopy(cfg.model))
    if cfg.default_scope == 'mmdet' and 'demo' not in name and 'r101' not in name:
        model = build(shrink_model(cfg.model))
        model.init_weights()
        compute_total_loss(model, make_batch()).backward()
        assert [key for key, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []
        assert len(model.eval().test_step(make_batch())) == 2


@pytest.mark.parametrize(
    ('name', 'added'),
    [
        ('spatial-gate', 10 * 98),
        ('shared', 4 * 82_241),
        ('after-head', 2 * 82_241),
        ('gamma1', 8 * 82_240),
        ('full-p3', 10 * 82_241),
        ('strided-p3-k1', 10 * 82_241),
        ('strided-p3-k3', 10 * 82_241 + 2 * 8 * 256 * 320),
    ],
)
def test_parameters_that_each_ablation_adds(name, added):
    assert (
        count_parameters(load_config(f'dsanet_r50_fpn_{name}_1x_coco').model)
        == count_parameters(load_stock_config().model) + added
    )


@pytest.mark.parametrize(
    ('ours', 'stock'),
    [
        ('fcos-dsa_r50-caffe_fpn', 'fcos/fcos_r50-caffe_fpn_gn-head'),
        ('atss-dsa_r50_fpn', 'atss/atss_r50_fpn'),
        ('gfl-dsa_r50_fpn', 'gfl/gfl_r50_fpn'),
        ('faster-rcnn-dsa_spa-r50_fpn', 'faster_rcnn/faster-rcnn_r50_fpn'),
        ('mask-rcnn-dsa_spa-r50_fpn', 'mask_rcnn/mask-rcnn_r50_fpn'),
    ],
)
def test_a_stock_checkpoint_lacks_only_the_new_layers(ours, stock):
    with torch.device('meta'):
        model, state = (
            build(load_config(f'{ours}_1x_coco').model),
            build(load_stock_config(f'{stock}_1x_coco.py').model).state_dict(),
        )
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert not unexpected
    assert {'.gate.' in key or '.attention.' in key for key in missing} == {True}


def test_flops_count_the_attention():
    plain, ours = (
        measure_complexity(load_config(f'{name}_r50_fpn_1x_coco'), 512, 512) for name in ('retinanet', 'dsanet')
    )
    positions = [(512 // 2**level) ** 2 for level in range(4, 8)]
    assert ours.multiply_adds - plain.multiply_adds == 2 * sum(n * 256 * 320 + n * n * (32 + 256) for n in positions)
