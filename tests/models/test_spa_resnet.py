import copy

import pytest
import torch
from mmdet.models import ResNet
from torch.testing import assert_close

from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.models import SPAResNet
from tests.helpers import activate_parts

CONTEXT_BLOCK = dict(cfg=dict(type='ContextBlock', ratio=0.25), position='after_conv3')
OPTIONS = [
    dict(depth=18),
    dict(depth=34, deep_stem=True, avg_down=True, stem_channels=16),
    dict(depth=50, style='caffe', norm_cfg=dict(type='BN', requires_grad=False), frozen_stages=1),
    dict(depth=50, plugins=[CONTEXT_BLOCK, dict(cfg=dict(type='NonLocal2d'), position='after_conv1')], with_cp=True),
    dict(depth=101, num_stages=3, strides=(1, 2, 1), dilations=(1, 1, 2), out_indices=(0, 2)),
    dict(depth=152, norm_cfg=dict(type='GN', num_groups=2), conv_cfg=dict(type='ConvWS')),
]


@pytest.mark.parametrize('options', OPTIONS)
@pytest.mark.parametrize('variant', ['A', 'B', 'C', 'journal'])
def test_plain_weights_give_exactly_that_resnet(variant, options):
    plain, ours = ResNet(base_channels=8, **options), SPAResNet(base_channels=8, variant=variant, **options)
    ours.init_weights()
    missing, unexpected = ours.load_state_dict(plain.state_dict(), strict=False)
    assert not unexpected
    assert all('.gate.' in key for key in missing)
    x = torch.randn(2, 3, 40, 56)
    for training in (True, False):
        plain.train(training), ours.train(training)
        assert_close(ours(x), plain(x), rtol=0, atol=0)


@pytest.mark.parametrize('variant', ['A', 'B', 'C', 'journal'])
def test_gates_learn_except_in_frozen_stages(variant):
    model = SPAResNet(50, base_channels=32, variant=variant, frozen_stages=1, norm_eval=True).train()
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(2, 3, 96, 96))[-1].square().mean().backward()
        optimizer.step()
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert not any(key.startswith('layer1') or ('running' in key and 'gate' not in key) for key in changed)
    assert changed >= {key for key in before if '.gate.' in key and not key.startswith('layer1')}


def test_checkpointing_keeps_the_image_sizes_for_the_backward_pass():
    model = activate_parts(SPAResNet(18, base_channels=16))
    x, extents = torch.randn(2, 3, 64, 64), Extents(torch.tensor([[64, 64], [32, 32]]), (64, 64))
    saving = SPAResNet(18, base_channels=16, with_cp=True)
    saving.load_state_dict(model.state_dict())
    assert_close(*(torch.autograd.grad(net(x, extents)[-1].sum(), list(net.parameters())) for net in (saving, model)))


def test_residual_branches_start_at_zero_as_in_mmdet():
    model = SPAResNet(50, base_channels=8)
    model.init_weights()
    assert not model.layer2[0].norm3.weight.any()
