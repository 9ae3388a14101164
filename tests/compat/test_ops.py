"""The stand-in ops against formulas and, where mmcv is compiled, against its own."""

import mmcv
import mmcv.ops
import pytest
import torch
import torchvision
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss
from torch.testing import assert_close

from dsanet_mmdet.compat import torchvision_ops
from dsanet_mmdet.compat.missing_ops import has_compiled_ops
from tests.helpers import build, compute_total_loss, load_stock_config, make_batch, shrink_model

COMPILED = has_compiled_ops(mmcv)
with_stand_ins = pytest.mark.skipif(COMPILED, reason='mmcv is compiled')
with_compiled = pytest.mark.skipif(not COMPILED, reason='needs compiled mmcv')


def sample_boxes(count, device='cpu'):
    corner = torch.rand(count, 2, device=device) * 30
    return torch.cat([corner, corner + 1 + torch.rand(count, 2, device=device) * 12], 1)


def sample_rois(device='cpu'):
    return torch.cat([torch.randint(2, (9, 1), device=device).float(), sample_boxes(9, device)], 1)


@pytest.mark.parametrize('offset', [0, 1])
def test_nms_equals_the_greedy_rule(device, offset):
    boxes, scores = sample_boxes(200, device), torch.rand(200, device=device)
    iou = torchvision.ops.box_iou(*[boxes + boxes.new_tensor([0, 0, offset, offset])] * 2).cpu()
    expected = []
    for index in scores.argsort(descending=True).tolist():
        if (iou[index, expected] <= 0.4).all():
            expected.append(index)
    assert mmcv.ops.nms(boxes, scores, 0.4, offset)[1].tolist() == expected


def test_roi_align_reads_a_ramp_at_the_centres_of_its_bins(device):
    ramp = torch.arange(16.0, device=device).expand(1, 1, 16, 16).contiguous()
    pooled = mmcv.ops.RoIAlign(2, spatial_scale=0.5)(ramp, torch.tensor([[0.0, 8, 8, 24, 24]], device=device))
    assert pooled[0, 0].tolist() == [[5.5, 9.5], [5.5, 9.5]]


def test_roi_align_has_the_gradient_of_its_forward_pass(device):
    x = torch.randn(2, 1, 6, 7, dtype=torch.double, device=device, requires_grad=True)
    rois = sample_rois(device).double()
    assert torch.autograd.gradcheck(lambda x: mmcv.ops.RoIAlign((2, 3), 0.125)(x, rois), x, nondet_tol=1e-9)


@with_stand_ins
@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_the_focal_loss_that_mmdet_calls_on_cuda(device, dtype):
    logits = (torch.randn(50, 4, device=device) * 3).to(dtype).requires_grad_()
    labels, weights = torch.randint(5, (50,), device=device), torch.rand(50, device=device)
    one_hot = torch.eye(5, device=device)[labels, :4]
    loss = sigmoid_focal_loss(logits, labels, weights, avg_factor=7)
    expected = py_sigmoid_focal_loss(logits.float(), one_hot, weights, avg_factor=7)
    tolerance = dict(rtol=0.02, atol=1e-5) if dtype == torch.bfloat16 else {}
    assert_close(*((x.float(), torch.autograd.grad(x, logits)) for x in (loss, expected)), **tolerance)


@with_stand_ins
@pytest.mark.parametrize(
    ('call', 'name'),
    [
        (lambda: mmcv.ops.RoIPool(2)(torch.ones(2, 1, 4, 4), sample_rois()), 'roi_pool_forward'),
        (lambda: mmcv.ops.RoIAlign(2, pool_mode='max')(torch.ones(2, 1, 4, 4), sample_rois()), "pool_mode='max'"),
    ],
)
def test_any_other_op_names_itself_and_the_cure(call, name):
    with pytest.raises(NotImplementedError, match=f'{name}.*full mmcv'):
        call()


@with_stand_ins
def test_the_stand_in_does_not_pass_for_full_mmcv():
    from mmengine.utils.dl_utils import mmcv_full_available

    assert not mmcv_full_available()


def test_mask_rcnn_trains_and_predicts(device):
    model = build(shrink_model(load_stock_config('mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py').model)).to(device)
    compute_total_loss(model, make_batch()).backward()
    assert model.neck.fpn_convs[0].conv.weight.grad.any()
    assert 'masks' in model.eval().test_step(make_batch())[0].pred_instances


@with_compiled
def test_compiled_mmcv_is_left_alone():
    import mmcv._ext

    assert mmcv._ext.__file__.endswith(('.so', '.pyd'))
    assert mmcv.ops.soft_nms(sample_boxes(5), torch.rand(5))[1].numel() == 5


@with_compiled
@pytest.mark.parametrize('variation', [0, 1])
def test_stand_ins_equal_the_compiled_ops(device, variation, monkeypatch):
    import mmcv._ext

    boxes, scores, rois = sample_boxes(300, device), torch.rand(300, device=device), sample_rois(device)
    x, logits = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 20, 24), (50, 4)])
    labels = torch.randint(5, (50,), device=device)

    def results():
        pooled = mmcv.ops.RoIAlign((3, 4), 0.5, sampling_ratio=2 * variation, aligned=not variation)(x, rois)
        actual = [
            mmcv.ops.nms(boxes, scores, 0.4, offset=variation),
            pooled,
            torch.autograd.grad(pooled.sin().sum(), x),
        ]
        if device == 'cuda':  # mmcv has no focal loss for the CPU.
            loss = mmcv.ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, 'none')
            actual += [loss, torch.autograd.grad(loss.sum(), logits)]
        return actual

    compiled = results()
    for name, op in torchvision_ops.OPS.items():
        monkeypatch.setattr(mmcv._ext, name, op)
    assert_close(results(), compiled, rtol=1e-4, atol=1e-5)
