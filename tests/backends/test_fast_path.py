import copy
from types import SimpleNamespace

import pytest
import torch
from mmengine.model import convert_sync_batchnorm
from torch import nn
from torch.testing import assert_close

from dsanet_mmdet.backends import apply_fast_path, cache_weights, compile_network
from dsanet_mmdet.backends.cpu.onednn_faults import is_thin
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models import ConfRetinaHead
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runtime import devices
from dsanet_mmdet.training.loops import step_with_accumulation
from dsanet_mmdet.training.optimizer import ScalingOptimWrapper
from tests.helpers import (
    activate_parts,
    build,
    compute_total_loss,
    load_stock_config,
    make_batch,
    run_python,
    shrink_model,
)


def build_detector(name='dsanet-conf_spa-r50_fpn_1x_coco', **backbone):
    cfg = shrink_model((load_stock_config(name) if name.endswith('.py') else load_config(name)).model)
    cfg.backbone.update(backbone)
    model = activate_parts(build(cfg))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.3, 0.9)
    return model


def build_fast_detector(model, precision='fp32', device='cpu'):
    model = copy.deepcopy(model)
    apply_fast_path(model, precision, device)
    return model


@pytest.mark.parametrize(
    'backbone', [{}, dict(norm_eval=False), dict(name='dsanet_r50_fpn_1x_coco', deep_stem=True, avg_down=True)]
)
def test_fp32_losses_and_gradients_are_unchanged(device, backbone):
    plain = build_detector(**backbone).to(device).train()
    quick = build_fast_detector(plain, device=device)
    results = []
    for model in (quick, plain):
        loss = compute_total_loss(model, make_batch())
        results.append((loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])))
    assert_close(results[0][0], results[1][0])
    for gradient, expected in zip(results[0][1], results[1][1], strict=True):
        assert (gradient - expected).norm() <= 1e-3 * expected.norm() + 1e-4  # A key's bias has only noise.
    assert_close(quick.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    'name', ['dsanet-conf_spa-r50_fpn_1x_coco', 'gfl/gfl_r50_fpn_1x_coco.py', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py']
)
@pytest.mark.parametrize('chosen', ['bf16', pytest.param('fp16', marks=pytest.mark.gpu)])
def test_the_network_is_in_half_precision_and_the_rest_in_fp32(device, name, chosen):
    model = build_fast_detector(build_detector(name), chosen, device).to(device)
    model.test_cfg.get('rcnn', model.test_cfg).score_thr = 0
    convolutions, losses = set(), set()
    for layer_name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and not is_thin(layer):
            layer.register_forward_hook(
                lambda _, x, y: convolutions.add((y.dtype, y.is_contiguous(memory_format=torch.channels_last)))
            )
        elif '.loss_' in layer_name:
            layer.register_forward_hook(lambda _, x, y: losses.add((x[0].dtype, torch.is_autocast_enabled(device))))
    compute_total_loss(model, make_batch()).backward()
    actual = model.eval().test_step(make_batch())[0].pred_instances
    assert convolutions == {(devices.DTYPES[chosen], True)}
    assert losses == {(torch.float32, False)}
    assert (actual.bboxes.dtype, actual.scores.dtype) == (torch.float32, torch.float32)
    assert not torch.equal(actual.bboxes, actual.bboxes.bfloat16().float())


def test_the_parameter_order_and_the_seeded_initial_weights_are_unchanged():
    """Optimizer state is stored by position, and mmengine's initialisers match layers by class name."""
    models = [plain := build_detector('dsanet_r50_fpn_1x_coco', zero_init_residual=True), build_fast_detector(plain)]
    for model in models:
        model.to(memory_format=torch.channels_last)
        torch.manual_seed(0)
        model.init_weights()
    assert [name for name, _ in plain.named_parameters()] == [name for name, _ in models[1].named_parameters()]
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_hook_on_a_convolution_survives():
    plain, calls = build_detector().eval(), []
    plain.backbone.conv1.register_forward_hook(lambda *_: calls.append(1))
    build_fast_detector(plain)(torch.zeros(1, 3, 64, 64))
    assert calls == [1]


class ScaledScoreHead(ConfRetinaHead):
    def compute_scores(self, logits, factors, threshold):
        return super().compute_scores(logits, factors, threshold) / 2


class SwappedTowerHead(ConfRetinaHead):
    def run_towers(self, x):
        return super().run_towers(x)[::-1]


@pytest.mark.parametrize(('head_type', 'is_sparse'), [(ScaledScoreHead, True), (SwappedTowerHead, False)])
def test_a_subclass_keeps_the_fast_towers_unless_it_overrides_what_they_bypass(head_type, is_sparse):
    cfg = shrink_model(load_config('dsanet-conf_r50_fpn_1x_coco').model)
    cfg.bbox_head.type = head_type
    quick = build_fast_detector(plain := build(cfg))
    assert (quick.bbox_head.loss_runner is not None) == is_sparse
    assert_close(compute_total_loss(quick, make_batch()), compute_total_loss(plain, make_batch()))


def test_a_copy_uses_its_own_weights():
    model, x = build_fast_detector(build_detector(), 'bf16').eval(), torch.randn(1, 3, 64, 64)
    twin, before = copy.deepcopy(model), model(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(twin(x), before)


@torch.no_grad()
def test_folded_weights_are_kept_only_while_asked():
    model, x = build_fast_detector(build_detector()).eval(), torch.randn(1, 3, 64, 64)
    with cache_weights(model):
        before = model(x)[0][0]
        model.backbone.conv1.weight.data.mul_(2)
        with cache_weights(model):
            pass
        assert torch.equal(model(x)[0][0], before)
    assert not torch.equal(model(x)[0][0], before)


def test_converting_to_sync_bn_does_not_normalise_twice():
    plain, x = build_detector().eval(), torch.randn(1, 3, 64, 64)
    assert_close(convert_sync_batchnorm(build_fast_detector(plain)).eval()(x), plain(x), rtol=1e-3, atol=1e-4)


def test_a_batch_in_parts_takes_one_step_with_the_mean_gradient():
    weight = torch.zeros(1, requires_grad=True)
    wrapper = ScalingOptimWrapper(optimizer=torch.optim.SGD([weight], lr=1))

    def train_step(data, optim_wrapper):
        optim_wrapper.update_params(loss := ((weight - torch.tensor(data['data_samples'])) ** 2).mean() / 2)
        return {'loss': loss}

    losses = step_with_accumulation(
        SimpleNamespace(train_step=train_step), 2, {'data_samples': [1.0, 2.0, 6.0]}, wrapper
    )
    assert (weight.item(), wrapper.inner_count) == (pytest.approx(3), 1)
    assert losses['loss'].item() == pytest.approx(41 / 6)


def test_the_loss_scaler_skips_an_overflow(device):
    if device == 'cpu' and torch.cuda.is_available():
        pytest.skip('the scaler goes with the device that training would use')
    weight = torch.ones(1, device=device, requires_grad=True)
    wrapper = ScalingOptimWrapper(scales_loss=True, optimizer=torch.optim.SGD([weight], lr=0.5))
    wrapper.update_params(weight.half().float().sum())  # The first scale, 65536, is past fp16's range.
    assert weight.item() == 1
    wrapper.update_params(weight.half().float().sum())
    assert weight.item() == 0.5


def test_stock_optimizer_state_is_laid_out_like_our_weights():
    stock = nn.Conv2d(3, 4, 3, bias=False)
    stock_optimizer, gradient = torch.optim.SGD(stock.parameters(), lr=1, momentum=0.9), torch.randn(4, 3, 3, 3)
    stock.weight.grad = gradient.clone()
    stock_optimizer.step()
    ours = copy.deepcopy(stock).to(memory_format=torch.channels_last)
    wrapper = ScalingOptimWrapper(optimizer=torch.optim.SGD(ours.parameters(), lr=1, momentum=0.9))
    state = copy.deepcopy(stock_optimizer.state_dict())
    state['param_groups'][0]['fused'] = True
    wrapper.load_state_dict(state)
    ours.weight.grad = gradient.contiguous(memory_format=torch.channels_last)
    wrapper.step(), stock_optimizer.step()
    assert_close(ours.weight, stock.weight)


@pytest.mark.parametrize('training', [True, False])
def test_compiling_does_not_repeat_for_every_image_size(training):
    from torch._dynamo.testing import CompileCounter

    torch._dynamo.reset()
    model, counter = (
        build_fast_detector(build_detector('dsanet-conf_r50_fpn_1x_coco')).train(training),
        CompileCounter(),
    )
    plain = copy.deepcopy(model)
    compile_network(model, backend=counter)
    counts = []
    for size in [(160, 224), (256, 192), (288, 352), (192, 160), (416, 320), (352, 480)]:
        x = torch.randn(2, 3, *size)
        assert_close(model(x), plain(x), rtol=1e-3, atol=1e-3)
        counts.append(counter.frame_count)
    assert 0 < counts[-3] == counts[-1] <= counts[0] + 2  # Early sizes part dimensions that were equal by chance.


@pytest.mark.parametrize('height', [1, 5])
def test_a_strided_convolution_on_a_map_one_cell_wide_gets_its_true_gradient(height):
    plain, x = nn.Sequential(nn.Conv2d(64, 64, 3, stride=2, padding=1)), torch.randn(6, 64, height, 1)
    quick = build_fast_detector(plain)
    for _ in range(3):
        [torch.full((2**size,), 1e30) for size in range(8, 20)]  # What uninitialised memory will hold
        (gradient,) = torch.autograd.grad(torch.autocast('cpu', torch.bfloat16)(quick)(x).sum(), quick[0].weight)
        assert_close(gradient, torch.autograd.grad(plain(x).sum(), plain[0].weight)[0], rtol=0.05, atol=0.2)


def test_thin_strided_convolutions_do_not_corrupt_the_heap():
    run_python("""
import torch
from dsanet_mmdet.backends import apply_fast_path
for channels in (3, 8, 15, 16):
    conv, x = torch.nn.Conv2d(channels, 16, 1, 2), torch.randn(4, channels, 80, 80)
    apply_fast_path(conv, 'fp32', 'cpu')
    for _ in range(3):
        conv(x.to(memory_format=torch.channels_last).requires_grad_()).sum().backward()
    torch.testing.assert_close(conv.weight.grad[0, :, 0, 0], 3 * x[..., ::2, ::2].sum((0, 2, 3)), atol=0.1, rtol=0)
""").assert_success()


@pytest.mark.parametrize('place', ['backbone.conv1', 'bbox_head.retina_cls', 'bbox_head.retina_conf'])
def test_nan_is_not_taken_for_an_empty_image(device, place):
    model = build_fast_detector(build_detector(), device=device).to(device).eval()
    model.get_submodule(place).weight.data[0] = torch.nan
    with pytest.raises(UserError, match='not finite'), torch.no_grad():
        model.test_step(make_batch())


def test_the_head_gives_what_its_dense_levels_give(device):
    """A GPU packs the levels and folds weights in groups, and the CPU skips most of the box tower."""
    plain = build_detector().train()
    plain.test_cfg.score_thr = 0
    quick = build_fast_detector(plain, device=device).to(device)
    inputs, samples = plain.data_preprocessor(make_batch(), True).values()
    truths, metas = [sample.gt_instances for sample in samples], [sample.metainfo for sample in samples]
    expected = sum(plain.bbox_head.loss_by_feat(*plain(inputs, samples), truths, metas).values())
    (loss := compute_total_loss(quick, make_batch())).backward(), expected.backward()
    assert_close(loss.cpu(), expected)
    for entry, expected in zip(quick.parameters(), plain.parameters(), strict=True):
        if expected.requires_grad:
            assert (entry.grad.cpu() - expected.grad).norm() <= 1e-3 * expected.grad.norm() + 1e-4
    with torch.no_grad():
        actual = quick.eval().test_step(make_batch())[0].pred_instances
        head = plain.eval().bbox_head
        expected = head.predict_by_feat(*plain(inputs, samples), batch_img_metas=metas, rescale=True)[0]
    assert_close(actual.scores[:5].cpu(), expected.scores[:5])
    assert_close(actual.bboxes[0].cpu(), expected.bboxes[0], rtol=1e-3, atol=0.01)


@torch.no_grad()
def test_predicting_in_chunks_changes_no_result(monkeypatch):
    plain, sizes = build_detector().eval(), [(64, 96), (96, 64), (50, 70)]
    plain.test_cfg.score_thr = 0
    monkeypatch.setattr('dsanet_mmdet.backends.cpu.MAX_PIXELS_PER_CHUNK', 2 * 96 * 96)
    for actual, expected in zip(
        *(model.test_step(make_batch(sizes)) for model in (build_fast_detector(plain), plain)), strict=True
    ):
        assert_close(actual.pred_instances.scores[:5], expected.pred_instances.scores[:5])
