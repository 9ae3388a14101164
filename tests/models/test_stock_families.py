"""Stock models that once failed on the fast path or without compiled mmcv. `benchmarks.families` runs all of them."""

import copy

import pytest
import torch
from mmdet.models.roi_heads.mask_heads import fcn_mask_head
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData
from torch.testing import assert_close

from benchmarks import families
from dsanet_mmdet.backends import apply_fast_path
from dsanet_mmdet.config.upgrade import add_parts
from dsanet_mmdet.data.tiling import Boxes
from dsanet_mmdet.evaluation.metric import ImageResult
from dsanet_mmdet.models.attention import find_attention_modules
from dsanet_mmdet.runs.zoo import find_mmdet_directory
from dsanet_mmdet.runtime.complexity import measure_complexity
from tests.helpers import (
    build,
    compute_total_loss,
    load_stock_config,
    make_batch,
    run_dsanet,
    shrink_model,
    write_tiny_config,
)


def test_the_benchmark_accounts_for_every_directory_of_mmdets_configs():
    others = ' '.join(families.OTHER_DIRECTORIES.values()).split()
    directories = [path.name for path in (find_mmdet_directory() / 'configs').iterdir() if path.is_dir()]
    assert sorted([*families.CONFIG_NAMES, *others]) == sorted(directories)
    assert all((find_mmdet_directory() / f'configs/{name}.py').is_file() for name in families.CONFIG_NAMES.values())


def load_small_model(family):
    cfg = families.create_small_config(family).model
    if family == 'ssd':
        cfg = load_stock_config('ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py').model
        cfg.test_cfg.score_thr = 0
    if family not in ('centernet', 'ssd'):
        cfg.backbone.update(depth=18, base_channels=32)
        cfg.neck.in_channels = [32, 64, 128, 256]
    if 'rpn_head' in cfg:
        cfg.test_cfg.rpn.max_per_img = cfg.test_cfg.rcnn.max_per_img = 2
    return revert_sync_batchnorm(build(cfg)).eval()


@pytest.mark.parametrize('family', ['centernet', 'gn+ws', 'grid_rcnn', 'ssd', 'strong_baselines'])
def test_the_fast_path_predicts_what_the_stock_model_does(family):
    plain, results = load_small_model(family), []
    apply_fast_path(fast := copy.deepcopy(plain), 'fp32', 'cpu')
    for model in (plain, fast):
        data = make_batch([(64, 64)])
        data['data_samples'][0].set_metainfo(dict(border=[0, 64, 0, 64], batch_input_shape=(64, 64)))
        with torch.no_grad():
            results.append(model.test_step(data)[0].pred_instances.scores)
    assert len(results[0]) > 0
    assert_close(*results, rtol=1e-3, atol=1e-5)


def test_labels_that_a_model_gives_as_floats_become_integers():
    instances = InstanceData(bboxes=torch.ones(1, 4), scores=torch.ones(1), labels=torch.zeros(1))
    assert Boxes.from_instances(instances).labels.dtype == 'int64'
    assert ImageResult.from_sample(dict(pred_instances=instances, ori_shape=(8, 8))).labels.dtype == 'int64'


@pytest.mark.parametrize(('box', 'area'), [([20, 2, 30, 6], 0), ([2, -30, 6, -20], 0), ([2, 2, 6, 6], 16)])
def test_the_mask_of_a_box_outside_the_image_is_empty(box, area):
    mask, _ = fcn_mask_head._do_paste_mask(torch.ones(1, 1, 4, 4), torch.tensor([box]).float(), 8, 8, skip_empty=True)
    assert (mask >= 0.5).sum() == area


def test_a_head_outside_autocast_gets_fp32_features():
    cfg = families.create_small_config('mask2former').model
    cfg.backbone.update(depth=18, base_channels=8)
    cfg.panoptic_head.in_channels = [8, 16, 32, 64]
    apply_fast_path(model := build(cfg), 'bf16', 'cpu')
    assert {level.dtype for level in model.extract_feat(torch.zeros(2, 3, 32, 32))} == {torch.float32}


def test_an_aligned_foveabox_is_upgraded_with_shared_attention():
    cfg = load_stock_config('foveabox/fovea_r50_fpn_gn-head-align_4xb4-2x_coco.py')
    assert compute_total_loss(build(shrink_model(add_parts(cfg, {})[0].model)), make_batch()).isfinite()


def test_attention_is_named_where_strides_are_fractions():
    model = build(add_parts(load_stock_config('yolact/yolact_r50_1xb8-55e_coco.py'), {})[0].model)
    assert [placement.name for placement in find_attention_modules(model)] == [
        f'P{level}_shared' for level in range(4, 8)
    ]


def test_flops_count_a_deformable_convolution():
    (cfg := load_stock_config()).model.backbone.update(stage_with_dcn=(False, False, False, True))
    plain = measure_complexity(cfg, 64, 64)
    cfg.model.backbone.dcn = dict(type='DCN')
    offset_multiply_adds = 3 * (2 * 2) * (18 * 512 * 9)  # Three blocks, on a map of 2×2 cells
    assert measure_complexity(cfg, 64, 64).multiply_adds == plain.multiply_adds + offset_multiply_adds


def test_a_missing_package_is_named_without_a_traceback(scenes, tmp_path):
    pipeline = "train_pipeline.insert(2, dict(type='Corrupt', corruption='fog'))"
    run_dsanet('train', write_tiny_config(tmp_path / 'corrupt.py', pipeline), '--data', scenes).assert_failure(
        'needs another package'
    )
