import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dsanet_mmdet.layers import attention_kernel
from dsanet_mmdet.layers.attention import SelfAttention, SpatialGate
from dsanet_mmdet.layers.padding import Extents
from tests.helpers import activate_parts


def compute_reference(module, x):
    query, key, value = (F.conv2d(x, c.weight, c.bias).flatten(2) for c in (module.query, module.key, module.value))
    weights = torch.softmax(torch.einsum('bcm,bcn->bmn', query, key) / x.shape[1] ** 0.5, dim=2)
    return x + module.gamma * torch.einsum('bmn,bcn->bcm', weights, value).reshape(x.shape)


def compute_outputs_and_gradients(function, module, x):
    y = function(x)
    return y, torch.autograd.grad(
        y.float().sin().sum() if y.dtype != torch.double else y.sin().sum(), [x, *module.parameters()]
    )


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.operators = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.__name__)
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


@given(st.integers(1, 3), st.sampled_from([8, 20, 32]), st.integers(1, 24), st.integers(1, 24))
def test_equals_the_formula(batch, channels, height, width):
    module = activate_parts(SelfAttention(channels)).double()
    x = torch.randn(batch, channels, height, width, dtype=torch.double, requires_grad=True)
    assert_close(
        compute_outputs_and_gradients(module, module, x),
        compute_outputs_and_gradients(lambda x: compute_reference(module, x), module, x),
    )


@pytest.mark.parametrize(('dtype', 'tolerance'), [(torch.float32, 1e-4), (torch.bfloat16, 0.03), (torch.float16, 0.01)])
def test_equals_the_formula_in_each_precision(device, dtype, tolerance):
    module = activate_parts(SelfAttention(64)).to(device)
    x = torch.randn(2, 64, 19, 23, device=device, requires_grad=True)
    mixed = torch.autocast(device, dtype, enabled=dtype != torch.float32)(module)
    y, gradients = compute_outputs_and_gradients(mixed, module, x)
    expected, expected_gradients = compute_outputs_and_gradients(lambda x: compute_reference(module, x), module, x)
    assert (y - expected).norm() < tolerance * (expected - x).norm()
    assert (gradients[0] - expected_gradients[0]).norm() < tolerance * expected_gradients[0].norm()


@pytest.mark.parametrize('zero_value', [False, True])
def test_only_a_zero_value_lets_the_weights_learn_from_the_identity(zero_value):
    module, x = SelfAttention(16, gamma=float(zero_value), zero_value=zero_value), torch.randn(1, 16, 3, 5)
    assert module.starts_as_identity and torch.equal(module(x), x)
    module(x).square().sum().backward()
    assert bool(module.value.weight.grad.any()) == zero_value


@pytest.mark.parametrize('growth', [1, 1000])
def test_cosine_scores_do_not_grow_with_the_features(growth):
    module, x = SelfAttention(32, gamma=1, cosine_scale=8).double(), torch.randn(2, 32, 5, 7, dtype=torch.double)
    query, key = module.query(x).flatten(2), module.key(x).flatten(2)
    weights = (8 * F.cosine_similarity(query[..., None], key[:, :, None], dim=1)).softmax(2)
    x = growth * x
    assert_close(module(x), x + (module.value(x).flatten(2) @ weights.mT).reshape(x.shape))
    assert_close(module.compute_query_weights(x, 1, 2), weights[:, 9].reshape(2, 5, 7).float())


def test_starts_as_the_identity_with_the_papers_size():
    module, x = SelfAttention(256), torch.randn(1, 256, 3, 5)
    assert torch.equal(module(x), x)
    assert sum(parameter.numel() for parameter in module.parameters()) == 82_241


@pytest.mark.parametrize('padded', [False, True])
def test_memory_is_linear_in_the_positions(device, padded):
    def measure_largest_tensor(side):
        x = torch.randn(1, 64, side, side, device=device, requires_grad=True)
        extents = Extents(torch.tensor([[side - 3, side]], device=device), (side, side)) if padded else None
        with Spy() as spy:
            SelfAttention(64).to(device)(x, extents).sum().backward()
        return spy.largest

    assert measure_largest_tensor(64) <= 4.1 * measure_largest_tensor(32)


@pytest.mark.gpu
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_cuda_runs_the_memory_efficient_kernel(dtype):
    x = torch.randn(2, 256, 13, 19, device='cuda', dtype=dtype)
    with Spy() as spy:
        SelfAttention(256).to(x)(x, Extents(torch.tensor([[13, 19], [7, 9]], device='cuda'), (13, 19)))
    assert any('efficient_attention' in name for name in spy.operators)


def test_each_image_is_treated_as_if_alone(device):
    module, x = activate_parts(SelfAttention(64)).to(device), torch.randn(2, 64, 6, 8, device=device)
    y = module(x, Extents(torch.tensor([[96, 64], [32, 128]], device=device), (96, 128)))
    assert_close(y[:1, :, :, :4], module(x[:1, :, :, :4]))
    assert_close(y[1:, :, :2], module(x[1:, :, :2]))
    assert torch.equal(y[1, :, 2:], x[1, :, 2:])


@given(st.integers(1, 60), st.integers(0, 60), st.integers(2, 7))
def test_extents_are_the_sizes_that_strided_layers_give(blocks, extra_blocks, level):
    own, canvas = 32 * blocks, 32 * (blocks + extra_blocks)
    alone, together = torch.zeros(1, 1, own, 1), torch.zeros(1, 1, canvas, 1)
    for _ in range(level):
        alone, together = (F.max_pool2d(x, 3, 2, 1) for x in (alone, together))
    assert Extents(torch.tensor([[own, 1]]), (canvas, 1)).get_size_tensor(together).tolist() == [[alone.shape[2], 1]]


@pytest.mark.parametrize('kernel_size', [1, 3])
@pytest.mark.parametrize('size', [(8, 10), (7, 13), (1, 2)])
def test_strided_attention_is_upsampled_to_the_inputs_size(kernel_size, size):
    module, x = activate_parts(SelfAttention(16, stride=2, kernel_size=kernel_size)), torch.randn(2, 16, *size)
    query, key, value = (
        F.conv2d(x, conv.weight, conv.bias, 2, kernel_size // 2) for conv in (module.query, module.key, module.value)
    )
    attended = value.flatten(2) @ (query.flatten(2).mT @ key.flatten(2) / 4).softmax(2).mT
    assert_close(module(x), x + module.gamma * F.interpolate(attended.view_as(value), size))


def test_a_constant_gamma_is_not_a_parameter():
    module, x = SelfAttention(16, gamma=1, learn_gamma=False), torch.randn(1, 16, 3, 4)
    assert 'gamma' not in module.state_dict()
    assert not module.starts_as_identity
    assert_close(module(x), compute_reference(module, x))


def test_the_spatial_gate_equals_the_formula_on_each_images_area():
    gate, x = SpatialGate(16), torch.randn(1, 16, 9, 12)
    area = x[..., :8]
    summary = torch.stack([area.mean(1), area.max(1).values], dim=1)
    assert sum(parameter.numel() for parameter in gate.parameters()) == 2 * 7 * 7
    assert_close(
        gate(x, Extents(torch.tensor([[9, 8]]), (9, 12)))[..., :8],
        area * F.conv2d(summary, gate.conv.weight, padding=3).sigmoid(),
    )


def test_one_querys_weights_are_its_row_of_the_matrix():
    module, x = SelfAttention(16), torch.randn(1, 16, 5, 7)
    matrix = (module.query(x).flatten(2).mT @ module.key(x).flatten(2) / 4).softmax(2)
    assert_close(module.compute_query_weights(x, 3, 2).flatten(1), matrix[:, 3 * 7 + 2])


def test_the_question_to_cudas_kernel_is_well_formed(monkeypatch):
    """Takes the CUDA branch with CPU tensors, which the kernel declines."""
    module, x = activate_parts(SelfAttention(64)), torch.randn(2, 64, 3, 4)
    extents = Extents(torch.tensor([[3, 4], [2, 2]]), (3, 4))
    expected = module(x, extents)
    monkeypatch.setattr(torch.Tensor, 'is_cuda', True)
    assert_close(module(x, extents), expected)
    monkeypatch.setattr(attention_kernel, 'can_use_efficient_attention', lambda params: True)
    monkeypatch.setattr(attention_kernel, 'sdpa_kernel', lambda backend: contextlib.nullcontext())
    assert_close(module(x, extents), expected)


@pytest.mark.parametrize('channels', [48, 96])
@pytest.mark.parametrize('size', [(1, 1), (3, 5)])
def test_narrow_queries_and_tiny_maps_take_the_fused_kernel(device, monkeypatch, channels, size):
    if device == 'cuda':
        monkeypatch.delattr(attention_kernel, '_attend_in_blocks')
    module = activate_parts(SelfAttention(channels)).to(device)
    x = torch.randn(2, *size, channels, device=device).permute(0, 3, 1, 2)
    expected = compute_reference(module, x)
    assert (torch.autocast(device, torch.bfloat16)(module)(x) - expected).norm() < 0.03 * (expected - x).norm()
