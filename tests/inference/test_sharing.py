import shutil

import huggingface_hub
import pytest
import torch

from dsanet_mmdet import Detector
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.sharing import render_model_card
from dsanet_mmdet.inference.trained_model import TrainedModel
from tests.helpers import read_metrics, read_weights, run_dsanet


@pytest.fixture(scope='module')
def shared(checkpoint, tmp_path_factory):
    run_dsanet(
        'export', checkpoint, '--out', directory := tmp_path_factory.mktemp('shared') / 'shapes-v1.0'
    ).assert_success()
    return directory


def test_a_shared_directory_predicts_tests_and_tunes_like_its_run(shared, detector, photos, demo_run, tmp_path):
    assert Detector(shared, precision='fp32')(photos[0]).to_records() == detector(photos[0]).to_records()
    data = ['--data', demo_run / 'scenes', '--precision', 'fp32']
    run_dsanet('test', shared, *data, '--batch-size', 16, '--work-dir', tmp_path / 'test').assert_success()
    assert read_metrics(tmp_path / 'test')['coco/bbox_mAP'] == read_metrics(demo_run)['coco/bbox_mAP']
    options = [
        '--cfg-options',
        f'load_from={shared}',
        'optim_wrapper.optimizer.lr=0',
        'train_dataloader.dataset.indices=8',
    ]
    run_dsanet(
        'train', 'dsanet-conf_spa-r18_fpn_demo', *data, '--epochs', 1, '--work-dir', tmp_path, *options
    ).assert_success()
    name = 'bbox_head.retina_cls.weight'
    assert torch.equal(read_weights(tmp_path / 'epoch_1.pth')[name], read_weights(demo_run / 'epoch_3.pth')[name])


def test_it_comes_from_the_hub(shared, detector, monkeypatch):
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', lambda repository, file, revision: shared / file)
    assert Detector('hf://me/shapes').class_thresholds == detector.class_thresholds


def test_the_card_has_the_data_and_figures_and_no_path(shared, demo_run):
    card = huggingface_hub.ModelCard.load(shared / 'README.md')
    assert card.data.pipeline_tag == 'object-detection'
    assert '640 images' in card.text
    assert f'| coco/bbox_mAP | {read_metrics(demo_run)["coco/bbox_mAP"]:.3f} |' in card.text
    assert not any(bytes(demo_run.parent) in path.read_bytes() for path in shared.rglob('*') if path.is_file())
    trained = TrainedModel(str(shared))
    trained.metadata.classes[0] = '<b>![](x)|\n# y'
    assert '| &#60;b&#62;&#33;&#91;&#93;(x)&#124; &#35; y |' in render_model_card(trained, {})


def test_the_users_files_stay_and_a_lost_record_is_named(shared, checkpoint, tmp_path):
    (directory := shutil.copytree(shared, tmp_path / 'copy')).joinpath('README.md').write_text('mine')
    run_dsanet('export', checkpoint, '--out', directory, '--image-size', 96).assert_success()
    assert (directory / 'README.md').read_text() == 'mine'
    assert TrainedModel(str(directory)).metadata.steps[0]['scale'] == (96, 96)
    (directory / 'dsanet.json').write_text('{"dsanet": ')
    run_dsanet('export', checkpoint, '--out', directory).assert_failure('did not write it')
    with pytest.raises(UserError, match=r'dsanet\.json is missing or damaged'):
        Detector(directory)
