import pytest
import timm
import torch
from safetensors.torch import save_file

from dsanet_mmdet import Detector
from dsanet_mmdet.config.backbones import use_timm
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.timm_backbone import TimmBackbone
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.record import ModelRecord
from tests.helpers import build, compute_total_loss, make_batch, read_scalars, read_weights, run_dsanet


@pytest.mark.parametrize(
    'name', ['test_resnet', 'test_convnext', 'swin_tiny_patch4_window7_224', 'vit_small_patch14_dinov2.lvd142m']
)
def test_each_level_has_its_stride(name):
    with torch.device('meta'):
        backbone = TimmBackbone(name)
        maps = backbone(torch.empty(2, 3, 256, 320))
    widths = zip(backbone.out_channels, (8, 16, 32), strict=True)
    assert [entry.shape for entry in maps] == [(2, width, 256 // stride, 320 // stride) for width, stride in widths]


@pytest.mark.parametrize('config', ['dsanet_r50_fpn_1x_coco', 'faster-rcnn-dsa_spa-r50_fpn_1x_coco'])
def test_the_neck_and_the_normalisation_fit_themselves(config):
    use_timm(cfg := load_config(config), 'timm/test_vit')
    assert cfg.model.backbone.init_cfg.checkpoint == 'hf://timm/test_vit.r160_in1k'
    assert cfg.model.data_preprocessor.mean == [255 * value for value in timm.get_pretrained_cfg('test_vit').mean]
    assert compute_total_loss(build(cfg.model), make_batch()).isfinite()


@pytest.mark.parametrize(
    ('name', 'message'),
    [('resnet18', 'timm/NAME'), ('timm/resnet81', 'nearest name'), ('timm/resnet18.no', 'resnet18')],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(UserError, match=message):
        use_timm(load_config('dsanet_r50_fpn_1x_coco'), name)


@pytest.mark.parametrize('name', ['hf-hub:someone/model', 'local-dir:..', '../x'])
def test_a_stored_name_cannot_point_elsewhere(name):
    record = ModelRecord((), (), 'mmdet', dict(type='TimmBackbone', model_name=name), None)
    with pytest.raises(UserError, match='could run code'):
        record.validate_settings('model.pth')


def test_it_starts_from_its_weights_and_resumes_and_predicts(tiny, scenes, tmp_path):
    save_file(pretrained := timm.create_model('test_resnet').state_dict(), tmp_path / 'w.safetensors')
    flags = ['--backbone', 'timm/test_resnet.r160_in1k', '--pretrained', tmp_path / 'w.safetensors', '--epochs', 1]
    slow = ['--cfg-options', 'optim_wrapper.optimizer.lr=1e-6']
    run_dsanet('train', tiny, '--data', scenes, '--work-dir', tmp_path / 'run', *flags, *slow).assert_success()
    trained = read_weights(tmp_path / 'run/epoch_1.pth')['backbone.model.layer2.0.conv1.weight']
    torch.testing.assert_close(trained, pretrained['layer2.0.conv1.weight'], atol=1e-4, rtol=0)
    (tmp_path / 'w.safetensors').unlink()
    run_dsanet('train', '--resume', tmp_path / 'run', '--epochs', 2).assert_success()
    assert len(read_scalars(tmp_path / 'run', 'loss')) == 6
    assert len(Detector(tmp_path / 'run', score_thr=0)(scenes / 'val2017/0001.png'))
