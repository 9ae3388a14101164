"""Each way to a convolution, against `conv2d` in float64."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmcv.cnn import ConvModule
from mmdet.models.backbones.resnet import Bottleneck
from torch import nn

from dsanet_mmdet.backends import apply_fast_path, cache_weights
from dsanet_mmdet.backends.cpu import onednn, winograd
from dsanet_mmdet.backends.cpu.sparse_tower import SparseTowerOutput

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
sides = st.integers(1, 13)


def assert_near(actual_tensors, expected_tensors, tolerance):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def compute_with_gradients(output, leaves):
    torch.manual_seed(1)
    return output, *torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output.dtype))


@pytest.mark.parametrize('dtype', TOLERANCES)
@given(st.integers(1, 3), sides, sides, st.booleans())
def test_winograd_gives_the_direct_values_and_gradients(dtype, images, height, width, channels_last):
    x, weight, bias = torch.randn(images, 24, height, width).to(dtype), torch.randn(40, 24, 3, 3), torch.randn(40)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    exact = [entry.double().requires_grad_() for entry in (x, weight, bias)]
    leaves = [entry.requires_grad_() for entry in (x, weight, bias)]
    expected = compute_with_gradients(F.conv2d(*exact, padding=1), exact)
    assert_near(compute_with_gradients(winograd.convolve_differentiably(*leaves), leaves), expected, TOLERANCES[dtype])


@pytest.mark.parametrize('mode', ['training', 'inference', 'cached'])
def test_winograd_with_a_folded_norm_equals_the_stock_block(monkeypatch, mode):
    plain, folded_inputs = nn.Sequential(Bottleneck(256, 64)).eval(), []
    for norm in (plain[0].norm1, plain[0].norm2, plain[0].norm3):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.3, 0.9)
    apply_fast_path(fast := copy.deepcopy(plain), 'fp32', 'cpu')
    convolve = winograd.convolve
    monkeypatch.setattr(winograd, 'convolve', lambda x, *args: folded_inputs.append(x.shape) or convolve(x, *args))
    assert fast[0].conv2.folded_norm is fast[0].norm2
    plain.double()
    with torch.set_grad_enabled(mode == 'training'), cache_weights(fast) if mode == 'cached' else nullcontext():
        for shape in [(3, 256, 70, 50), (1, 256, 33, 41)]:  # The first is split into chunks of images.
            x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
            expected, actual = [plain(x.double())], [fast(x)]
            assert_near(actual, expected, 2e-5)
            if mode == 'training':  # A ReLU whose input rounds to the other side of 0 changes the gradients.
                gradients = compute_with_gradients(actual[0], list(fast.parameters()))
                assert_near(gradients, compute_with_gradients(expected[0], list(plain.parameters())), 5e-3)
    assert len(folded_inputs) == (2 if onednn.supports_dtype(torch.float32) else 0)


@given(sides, st.integers(1, 40), st.integers(0, 3), st.integers(1, 60))
def test_a_sparse_tower_equals_the_dense_one(height, width, depth, count):
    tower, predictor = nn.Sequential(*(ConvModule(8, 8, 3, padding=1) for _ in range(depth))), nn.Conv2d(8, 4, 3, 1, 1)
    x, cells = torch.randn(2, 8, height, width, requires_grad=True), torch.randint(2 * height * width, (count,))
    leaves = [x, *tower.parameters(), *predictor.parameters()]
    expected = compute_with_gradients(predictor(tower(x)).permute(0, 2, 3, 1).flatten(0, 2)[cells], leaves)
    assert_near(
        compute_with_gradients(SparseTowerOutput(x, tower, predictor, 4).select_rows(cells), leaves), expected, 1e-4
    )


@pytest.mark.parametrize('layouts', [(0, 1), (1, 0), (0, 0)])
def test_a_fused_shortcut_takes_any_layout_in_bf16(layouts):
    formats = (torch.contiguous_format, torch.channels_last)
    x, shortcut = (torch.randn(2, 8, 6, 5).bfloat16().contiguous(memory_format=formats[entry]) for entry in layouts)
    conv = torch.nn.Conv2d(8, 8, 3, padding=1)
    expected = (conv(x.float()) + shortcut).relu()
    apply_fast_path(model := nn.Sequential(conv), 'bf16', 'cpu')
    with torch.no_grad(), torch.autocast('cpu', torch.bfloat16):
        actual = model[0](x, applies_relu=True, shortcut=shortcut)
    torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0.02)
