import os
import shutil
import sys

import pytest
import torch
from mmdet.models import ResNet
from mmengine.config import ConfigDict
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from safetensors.torch import save_file

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs.checkpoint import read_checkpoint
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.weights import initialize
from tests.helpers import ROOT, build, read_weights, run_dsanet, shrink_model, write_hook_config


def kinds_in(value):
    children = (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    )
    return {type(value).__name__}.union(*map(kinds_in, children))


def rebuild(checkpoint):
    return checkpoint.record.build(MODELS, checkpoint.record.model, 'x.pth')


@pytest.fixture
def renamed_scenes(scenes, tmp_path):
    directory = shutil.copytree(scenes, tmp_path / 'renamed')
    for path in directory.glob('annotations/*.json'):
        path.write_text(path.read_text().replace('circle', 'disc'))
    return directory


def test_a_checkpoint_is_plain_data_that_rebuilds_its_model(finished_run):
    checkpoint = torch.load(finished_run / 'epoch_3.pth', weights_only=True)
    containers = {'OrderedDict', 'dict', 'list', 'tuple'}
    assert kinds_in(checkpoint) <= {'Tensor', 'str', 'int', 'float', 'bool', 'NoneType', *containers}
    assert checkpoint['meta']['dsanet']['format_version'] == 2
    record = read_checkpoint(finished_run / 'epoch_3.pth').record
    assert (record.classes, record.category_ids) == (('circle', 'square', 'triangle'), (1, 2, 3))
    rebuild(read_checkpoint(finished_run / 'epoch_3.pth')).load_state_dict(checkpoint['state_dict'])


def test_a_checkpoint_is_written_once_and_read_once_and_has_no_path_of_its_author(finished_run, scenes, tmp_path):
    counting = """
    def count():
        save, load = torch.save, torch.load
        torch.save = lambda content, *args, **kw: (print('SAVED', 'optimizer' in content), save(content, *args, **kw))
        torch.load = lambda *args, **kw: (print('LOADED'), load(*args, **kw))[1]
Extra.count()"""
    config, start = write_hook_config(tmp_path / 'counted.py', counting), finished_run / 'epoch_1.pth'
    command = ['train', config, '--data', scenes, '--work-dir', tmp_path, '--cfg-options', f'load_from={start}']
    output = run_dsanet(*command).assert_success().output
    assert (output.count('LOADED'), output.count('SAVED True')) == (1, 3)
    assert run_dsanet('test', tmp_path, cwd=tmp_path).assert_success().output.count('LOADED') == 1
    for path in tmp_path.glob('*.pth'):
        assert str(tmp_path.parent).encode() not in path.read_bytes()
        assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    'change',
    [
        lambda model: model.update(type='this.s'),
        lambda model: model['bbox_head']['loss_cls'].update(type='this'),
        lambda model: model['backbone'].update(_scope_='this'),
        lambda model: model['test_cfg']['nms'].update(type='__import__("this")'),
        lambda model: model['test_cfg']['nms'].update(type='breakpoint'),
    ],
)
def test_a_stored_config_imports_and_runs_nothing(finished_run, change):
    checkpoint = read_checkpoint(finished_run / 'epoch_3.pth')
    change(checkpoint.record.model)
    with pytest.raises(UserError, match=r'could run code|not registered'):
        rebuild(checkpoint)
    assert 'this' not in sys.modules


def test_resuming_does_not_execute_a_stored_config(finished_run, tiny, scenes, tmp_path):
    checkpoint = torch.load(finished_run / 'epoch_3.pth')
    code = f'open({str(tmp_path / "ran")!r}, "w")'
    checkpoint['meta'].update(config=code, cfg=code)
    torch.save(checkpoint, tmp_path / 'epoch_3.pth')
    run_dsanet('train', tiny, '--data', scenes, '--work-dir', tmp_path, '--resume').assert_success('resumed epoch: 3')
    assert not (tmp_path / 'ran').exists()


def test_damaged_and_newer_files_are_refused(finished_run, tmp_path):
    path = shutil.copy(finished_run / 'epoch_3.pth', tmp_path)
    checkpoint = torch.load(path)
    for size in (os.path.getsize(path) - 10, 1000, 0):
        os.truncate(path, size)
        with pytest.raises(UserError, match='truncated'):
            read_checkpoint(path)
    checkpoint['meta']['dsanet']['format_version'] = 3
    torch.save(checkpoint, path)
    with pytest.raises(UserError, match='Upgrade'):
        read_checkpoint(path)


@pytest.mark.parametrize('option', ['model.backbone.depth=34', 'model.backbone.variant=A', 'model.neck.levels=[2]'])
def test_another_architecture_is_not_tested(finished_run, tiny, scenes, option):
    run_dsanet('test', tiny, finished_run / 'epoch_3.pth', '--data', scenes, '--cfg-options', option).assert_failure(
        'another architecture'
    )


def test_other_classes_are_neither_tested_nor_resumed(finished_run, tiny, renamed_scenes):
    checkpoint = finished_run / 'epoch_2.pth'
    run_dsanet('test', tiny, checkpoint, '--data', renamed_scenes).assert_failure('other classes', 'disc')
    run_dsanet('train', tiny, '--data', renamed_scenes, '--resume', checkpoint).assert_failure('other classes', 'disc')


def test_fine_tuning_for_other_classes_says_which_keep_their_predictors(finished_run, tiny, renamed_scenes, tmp_path):
    options = [f'load_from={finished_run / "epoch_3.pth"}', 'optim_wrapper.optimizer.lr=0']
    outcome = run_dsanet(
        'train',
        tiny,
        '--data',
        renamed_scenes,
        '--work-dir',
        tmp_path,
        '--epochs',
        1,
        '--resume',
        '--cfg-options',
        *options,
    )
    outcome.assert_success('no checkpoint to resume from', 'these keep their predictors: square, triangle\n')
    old, new = read_weights(finished_run / 'epoch_3.pth'), read_weights(tmp_path / 'epoch_1.pth')
    assert torch.equal(old['bbox_head.retina_reg.weight'], new['bbox_head.retina_reg.weight'])
    assert [
        torch.equal(*rows) for rows in zip(*(own['bbox_head.retina_cls.weight'] for own in (old, new)), strict=True)
    ] == [False, True, True]


def test_a_stock_checkpoint_tests_the_same_under_dsanet(scenes, tmp_path):
    from mmengine.logging import HistoryBuffer

    actual = []
    for name in ('retinanet', 'dsanet', 'dsanet-conf'):
        cfg = load_config(f'{name}_r50_fpn_1x_coco', {'test_dataloader.dataset.pipeline.1.scale': (64, 64)})
        shrink_model(cfg.model).bbox_head.num_classes = 3
        if name == 'retinanet':
            cfg.model.bbox_head.type = 'RetinaHead'
            history = {'log_scalars': {'loss': HistoryBuffer([1.0], [1])}}
            torch.save({'state_dict': build(cfg.model).state_dict(), 'message_hub': history}, tmp_path / 'stock.pth')
        cfg.dump(tmp_path / f'{name}.py')
        options = ['--precision', 'fp32', '--cfg-options', f'test_evaluator.outfile_prefix={tmp_path / name}']
        actual.append(run_dsanet('test', tmp_path / f'{name}.py', tmp_path / 'stock.pth', '--data', scenes, *options))
    actual[1].assert_success('Untrained, they change nothing')
    assert (tmp_path / 'dsanet.bbox.json').read_text() == (tmp_path / 'retinanet.bbox.json').read_text() != '[]'
    actual[2].assert_failure('bbox_head.retina_conf')


@pytest.mark.parametrize('depth', [18, 34])
def test_pretrained_weights_from_a_file_must_be_for_this_backbone(tiny, scenes, tmp_path, depth):
    state = ResNet(depth, base_channels=8).state_dict()
    save_file(state, tmp_path / 'resnet.safetensors')
    options = ['--pretrained', tmp_path / 'resnet.safetensors', '--cfg-options', 'model.backbone.frozen_stages=1']
    outcome = run_dsanet('train', tiny, '--data', scenes, '--work-dir', tmp_path, '--epochs', 1, *options)
    if depth == 18:
        outcome.assert_success('These layers are newly initialized: layer*.*.gate\n')
        assert torch.equal(read_weights(tmp_path / 'epoch_1.pth')['backbone.conv1.weight'], state['conv1.weight'])
    else:
        outcome.assert_failure('another architecture')


BACKBONES = {
    'MobileNetV2': dict(widen_factor=0.25, out_indices=(1, 2, 4, 6)),
    'SwinTransformer': dict(embed_dims=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1)),  # It loads them itself.
}


@pytest.mark.parametrize('kind', BACKBONES)
def test_pretrained_weights_are_checked_for_any_backbone(kind, tmp_path):
    own = build(dict(type=kind, **BACKBONES[kind])).state_dict()
    save_file({f'backbone.{key}': value.contiguous() for key, value in own.items()}, tmp_path / 'own.safetensors')
    save_file(ResNet(18, base_channels=8).state_dict(), tmp_path / 'other.safetensors')

    def initialized(name):
        start = dict(type='Pretrained', checkpoint=str(tmp_path / f'{name}.safetensors'))
        model = BaseModule()
        model.backbone = build(ConfigDict(type=kind, init_cfg=start, **BACKBONES[kind]))
        initialize(model)
        return model.backbone.state_dict()

    torch.testing.assert_close(initialized('own'), own)
    with pytest.raises(UserError, match='another architecture'):
        initialized('other')
