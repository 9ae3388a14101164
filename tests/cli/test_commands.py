import json
import pickle
import shutil
import sys
from pathlib import Path

import mmdet
import pytest
from PIL import Image

from dsanet_mmdet.cli.options import parse_overrides
from tests.helpers import (
    ROOT,
    read_metrics,
    read_scalars,
    read_weights,
    run,
    run_dsanet,
    write_hook_config,
    write_tiny_config,
)

SNIPPET = """
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['dsanet_mmdet'])
model = dict(
    type='DSANet',
    backbone=dict(type='SPAResNet', variant='C', base_channels=8, init_cfg=None),
    neck=dict(_delete_=True, type='DSANeck', fpn=_base_.model.neck, decoupled=True),
    bbox_head=dict(type='ConfRetinaHead', alpha=0.5))
"""


def test_testing_repeats_the_runs_last_evaluation(finished_run, tiny, scenes, tmp_path):
    command = [sys.executable, ROOT / 'tools/test.py', tiny, finished_run / 'epoch_3.pth', '--data', scenes]
    outcome = run(*command, '--work-dir', tmp_path, '--out', tmp_path / 'out.pkl', '--show-dir', 'shown')
    assert 'warning' not in outcome.assert_success('coco/bbox_mAP: ').output.lower()
    assert read_metrics(tmp_path) == read_metrics(finished_run)
    assert len(read_metrics(tmp_path)) == 12
    assert len(pickle.loads((tmp_path / 'out.pkl').read_bytes())) == len(list(tmp_path.glob('*/shown/*.png'))) == 5


def test_a_run_directory_is_enough_to_test_its_best_epoch(demo_run, tmp_path):
    directory = shutil.copytree(demo_run, tmp_path / 'moved')
    shutil.copy(directory / 'epoch_3.pth', directory / 'other_epoch_99.pth')
    best = next(directory.glob('best_*.pth'))
    run_dsanet('test', directory, '--work-dir', tmp_path / 'plain').assert_success(
        f'Testing {best}', str(directory / 'scenes')
    )
    assert read_metrics(tmp_path / 'plain')['coco/bbox_mAP'] == max(read_scalars(directory, 'coco/bbox_mAP'))
    run_dsanet(
        'test', next(directory.glob('*.py')), '--tta', best, '--work-dir', tmp_path / 'mirrored'
    ).assert_success()
    plain, mirrored = (read_metrics(tmp_path / name)['coco/bbox_mAP_50'] for name in ('plain', 'mirrored'))
    assert plain != mirrored == pytest.approx(plain, abs=0.1)


def test_two_validation_sets_in_a_config_are_scored_together(demo_run, tmp_path):
    files = [f'{demo_run}/scenes/annotations/instances_{name}2017.json' for name in ('train', 'val')]
    (tmp_path / 'two.py').write_text(f"""
_base_ = {str(next(demo_run.glob('*.py')))!r}
val = _base_.test_dataloader.dataset
other = dict(val, ann_file={files[0]!r}, data_prefix=dict(img='{demo_run}/scenes/train2017'), indices=96)
test_dataloader = dict(dataset=dict(_delete_=True, type='ConcatDataset', datasets=[other, val]))""")
    run_dsanet('test', tmp_path / 'two.py', demo_run, '--work-dir', tmp_path).assert_success()
    assert read_metrics(tmp_path)['coco/bbox_mAP_50'] == pytest.approx(
        read_metrics(demo_run)['coco/bbox_mAP_50'], abs=0.1
    )


def test_a_split_that_was_made_stays_with_the_run_and_its_tests(tiny, scenes, tmp_path):
    labels = scenes / 'annotations/instances_train2017.json'
    run_dsanet('train', tiny, '--data', labels, '--work-dir', tmp_path / 'old', '--epochs', 1).assert_success(
        'of its 12 images'
    )
    run = (tmp_path / 'old').rename(tmp_path / 'run')
    held_out = len(json.loads(next(run.glob('data/val_*.json')).read_text())['images'])
    for data in ([], ['--data', labels]):
        run_dsanet('test', run, *data).assert_success(f'[{held_out}/{held_out}]')


def test_an_edited_batch_size_is_used(scenes, tmp_path):
    run_dsanet('config', 'dsanet-conf_spa-r18_fpn_demo', '--out', path := tmp_path / 'mine.py').assert_success()
    path.write_text(path.read_text().replace("batch_size='auto'", 'batch_size=6'))
    run_dsanet('train', path, '--data', scenes, '--epochs', 1).assert_success('global batch of 6 ')


def test_a_plugins_own_import_error_is_shown(tmp_path):
    config = write_hook_config(tmp_path / 'mine.py', '    import absent_library')
    run_dsanet('train', config).assert_failure("No module named 'absent_library'")


def test_a_roboflow_export_trains_as_the_same_data_in_cocos_layout(finished_run, tiny, scenes, tmp_path):
    for ours, reference in (('train2017', 'train'), ('val2017', 'valid')):
        document = json.loads((scenes / f'annotations/instances_{ours}.json').read_text())
        document['categories'].insert(0, {'id': 0, 'name': 'square', 'supercategory': 'none'})
        for record in document['annotations']:
            record['id'] -= 1
        directory = shutil.copytree(scenes / ours, tmp_path / "my 'données'" / reference)
        (directory / '_annotations.coco.json').write_text(json.dumps(document))
    run_dsanet('train', tiny, '--data', tmp_path / "my 'données'", '--work-dir', tmp_path / 'run').assert_success(
        'unused parent'
    )
    assert read_scalars(tmp_path / 'run', 'loss') == read_scalars(finished_run, 'loss')
    assert read_metrics(tmp_path / 'run') == read_metrics(finished_run)


@pytest.mark.parametrize('extra', [[], ['--auto-scale-lr']])
def test_batch_size_sets_the_learning_rate_once(finished_run, tiny, scenes, tmp_path, extra):
    run_dsanet(
        'train', tiny, '--data', scenes, '--work-dir', tmp_path, '--batch-size', 16, '--epochs', 1, '--amp', *extra
    ).assert_success()
    assert read_scalars(tmp_path, 'lr') == [pytest.approx(2 * 3e-3)]  # AdamW's follows the root of 16 / 4.


def build_stock_options(scenes, classes='(triangle,circle,square)'):
    options = [f'val_evaluator.ann_file={scenes}/annotations/instances_val2017.json']
    for loop in ('train', 'val'):
        options += [f'{loop}_dataloader.dataset.data_root={scenes}']
    return [*options, f'train_dataloader.dataset.metainfo.classes={classes}']


def test_the_snippet_trains_and_resumes_under_mmdets_own_script(scenes, tmp_path):
    (tmp_path / 'snippet.py').write_text(SNIPPET)
    options = [
        *build_stock_options(scenes, '(circle,square,triangle)'),
        'val_dataloader.dataset.metainfo.classes=(circle,square,triangle)',
        *('model.neck.fpn.in_channels=[32,64,128,256]', 'model.bbox_head.num_classes=3'),
        *('train_dataloader.dataset.pipeline.2.scale=(64,64)', 'val_dataloader.dataset.pipeline.1.scale=(64,64)'),
        *('train_dataloader.batch_size=6', 'optim_wrapper.optimizer.lr=1e-5'),
    ]
    script = [sys.executable, Path(mmdet.__file__).parent / '.mim/tools/train.py', tmp_path / 'snippet.py']
    for epochs in (1, 2):
        flags = ['--work-dir', tmp_path, '--resume', '--cfg-options', *options, f'train_cfg.max_epochs={epochs}']
        run(*script, *flags).assert_success('loss_conf', f'Epoch(val) [{epochs}]')
    assert len(read_scalars(tmp_path, 'loss')) == 2
    # Our command takes over a run that mmdet's script began.
    run_dsanet('train', tmp_path / 'snippet.py', *flags, 'train_cfg.max_epochs=3').assert_success('resumed epoch: 2')
    assert read_weights(tmp_path / 'epoch_3.pth')['neck.attention.1.cls.gamma'] != 0


def test_without_data_flags_the_class_count_must_fit(tiny, scenes):
    run_dsanet('train', tiny, '--cfg-options', *build_stock_options(scenes)).assert_failure(
        'num_classes=80', 'Set num_classes=3'
    )


def test_amp_optim_wrapper_in_a_config_works_on_the_cpu(scenes, tmp_path):
    config = write_tiny_config(
        tmp_path / 'amp.py', "optim_wrapper = dict(type='AmpOptimWrapper', loss_scale='dynamic')"
    )
    run_dsanet('train', config, '--data', scenes, '--epochs', 1, '--precision', 'bf16').assert_success('in bf16')


@pytest.mark.parametrize(
    ('argv', 'expected'),
    [
        ('train dsanet_r50_fpn_1x_coco', ['images.cocodataset.org/zips/train2017.zip', 'data/coco', '--data DIR']),
        ('train dsanet_r50_fpn_1x', ['nearest name is dsanet_r50_fpn_1x_coco']),
        ('train TINY --data nowhere', ['does not exist', 'data.yaml']),
        ('train TINY --train-ann a.json', ['go together']),
        ('train TINY --cfg-options model.neck.decopled=False', ['model cannot be built', 'decopled']),
        ('train TINY --cfg-options model.type=RetinaNet --data SCENES', ['decoupled=False']),
        ('train TINY --cfg-options train_dataloader.dataset.pipeline.0.type=Lod --data SCENES', ['Lod is not in']),
        ('train TINY --cfg-options val_dataloader.dataset.pipeline.0.type=Lod --data SCENES', ['Lod is not in']),
        ('train TINY --cfg-options lr', ['KEY=VALUE']),
        ('train TINY --image-size 640,480', ['such as 640x480']),
        ('train TINY --cfg-options image_scale=(96,96)', ['--image-size']),
        ('train TINY --cfg-options data_root=elsewhere', ['does nothing', '--data']),
        ('test TINY a.pth --cfg-options test_pipeline.1.scale=(96,96)', ['test_pipeline is only a variable']),
        ('test TINY SCENES', ['is a directory']),
        ('test SCENES', ['a directory without a run']),
        ('train --resume', ['--resume RUN']),
        ('train TINY --epochs 0', ['1 or more']),
        ('train TINY --launcher pytorch', ['dist_train.sh']),
        ('test TINY missing.pth', ['missing.pth does not exist']),
        ('test TINY TINY', ['not a checkpoint']),
        ('check-data', ['--data DIR']),
        ('config dsanet_r50_fpn_1x_coco --out TINY', ['exists already']),
    ],
)
def test_a_mistake_gives_one_message(tiny, scenes, argv, expected):
    run_dsanet(*({'TINY': tiny, 'SCENES': scenes}.get(word, word) for word in argv.split())).assert_failure(*expected)


def test_check_data(scenes, tmp_path):
    outcome = run_dsanet('check-data', '--data', scenes, '--deep', '--sheet', tmp_path / 'sheet.jpg')
    outcome.assert_success('12 images', 'No image is in both splits', "an anchor's cell at 320x256", 'with 54 epochs')
    run_dsanet('check-data', scenes, '--config', 'dsanet_r50_fpn_1x_coco').assert_success(
        'too small for any anchor at 1000x600'
    )
    annotations = json.loads((scenes / 'annotations/instances_train2017.json').read_text())['annotations']
    circles = [record['image_id'] for record in annotations if record['category_id'] == 1]
    row = next(line for line in outcome.output.splitlines() if line.startswith('circle'))
    assert row.split()[1:3] == [str(len(set(circles))), str(len(circles))]
    assert Image.open(tmp_path / 'sheet.jpg').width > 1000


def test_check_data_takes_the_anchors_of_a_config_with_several_datasets(scenes, tmp_path):
    several = "dict(_delete_=True, type='ConcatDataset', datasets=[_base_.train_dataloader.dataset] * 2)"
    base = str(ROOT / 'configs/dsanet_r50_fpn_1x_coco.py')
    (tmp_path / 'two.py').write_text(f'_base_ = {base!r}\ntrain_dataloader = dict(dataset={several})')
    run_dsanet('check-data', scenes, '--config', tmp_path / 'two.py').assert_success('too small for any anchor')


def test_config_lists_and_doctor_reports():
    run_dsanet('config').assert_success('dsanet-conf_r18_fpn_finetune\n')
    run_dsanet('doctor').assert_success('torch ', 'device ', 'precision ', 'ops ')


def test_the_demo_learns(demo_run):
    assert read_metrics(demo_run)['coco/bbox_mAP_50'] > 0.5
    assert (demo_run / 'detections.png').is_file()


def test_testing_writes_a_results_file_also_without_ground_truth(finished_run, tiny, scenes, tmp_path):
    document = json.loads((scenes / 'annotations/instances_val2017.json').read_text())
    del document['annotations']
    (tmp_path / 'image_info.json').write_text(json.dumps(document))
    command = ['test', tiny, finished_run / 'epoch_3.pth', '--val-images', scenes / 'val2017', '--val-ann']
    run_dsanet(*command, tmp_path / 'image_info.json', '--work-dir', tmp_path / 'a').assert_success('no AP to report')
    run_dsanet(*command, scenes / 'annotations/instances_val2017.json', '--work-dir', tmp_path / 'b').assert_success()
    without, with_truth = (json.loads((tmp_path / name / 'results.bbox.json').read_text()) for name in 'ab')
    assert without == with_truth
    assert without[0].keys() == {'image_id', 'category_id', 'bbox', 'score'}


def test_overrides_keep_the_spaces_in_names():
    assert parse_overrides(['a=my data/x', 'b=[red cell, 1]']) == {'a': 'my data/x', 'b': ['red cell', 1]}
