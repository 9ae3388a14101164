"""The replaced autograd functions against written-out formulas and, where mmcv is compiled, against its own."""

from itertools import product

import mmcv.ops
import pytest
import torch
import torch.nn.functional as F
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttention
from torch.testing import assert_close
from torchvision.ops import roi_align

from dsanet_mmdet.compat import differentiable_ops
from tests.compat.test_ops import with_compiled, with_stand_ins

on_real_devices = pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
GEOMETRIES = [dict(stride=1, padding=1, dilation=1), dict(stride=(2, 1), padding=(2, 0), dilation=(2, 1))]


def create_leaves(*shapes, device='cpu'):
    return [torch.randn(shape, dtype=torch.double, device=device, requires_grad=True) for shape in shapes]


def assert_same_function(actual, expected, leaves):
    """Compare two outputs, and their gradients with respect to `leaves`."""
    assert_close(actual, expected)
    cotangent = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(output, leaves, cotangent, retain_graph=True) for output in (actual, expected)))


def convolve_by_sampling(x, offset, mask, weight, stride, padding, dilation):
    """Σ w · m · x(p + tap + offset) over the 3×3 taps, for two groups and two deformable groups."""
    stride, padding, dilation = (x.new_tensor(value).expand(2) for value in (stride, padding, dilation))
    rows, columns = (torch.arange(length).to(x) for length in offset.shape[2:])
    origins = torch.stack(torch.meshgrid(rows, columns, indexing='ij'), dim=-1) * stride - padding
    offset, mask, output = offset.unflatten(1, (2, 3, 3, 2)), mask.unflatten(1, (2, 3, 3)), 0
    for row, column in product(range(3), repeat=2):
        samples = []
        for group, channels in enumerate(x.chunk(2, dim=1)):
            points = origins + x.new_tensor([row, column]) * dilation + offset[:, group, row, column].movedim(1, -1)
            grid = (2 * points / (x.new_tensor(x.shape[2:]) - 1) - 1).flip(-1)
            samples.append(F.grid_sample(channels, grid, align_corners=True) * mask[:, group, row, column, None])
        output = output + F.conv2d(torch.cat(samples, dim=1), weight[:, :, row, column, None, None], groups=2)
    return output


def create_convolution_inputs(geometry, device='cpu'):
    x, weight, bias = create_leaves((2, 4, 7, 8), (6, 2, 3, 3), (6,), device=device)
    size = F.conv2d(x, weight, groups=2, **geometry).shape[2:]
    return x, *create_leaves((2, 36, *size), (2, 18, *size), device=device), weight, bias


@on_real_devices
@pytest.mark.parametrize('geometry', GEOMETRIES)
def test_deformable_convolutions_equal_the_formula(device, geometry):
    x, offset, mask, weight, bias = leaves = create_convolution_inputs(geometry, device)
    assert_same_function(
        mmcv.ops.modulated_deform_conv2d(*leaves, *geometry.values(), 2, 2),
        convolve_by_sampling(x, offset, mask, weight, **geometry) + bias[:, None, None],
        leaves,
    )
    assert_same_function(
        mmcv.ops.deform_conv2d(x, offset, weight, *geometry.values(), 2, 2),
        convolve_by_sampling(x, offset, torch.ones_like(mask), weight, **geometry),
        (x, offset, weight),
    )


@with_stand_ins
@on_real_devices
def test_a_deformable_convolution_runs_in_bf16(device):
    layer, x = mmcv.ops.ModulatedDeformConv2dPack(4, 4, 3, padding=1).to(device), torch.randn(2, 4, 5, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = layer(x.bfloat16())
    assert_close(output, layer(x).bfloat16(), rtol=0.03, atol=0.01)


@with_compiled
@pytest.mark.parametrize('geometry', GEOMETRIES)
def test_deformable_convolutions_equal_the_compiled_ops(geometry):
    x, offset, _, weight, _ = leaves = create_convolution_inputs(geometry)
    for name, inputs in (('modulated_deform_conv2d', leaves), ('deform_conv2d', (x, offset, weight))):
        outputs = (getattr(ops, name)(*inputs, *geometry.values(), 2, 2) for ops in (differentiable_ops, mmcv.ops))
        assert_same_function(*outputs, inputs)


def test_oversized_offsets_are_read_from_the_start_of_their_buffer():
    """DyHead relies on this. With compiled mmcv, the expected values are that op's own."""
    x, _, _, weight, bias = create_convolution_inputs(GEOMETRIES[0])
    offset, mask = create_leaves((2, 36, 14, 15), (2, 18, 14, 15))
    prefixes = (values.flatten(1)[:, : values.shape[1] * 56].reshape(2, -1, 7, 8) for values in (offset, mask))
    assert_same_function(
        mmcv.ops.modulated_deform_conv2d(x, offset, mask, weight, bias, 1, 1, 1, 2, 2),
        convolve_by_sampling(x, *prefixes, weight, **GEOMETRIES[0]) + bias[:, None, None],
        (x, offset, mask, weight),
    )


@with_stand_ins
@on_real_devices
@pytest.mark.parametrize('sampling_ratio', [0, 2])
def test_deformable_roi_pooling_is_roi_align_of_each_moved_bin(device, sampling_ratio):
    x, offset = create_leaves((2, 3, 9, 11), (4, 2, 2, 3), device=device)
    rois = x.new_tensor([[0, 1, 2, 16.3, 13], [1, -7, -5, 9.1, 30], [1, 4, 4, 5.5, 6], [0, 6, 6, 6, 6]])
    expected = x.new_empty(4, 3, 2, 3)
    for row, column in product(range(2), range(3)):
        sizes = rois[:, 3:] - rois[:, 1:3]
        bin_sizes = sizes / x.new_tensor([3, 2])
        starts = rois[:, 1:3] + x.new_tensor([column, row]) * bin_sizes + 0.2 * sizes * offset[:, :, row, column]
        bins = torch.cat([rois[:, :1], starts, starts + bin_sizes], dim=1).detach()
        expected[:, :, row, column] = roi_align(x, bins, 1, 0.5, sampling_ratio, aligned=True)[..., 0, 0]
    layer = mmcv.ops.DeformRoIPool((2, 3), 0.5, sampling_ratio, gamma=0.2)
    assert_same_function(layer(x, rois, offset), expected, x)
    assert torch.autograd.gradcheck(lambda offset: layer(x, rois, offset), offset, nondet_tol=1e-9)
    assert_close(layer(x, rois), layer(x, rois, 0 * offset))
    assert layer(x, rois[:0], offset[:0]).shape == (0, 3, 2, 3)


@with_stand_ins
@on_real_devices
def test_carafe_equals_the_formula(device):
    x, masks = leaves = create_leaves((2, 4, 3, 4), (2, 18, 6, 8), device=device)
    expected, padded = x.new_empty(2, 4, 6, 8), F.pad(x, (1, 1, 1, 1))
    for channel, row, column in product(range(4), range(6), range(8)):
        window = padded[:, channel, row // 2 : row // 2 + 3, column // 2 : column // 2 + 3].flatten(1)
        expected[:, channel, row, column] = (window * masks.unflatten(1, (2, 9))[:, channel // 2, :, row, column]).sum(
            1
        )
    assert_same_function(mmcv.ops.CARAFE(3, 2, 2)(x, masks), expected, leaves)


@with_stand_ins
@on_real_devices
def test_a_masked_convolution_computes_only_the_selected_cells(device):
    layer, mask = mmcv.ops.MaskedConv2d(2, 3, 3, padding=1).to(device).double(), torch.randn(1, 4, 5, device=device)
    (x,) = create_leaves((1, 2, 4, 5), device=device)
    expected, padded = x.new_zeros(1, 3, 4, 5), F.pad(x, (1, 1, 1, 1))
    for row, column in (mask[0] > 0).nonzero().tolist():
        window = padded[:, :, row : row + 3, column : column + 3]
        expected[0, :, row, column] = (layer.weight * window).sum((1, 2, 3)) + layer.bias
    assert_same_function(layer(x, mask), expected, (x, layer.weight))


@pytest.mark.gpu
def test_deformable_attention_on_cuda_equals_that_on_the_cpu():
    layer = MultiScaleDeformableAttention(16, num_heads=2, num_levels=2, dropout=0, batch_first=True).double()
    (x,) = create_leaves((2, 26, 16))
    inputs = dict(
        query=x,
        reference_points=torch.rand(2, 26, 2, 2).double(),
        spatial_shapes=torch.tensor([[4, 5], [2, 3]]),
        level_start_index=torch.tensor([0, 20]),
    )
    expected = layer(**inputs)
    expected = expected, torch.autograd.grad(expected.square().sum(), x)
    actual = layer.cuda()(**{name: value.cuda() for name, value in inputs.items()}).cpu()
    assert_close((actual, torch.autograd.grad(actual.square().sum(), x)), expected)
