import shutil

import pytest
import torch
from mmengine.registry import MODELS, DefaultScope
from PIL import Image

from dsanet_mmdet.runs.config_files import load_config
from tests.helpers import read_metrics, read_weights, run_dsanet

# With 100 classes, from the layer shapes in the authors' code.
PARAMETERS = {
    18: (11_217_316, 11_304_356, 12_174_756, 11_825_316, 12_348_580),
    50: (23_693_476, 26_208_420, 51_357_860, 45_683_108, 54_134_436),
    101: (42_685_604, 47_428_772, 94_860_452, 89_185_700, 97_637_028),
}
HOSTS = {
    'spa-c_preact-r18': ['base', 'SE', 'SE+', 'SE++', 'A', 'B', 'C'],
    'spa-c_preact-r50': ['C'],
    'spa-a_vgg16': ['base', 'SE', 'A'],
    **{f'spa-c_{host}': ['base', 'SE', 'A', 'B', 'C'] for host in ('mobilenet-v2', 'resnext29', 'densenet')},
}
SMALL = ['spa-c_mobilenet-v2_cifar100', '--epochs', 1, '--batch-size', 6, '--precision', 'fp32']


def build_classifier(name, **options):
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        return MODELS.build(load_config(name, options).model)


@pytest.fixture
def directories(tmp_path):
    for split in ('train', 'test'):
        for colour in ('blue', 'green', 'red'):
            (tmp_path / split / colour).mkdir(parents=True)
            (tmp_path / split / colour / '._0.png').write_text('left by macOS')
            for index in range(2):
                Image.new('RGB', (40, 30 + index), colour).save(tmp_path / split / colour / f'{index}.png')
    return tmp_path


@pytest.mark.parametrize('depth', PARAMETERS)
def test_resnet_parameter_counts(depth):
    with torch.device('meta'):
        models = [
            build_classifier(f'{name}_preact-r{depth}_cifar100') for name in ('base', 'se', 'spa-a', 'spa-b', 'spa-c')
        ]
    assert tuple(sum(weight.numel() for weight in model.parameters()) for model in models) == PARAMETERS[depth]


@pytest.mark.parametrize(('host', 'variant'), [(host, variant) for host in HOSTS for variant in HOSTS[host]])
def test_every_host_and_gate_takes_a_step(host, variant):
    model = build_classifier(f'{host}_cifar100', **{'model.backbone.variant': variant})
    logits = model(torch.randn(2, 3, 32, 32))
    logits.logsumexp(1).sum().backward()
    assert logits.shape == (2, 100)
    assert all(weight.grad is not None for weight in model.parameters())


def test_densenets_gates_have_the_authors_hidden_widths():
    def hidden(variant):
        return (
            build_classifier('spa-c_densenet_cifar100', **{'model.backbone.variant': variant})
            .backbone.layers[1]
            .gate.squeeze.out_features
        )

    assert [hidden(variant) for variant in ('SE', 'A', 'B', 'C')] == [
        12 // 3,
        21 * 12 // 16,
        21 * 24 // 16,
        21 * 12 // 16,
    ]


def test_class_directories_train_and_test(directories):
    run_dsanet('train', *SMALL, '--data', directories, '--work-dir', directories / 'run').assert_success(
        'accuracy/top1'
    )
    run_dsanet(
        'test',
        SMALL[0],
        directories / 'run/epoch_1.pth',
        *SMALL[-2:],
        '--data',
        directories,
        '--work-dir',
        directories / 'out',
    ).assert_success()
    assert read_metrics(directories / 'out') == read_metrics(directories / 'run')
    run_dsanet('predict', directories / 'run/epoch_1.pth', directories, '--out', directories / 'out').assert_failure(
        'not a detector'
    )


def test_a_missing_directory_shifts_no_label(directories):
    from dsanet_mmdet.data.class_directories import ClassFolderDataset

    shutil.rmtree(directories / 'test/blue')
    dataset = ClassFolderDataset(
        str(directories / 'test'), metainfo=dict(classes=('blue', 'green', 'red')), test_mode=True
    )
    assert dataset.get_gt_labels().tolist() == [1, 1, 2, 2]


def test_wrong_data_is_refused_at_the_start(directories, scenes, tiny):
    run_dsanet('train', *SMALL, '--data', scenes).assert_failure('class directories')
    run_dsanet('train', tiny, '--data', directories).assert_failure('class directories')
    (directories / 'train/red/1.png').write_text('')
    run_dsanet('train', *SMALL, '--data', directories).assert_failure('red/1.png is unreadable')


@pytest.mark.parametrize('variant', ['C', 'journal'])
def test_an_imagenet_checkpoint_becomes_a_detectors_backbone(directories, tiny, scenes, variant):
    narrow = ['model.backbone.depth=18', 'model.backbone.base_channels=8', f'model.backbone.variant={variant}']
    flags = ['--epochs', 3, '--batch-size', 2, '--cfg-options', *narrow, 'model.head.in_channels=64']
    run_dsanet(
        'train', 'spa-r50_imagenet', '--data', directories, '--work-dir', directories / 'a', *flags
    ).assert_success()
    flags = [
        '--epochs',
        1,
        '--pretrained',
        directories / 'a/epoch_3.pth',
        '--cfg-options',
        *narrow,
        'model.backbone.frozen_stages=4',
    ]
    assert (
        'afresh'
        not in run_dsanet('train', tiny, '--data', scenes, '--work-dir', directories / 'b', *flags)
        .assert_success()
        .output
    )
    pretrained, detector = (
        {key: value for key, value in read_weights(directories / path).items() if key.startswith('backbone.')}
        for path in ('a/epoch_3.pth', 'b/epoch_1.pth')
    )
    torch.testing.assert_close(detector, pretrained, rtol=0, atol=0)
    assert any(value.any() for key, value in detector.items() if 'excite' in key)
