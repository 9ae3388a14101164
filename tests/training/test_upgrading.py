import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config

from dsanet_mmdet import Detector
from dsanet_mmdet.config.upgrade import add_parts
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import hash_file
from dsanet_mmdet.runs import zoo
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.weights import adapt_state_dict
from dsanet_mmdet.training.upgrading import RECIPE
from tests.helpers import (
    build,
    load_stock_config,
    make_batch,
    read_metrics,
    read_weights,
    run_dsanet,
    run_dsanet_in_new_interpreter,
    run_python,
    shrink_model,
)

STOCK = {
    'retinanet/retinanet_r50_fpn': 3,
    'atss/atss_r50_fpn': 2,
    'fcos/fcos_r50-caffe_fpn_gn-head': 2,
    'gfl/gfl_r50_fpn': 2,
    'faster_rcnn/faster-rcnn_r50_fpn': 2,
}


def small(name, classes=4):
    shrink_model((cfg := load_stock_config(f'{name}_1x_coco.py')).model)
    cfg.model.get('roi_head', cfg.model).bbox_head.num_classes = classes
    cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg).score_thr = 0
    return cfg


@pytest.fixture(scope='module')
def stock(demo_run, tmp_path_factory):
    """The demo's model without our parts, saved as stock MMDetection would."""
    cfg, path = load_config(next(demo_run.glob('*.py'))), tmp_path_factory.mktemp('stock') / 'stock.pth'
    cfg.model.type, cfg.model.neck = 'RetinaNet', cfg.model.neck.fpn
    cfg.model.backbone.type, cfg.model.bbox_head.type = 'ResNet', 'RetinaHead'
    cfg.model.train_cfg = load_stock_config().model.train_cfg
    del cfg.model.bbox_head['alpha']
    state = {name.replace('.fpn.', '.'): value for name, value in read_weights(demo_run / 'epoch_3.pth').items()}
    meta = dict(cfg=cfg.pretty_text, dataset_meta=dict(classes=('circle', 'square', 'triangle')))
    torch.save({'meta': meta, 'state_dict': {name: state[name] for name in build(cfg.model).state_dict()}}, path)
    path.with_suffix('.py').write_text(cfg.pretty_text)
    return path


@pytest.mark.parametrize(('name', 'parts'), STOCK.items())
def test_the_parts_change_no_detection_at_first(name, parts):
    cfg, data = small(name), make_batch()
    upgraded, added = add_parts(cfg, load_config(RECIPE).model.neck.attention)
    before, after = build(cfg.model).eval(), build(upgraded.model).eval()
    after.load_state_dict(adapt_state_dict(after, before.state_dict(), 'stock'))
    assert len(added) == parts
    for old, new in zip(
        before.test_step(data), [entry.clone() for entry in after.test_step(make_batch())], strict=True
    ):
        assert len(old.pred_instances)
        assert torch.equal(old.pred_instances.labels, new.pred_instances.labels)
        torch.testing.assert_close(old.pred_instances.bboxes, new.pred_instances.bboxes)


@pytest.mark.parametrize('new', [('D', 'new', 'b'), ('d', 'new', 'b', 'a')])
@pytest.mark.parametrize('name', STOCK)
def test_classes_of_the_same_name_keep_their_predictors(name, new):
    before, after, x = build(small(name).model), build(small(name, len(new)).model), torch.randn(2, 3, 64, 64)
    for weight in before.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    after.load_state_dict(adapt_state_dict(after, before.state_dict(), 'stock', (tuple('abcd'), new)))
    if 'rcnn' in name:
        rois = torch.randn(2, 32, 7, 7)
        (old, old_boxes), (ours, boxes) = (model.roi_head.bbox_head(rois) for model in (before, after))
        torch.testing.assert_close(ours[:, [0, 2, -1]], old[:, [3, 1, -1]])
        torch.testing.assert_close(boxes.view(2, -1, 4)[:, [0, 2]], old_boxes.view(2, -1, 4)[:, [3, 1]])
    else:
        old, ours = (model.eval()(x)[0][0].unflatten(1, (-1, model.bbox_head.num_classes)) for model in (before, after))
        torch.testing.assert_close(ours[:, :, [0, 2]], old[:, :, [3, 1]])


def test_upgrade_starts_at_the_stock_ap_and_reports_both(stock, demo_run, tmp_path):
    val = [
        '--val-ann',
        demo_run / 'scenes/annotations/instances_val2017.json',
        '--val-images',
        demo_run / 'scenes/val2017',
    ]
    run_dsanet('test', stock, *val, '--work-dir', tmp_path / 'test', '--precision', 'fp32').assert_success()
    train = ['--train-ann', val[1], '--train-images', val[3], '--epochs', 1]
    output = (
        run_dsanet_in_new_interpreter('upgrade', stock, *val, *train, cwd=tmp_path)
        .assert_success('SPA gates', 'object confidence')
        .output
    )
    before, start, after = map(float, re.findall(r'^\| \w.*?\| ([\d.]+) \|', output, re.MULTILINE))
    assert before == start == round(100 * read_metrics(tmp_path / 'test')['coco/bbox_mAP'], 1) > 1
    assert after == round(100 * read_metrics(tmp_path / 'work_dirs/stock_upgraded')['coco/bbox_mAP'], 1)
    assert type(Detector(tmp_path / 'work_dirs/stock_upgraded').model.bbox_head).__name__ == 'ConfRetinaHead'
    run_dsanet('upgrade', stock, *val, *train, cwd=tmp_path).assert_failure('--overwrite')


@pytest.mark.parametrize(
    ('code', 'message'),
    [
        ("model = dict(type=open('ran', 'w').name)", '--config FILE'),
        ("import os\nos.mkdir('ran')\nmodel = dict(type='RetinaNet')", '--config FILE'),
        ("model = dict(type='os.mkdir', path='ran')", 'could run code'),
        ("model = dict(type='antigravity')", 'not registered'),
    ],
)
def test_no_stored_config_runs(stock, scenes, tmp_path, code, message):
    content = torch.load(stock)
    content['meta']['cfg'] = f'{code}\ntest_dataloader = dict(dataset=dict(pipeline=[dict(type="PackDetInputs")]))'
    torch.save(content, path := tmp_path / 'odd.pth')
    run_dsanet('test', path, '--data', scenes, cwd=tmp_path).assert_failure(message)
    with pytest.raises(UserError, match=message):
        Detector(path)
    assert not (tmp_path / 'ran').exists()
    assert Detector(path, config=stock.with_suffix('.py')).classes == ['circle', 'square', 'triangle']


def test_a_checkpoint_without_class_names_takes_those_of_its_config(stock, scenes, tmp_path):
    content = torch.load(stock)
    del content['meta']['dataset_meta']
    torch.save(content, tmp_path / 'bare.pth')
    for path in shutil.copytree(scenes, tmp_path / 'data').glob('annotations/*.json'):
        path.write_text(path.read_text().replace('circle', 'disc'))
    run_dsanet('test', 'bare.pth', '--data', 'data', cwd=tmp_path).assert_failure('does not know disc')
    outcome = run_dsanet('upgrade', 'bare.pth', '--data', 'data', '--epochs', 1, cwd=tmp_path)
    outcome.assert_success('keep their predictors: square, triangle', 'learning rate of 0.0001')


def test_a_stored_config_names_neither_hooks_nor_directories(stock, scenes, tmp_path):
    content = torch.load(stock)
    content['meta']['cfg'] += "\nwork_dir = 'theirs'\ncustom_hooks = [dict(type='os.mkdir', path='ran')]"
    torch.save(content, tmp_path / 'odd.pth')
    run_dsanet('test', 'odd.pth', '--data', scenes, cwd=tmp_path).assert_success()
    assert {path.name for path in tmp_path.iterdir()} == {'odd.pth', 'work_dirs'}


def test_a_zoo_name_is_fetched_from_its_address_and_built_from_mmdets_config(scenes, tmp_path, monkeypatch):
    listed = zoo.find_zoo_model('retinanet_r18_fpn_1x_coco')
    state = MODELS.build(Config.fromfile(listed.config).model).state_dict()
    torch.save(
        {'state_dict': state, 'meta': {'config': 'raise SystemExit'}}, file := tmp_path / 'file'
    )  # As in mmdet 2
    file = file.rename(tmp_path / f'retinanet-{hash_file(file)[:8]}.pth')
    monkeypatch.setitem(
        zoo.load_zoo_index(), 'retinanet_r18_fpn_1x_coco', listed._replace(weights=f'{zoo.HOST}/{file.name}')
    )
    with ThreadingHTTPServer(('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv(zoo.MIRROR_VARIABLE, f'http://127.0.0.1:{server.server_port}')
        monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
        monkeypatch.setenv('no_proxy', '127.0.0.1')
        detector = Detector('retinanet_r18_fpn_1x_coco', image_size=(64, 64))
        code = f"""import sys
from dsanet_mmdet.cli import main
from dsanet_mmdet.runs.zoo import HOST, load_zoo_index
load_zoo_index()[sys.argv[2]] = load_zoo_index()[sys.argv[2]]._replace(weights=HOST + '/{file.name}')
sys.exit(main(sys.argv[1:]))"""
        command = ['test', 'retinanet_r18_fpn_1x_coco', '--data', scenes, '--work-dir', tmp_path / 'test']
        run_python(code, *command).assert_failure('does not know circle')
        server.shutdown()
    assert (detector.classes[11], detector.category_ids[11], detector.category_ids[-1]) == ('stop sign', 13, 90)
    assert torch.equal(detector.model.bbox_head.retina_cls.bias, state['bbox_head.retina_cls.bias'])
    assert json.dumps(detector(scenes / 'val2017/0001.png').to_records())
    with pytest.raises(UserError, match=r'nearest name .* retinanet_r18_fpn_1x_coco'):
        Detector('retinanet_r18_fpn_1x_cocoo')


def test_the_shipped_upgrade_is_of_the_zoos_retinanet():
    listed, ours = zoo.find_zoo_model('retinanet_r50_fpn_1x_coco'), load_config(RECIPE)
    assert ours.load_from == listed.weights
    assert ours.test_dataloader.dataset.pipeline[1].scale == Config.fromfile(listed.config).test_pipeline[1].scale
