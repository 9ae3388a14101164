import copy

import pytest
import torch
from mmengine.runner.checkpoint import load_state_dict
from torch.testing import assert_close

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.layers.attention import SelfAttention
from dsanet_mmdet.layers.gates import PyramidGate
from dsanet_mmdet.runs.config_files import load_config
from tests.helpers import activate_parts, build, compute_total_loss, load_stock_config, make_batch, shrink_model

TWO_TOWERS = {
    'retina': 'retinanet/retinanet_r50_fpn_1x_coco.py',
    'fcos': 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    'atss': 'atss/atss_r50_fpn_1x_coco.py',
    'gfl': 'gfl/gfl_r50_fpn_1x_coco.py',
    'fsaf': 'fsaf/fsaf_r50_fpn_1x_coco.py',
}


def build_with_attention(name, detector='DSANet', **options):
    model = shrink_model(load_stock_config(name).model)
    model.neck = dict(type='DSANeck', fpn=model.neck, **options)
    model.type = detector or model.type
    return build(model)


@pytest.mark.parametrize('head', TWO_TOWERS)
def test_each_tower_gets_its_own_features(head):
    model = copy.deepcopy(activate_parts(build_with_attention(TWO_TOWERS[head]))).eval()
    features = model.extract_feat(torch.randn(2, 3, 96, 128))
    class_maps, box_maps = model.bbox_head(features)[:2]
    assert_close(class_maps, model.bbox_head([level.cls for level in features])[0])
    assert_close(box_maps, model.bbox_head([level.reg for level in features])[1])
    assert features[0].cls is features[0].reg
    assert not any(torch.equal(level.cls, level.reg) for level in features[1:])

    compute_total_loss(model.train(), make_batch()).backward()
    assert all(parameter.grad is not None for parameter in model.neck.parameters())
    assert len(model.eval().test_step(make_batch())) == 2


@pytest.mark.parametrize('load', [load_state_dict, lambda model, state: model.load_state_dict(state, strict=False)])
@pytest.mark.parametrize(
    ('name', 'options'),
    [(TWO_TOWERS['retina'], {}), ('faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', dict(detector=None, decoupled=False))],
)
def test_stock_weights_give_the_same_detections(name, options, load):
    stock, ours = (
        build(shrink_model(load_stock_config(name).model)).eval(),
        build_with_attention(name, **options).eval(),
    )
    for model in (stock, ours):
        model.test_cfg.get('rcnn', model.test_cfg).score_thr = 0
    load(ours, stock.state_dict())
    with torch.no_grad():
        for actual, expected in zip(ours.test_step(make_batch()), stock.test_step(make_batch()), strict=True):
            assert len(expected.pred_instances) > 0
            assert_close(dict(actual.pred_instances.items()), dict(expected.pred_instances.items()), rtol=0, atol=0)


@pytest.mark.parametrize('name', [TWO_TOWERS['retina'], 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'])
def test_a_decoupled_neck_in_another_detector_is_explained(name):
    with pytest.raises(UserError, match='decoupled=False'):
        compute_total_loss(build_with_attention(name, detector=None), make_batch())


def test_a_head_without_towers_is_refused():
    model = shrink_model(load_config('dsanet_r50_fpn_1x_coco').model)
    model.bbox_head.stacked_convs = 0
    with pytest.raises(UserError, match='no `cls_convs` tower'):
        build(model)


@pytest.mark.parametrize(
    ('levels', 'decoupled', 'count'), [(None, True, 8), (None, False, 4), ([0, 3], True, 4), ([], True, 0)]
)
def test_any_choice_of_levels(levels, decoupled, count):
    model = build_with_attention(TWO_TOWERS['retina'], levels=levels, decoupled=decoupled)
    assert sum(isinstance(module, SelfAttention) for module in model.modules()) == count
    assert compute_total_loss(model, make_batch()).isfinite()


def test_levels_named_as_in_the_paper_are_explained():
    with pytest.raises(UserError, match=r'from 0 \(the finest\) to 4'):
        build_with_attention(TWO_TOWERS['retina'], levels=[4, 5, 6, 7])


@pytest.mark.parametrize('mode', ['loss', 'predict', 'tensor'])
def test_every_global_layer_leaves_the_padding_out(mode):
    model = activate_parts(build(shrink_model(load_config('dsanet-conf_spa-r50_fpn_1x_coco').model))).eval()
    checked = []

    def compare(layer, inputs, output):
        def crop_to_extent(x):  # The second image is 90×150, in a batch of 256×256.
            stride = 256 // x.shape[-1]
            return x[1:, :, : -(-96 // stride), : -(-160 // stride)]

        assert_close(crop_to_extent(output), layer.forward(*map(crop_to_extent, inputs[:-1])), rtol=1e-4, atol=1e-4)
        checked.append(layer)

    for layer in model.modules():
        if isinstance(layer, SelfAttention | PyramidGate):
            layer.register_forward_hook(compare)
    model(**model.data_preprocessor(make_batch([(256, 256), (90, 150)])), mode=mode)
    assert len(checked) == 8 + 8
