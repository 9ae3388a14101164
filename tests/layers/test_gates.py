import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from dsanet_mmdet.layers.gates import JournalGate, PyramidGate
from dsanet_mmdet.layers.norm import normalize_inside
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.layers.pyramid_pooling import pyramid_pool
from tests.helpers import activate_parts

sides = st.integers(1, 17)


@given(sides, sides, sides, sides, st.sampled_from([torch.contiguous_format, torch.channels_last]))
def test_pooling_equals_adaptive_pooling_of_each_images_area(height, width, more_height, more_width, layout):
    canvas = (height + more_height, width + more_width)
    x = torch.randn(2, 3, *canvas, dtype=torch.double).contiguous(memory_format=layout).requires_grad_()
    extents = Extents(torch.tensor([[height, width], canvas]), canvas)
    for size, level, whole in zip(
        (7, 4, 2, 1), *(pyramid_pool(x, (7, 4, 2, 1), e) for e in (extents, None)), strict=True
    ):
        expected = torch.cat([F.adaptive_avg_pool2d(area, size) for area in (x[:1, :, :height, :width], x[1:])])
        assert_close(level, expected)
        assert_close(whole, F.adaptive_avg_pool2d(x, size))
        assert_close(*(torch.autograd.grad(y.sin().sum(), x, retain_graph=True) for y in (level, expected)))


@pytest.mark.parametrize('starts_as_identity', [True, False])
@pytest.mark.parametrize('variant', 'ABC')
def test_gate_equals_the_formula(device, variant, starts_as_identity):
    gate = activate_parts(PyramidGate(32, 64, variant, starts_as_identity=starts_as_identity)).to(device)
    x, branch = torch.randn(2, 32, 9, 11, device=device), torch.randn(2, 64, 5, 6, device=device)
    source = branch if variant == 'A' else x
    if variant == 'C':
        source = F.batch_norm(F.conv2d(x, gate.projection.conv.weight), None, None, training=True).relu()
    pyramid = torch.cat([F.adaptive_avg_pool2d(source, size).flatten(1) for size in (4, 2, 1)], 1)
    expected = torch.sigmoid((pyramid @ gate.squeeze.weight.T).relu() @ gate.excite.weight.T)
    assert gate.squeeze.weight.shape == ((2, 21 * 32) if variant == 'B' else (4, 21 * 64))
    assert_close(gate(x, branch), branch * (1 + starts_as_identity) * expected[:, :, None, None])


def test_padding_stays_out_of_batch_statistics(device):
    x = torch.randn(2, 3, 4, 6, device=device)
    x[:, :, :, 4:] = 1000
    ours, plain = nn.BatchNorm2d(3).to(device), nn.BatchNorm2d(3).to(device)
    y = normalize_inside(ours, x, Extents(torch.tensor([[4, 4], [4, 4]], device=device), (4, 6)))
    assert_close(y[..., :4], plain(x[..., :4]))
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize('pool_sizes', [(1, 2, 4), (1, 4, 7)])
def test_the_journal_gate_equals_the_formula_on_each_images_area(device, pool_sizes):
    gate = activate_parts(JournalGate(0, 32, pool_sizes)).to(device).eval()
    nn.init.normal_(gate.level_weights)
    x = torch.randn(2, 32, 11, 19, device=device)

    def compute_reference(x):
        levels = [F.interpolate(F.adaptive_avg_pool2d(x, size), pool_sizes[-1]) for size in pool_sizes]
        summary = torch.einsum('l,lbchw->bchw', gate.level_weights, torch.stack(levels))
        hidden = gate.squeeze.norm(gate.squeeze.conv(summary)).relu()
        return x * F.interpolate(2 * F.conv2d(hidden, gate.excite.weight[..., None, None]).sigmoid(), x.shape[2:])

    assert_close(gate(None, x), compute_reference(x))
    padded = gate(None, x, Extents(torch.tensor([[11, 19], [5, 9]], device=device), (11, 19)))
    assert_close(padded[1:, :, :5, :9], compute_reference(x[1:, :, :5, :9]))
