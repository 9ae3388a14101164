"""What MMDetection's users expect to work."""

import numpy as np
import pytest
import yaml
from PIL import Image

from dsanet_mmdet import Detector
from dsanet_mmdet.runs.checkpoint import read_checkpoint
from dsanet_mmdet.runs.config_files import find_config
from tests.helpers import ROOT, read_metrics, read_scalars, run_dsanet, run_python, write_tiny_config

PURE_PYTHON = """
from mmcv.ops import nms
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize
from mmdet.evaluation import CocoMetric
from mmdet.models import FPN, DetDataPreprocessor, ResNet
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.dataset import DefaultSampler
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop
from torch.nn import BatchNorm2d
from torch.optim import SGD
from dsanet_mmdet.models import ConfRetinaHead, DSANeck, DSANet

default_scope = None
assigner = dict(type=MaxIoUAssigner, pos_iou_thr=0.5, neg_iou_thr=0.4)
model = dict(
    type=DSANet,
    data_preprocessor=dict(type=DetDataPreprocessor, mean=[0, 0, 0], std=[255, 255, 255], pad_size_divisor=32),
    backbone=dict(type=ResNet, depth=18, base_channels=8, norm_cfg=dict(type=BatchNorm2d)),
    neck=dict(type=DSANeck, fpn=dict(type=FPN, in_channels=[8, 16, 32, 64], out_channels=8, start_level=1, num_outs=5)),
    bbox_head=dict(type=ConfRetinaHead, num_classes=1, in_channels=8, feat_channels=8),
    train_cfg=dict(assigner=assigner, allowed_border=-1, pos_weight=-1),
    test_cfg=dict(nms_pre=10, score_thr=0, nms=dict(type=nms, iou_threshold=0.5), max_per_img=10),
)
steps = [dict(type=LoadImageFromFile), dict(type=Resize, scale=(64, 64), keep_ratio=True), dict(type=LoadAnnotations)]
dataset = dict(type=CocoDataset, ann_file='', pipeline=[*steps, dict(type=PackDetInputs)])
train_dataloader = dict(batch_size=4, sampler=dict(type=DefaultSampler), dataset=dataset)
val_dataloader = test_dataloader = dict(batch_size=1, sampler=dict(type=DefaultSampler), dataset=dataset)
val_evaluator = test_evaluator = dict(type=CocoMetric, ann_file='x')
train_cfg, val_cfg, test_cfg = dict(type=EpochBasedTrainLoop, max_epochs=1), dict(type=ValLoop), dict(type=TestLoop)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=1e-3))
"""


def test_mlflow_and_tensorboard_get_every_figure(scenes, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    backends = "[dict(type=name) for name in ('LocalVisBackend', 'MLflowVisBackend', 'TensorboardVisBackend')]"
    config = write_tiny_config(tmp_path / 'logged.py', f'visualizer = dict(vis_backends={backends})')
    run_dsanet(
        'train', config, '--data', scenes, '--epochs', 1, '--work-dir', directory := tmp_path / 'run'
    ).assert_success()
    recall = read_metrics(directory)['coco/bbox_AR@100']
    events = EventAccumulator(str(store := next(directory.glob('*/vis_data')))).Reload()
    assert events.Scalars('coco/bbox_AR@100')[0].value == pytest.approx(recall)
    assert float(next(store.glob('*/*/metrics/coco/bbox_AR_at_100')).read_text().split()[1]) == recall


def test_a_misspelt_script_gets_the_nearest_name():
    run_dsanet('mmdet', 'confusion').assert_failure('confusion_matrix')


def test_a_written_out_config_builds_without_a_runner(tmp_path):
    run_dsanet('config', 'dsanet-conf_spa-r18_fpn_demo', '--out', tmp_path / 'mine.py').assert_success()
    code = 'import sys, mmengine\ncfg = mmengine.Config.fromfile(sys.argv[1])\nfrom mmdet.registry import MODELS\n'
    run_python(code + 'print(type(MODELS.build(cfg.model).data_preprocessor))', tmp_path / 'mine.py').assert_success(
        'DetData'
    )


def test_a_pure_python_config_trains_resumes_and_predicts(scenes, tmp_path):
    (tmp_path / 'pure.py').write_text(PURE_PYTHON)
    run_dsanet('train', 'pure.py', '--data', scenes, '--work-dir', 'run', cwd=tmp_path).assert_success('Report')
    run_dsanet('train', '--resume', 'run', '--epochs', 2, cwd=tmp_path).assert_success()
    assert len(Detector(tmp_path / 'run', score_thr=0)(scenes / 'val2017/0001.png'))


def test_voc_metric_gives_the_same_thresholds_and_a_report(demo_run, tmp_path):
    extra = f"""_base_ = {str(find_config('dsanet-conf_spa-r18_fpn_demo'))!r}
val_evaluator = test_evaluator = dict(_delete_=True, type='VOCMetric')
load_from = {str(demo_run / 'epoch_3.pth')!r}
train_dataloader = dict(dataset=dict(indices=8))
model, optim_wrapper = dict(backbone=dict(frozen_stages=4)), dict(optimizer=dict(lr=0))"""
    (tmp_path / 'voc.py').write_text(extra)
    flags = ['--data', demo_run / 'scenes', '--epochs', 1, '--precision', 'fp32', '--work-dir', tmp_path / 'run']
    run_dsanet('train', tmp_path / 'voc.py', *flags).assert_success()
    ours, expected = (read_checkpoint(path).record for path in (tmp_path / 'run/epoch_1.pth', demo_run / 'epoch_3.pth'))
    assert ours.class_thresholds == pytest.approx(expected.class_thresholds, abs=1e-3)
    assert not any('coco' in name for name in read_metrics(tmp_path / 'run'))
    assert 'id="classes"' in (tmp_path / 'run/report.html').read_text()
    assert read_scalars(tmp_path / 'run', 'val_loss') == pytest.approx(
        read_scalars(demo_run, 'val_loss')[-1:], rel=1e-3
    )


def test_show_dir_draws_what_the_stored_thresholds_let_through(demo_run, tmp_path):
    import torch

    content, pictures = torch.load(demo_run / 'epoch_3.pth'), []
    for threshold in (0.4, 0.999):
        content['meta']['dsanet']['record']['class_thresholds'] = (threshold,) * 3
        torch.save(content, path := tmp_path / f'{threshold}.pth')
        flags = ['--data', demo_run / 'scenes', '--cfg-options', 'test_dataloader.dataset.indices=1']
        run_dsanet('test', path, '--show-dir', 'shown', '--work-dir', tmp_path / path.stem, *flags).assert_success()
        pictures.append(np.asarray(Image.open(picture := next(tmp_path.glob(f'{path.stem}/*/shown/*'))))[:, 128:])
    original = np.asarray(Image.open(demo_run / 'scenes/val2017' / picture.name))
    assert [np.array_equal(entry, original) for entry in pictures] == [False, True]


def test_the_model_index_lists_real_configs():
    (metafile,) = yaml.safe_load((ROOT / 'model-index.yml').read_text())['Import']
    index = yaml.safe_load((ROOT / metafile).read_text())
    assert len(index['Models']) > 10
    for model in index['Models']:
        assert find_config(model['Name']) == ROOT / model['Config']
        assert model['In Collection'] == index['Collections'][0]['Name']
