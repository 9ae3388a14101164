"""Our heads against mmdet's `RetinaHead`, and against the confidence paper's formulas."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config, ConfigDict
from mmengine.structures import InstanceData
from torch.testing import assert_close
from torchvision.ops import batched_nms, box_iou

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.anchor_matching import BACKGROUND, IGNORED, AnchorGrid, match_anchors
from dsanet_mmdet.models.candidates import select_best_pairs
from tests.helpers import build, load_stock_config
from tests.simulated_gpu import simulate_gpu

STOCK = load_stock_config()
CLASSES, CANVAS = 4, (160, 224)
SIZES = [(-(-CANVAS[0] // 2**level), -(-CANVAS[1] // 2**level)) for level in range(3, 8)]
SWAPS = {
    'stock': {},
    'GIoU on decoded boxes': {'bbox_head.reg_decoded_bbox': True, 'bbox_head.loss_bbox.type': 'GIoULoss'},
    'coder': {'bbox_head.bbox_coder.target_stds': [0.1, 0.1, 0.2, 0.2]},
    'focal settings': {'bbox_head.loss_cls': dict(gamma=1.5, alpha=0.4, loss_weight=2.0)},
    'thresholds': {'train_cfg.assigner': dict(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3)},
    'no low-quality matches': {'train_cfg.assigner.match_low_quality': False},
    'crowds ignored': {'train_cfg.assigner.ignore_iof_thr': 0.5},
    'border': {'train_cfg.allowed_border': 0},
    'sampler': {'train_cfg.sampler': dict(type='RandomSampler', num=16, pos_fraction=0.5, add_gt_as_proposals=False)},
    'softmax': {'bbox_head.loss_cls': dict(_delete_=True, type='CrossEntropyLoss')},
    'balanced L1': {'bbox_head.loss_bbox.type': 'BalancedL1Loss'},
}


def build_head(kind, swap='stock', **options):
    cfg = Config(STOCK.model.to_dict())
    cfg.merge_from_dict({key: dict(value) if isinstance(value, dict) else value for key, value in SWAPS[swap].items()})
    narrow = dict(type=kind, num_classes=CLASSES, in_channels=8, feat_channels=8, stacked_convs=1)
    return build({**cfg.bbox_head, **narrow, 'train_cfg': cfg.train_cfg, 'test_cfg': cfg.test_cfg, **options})


def sample_case(seed, counts, device='cpu'):
    """Boxes on a 4-pixel lattice, so that IoUs tie, with some tiny, repeated or as large as the image."""
    random = np.random.default_rng(seed)
    truths, crowds, metas = [], [], []
    for image, count in enumerate(counts):
        height, width = CANVAS if image == 0 else 32 * random.integers(2, 6, 2)
        corners = np.sort(random.integers(0, [width // 4, height // 4], (count, 2, 2)), axis=1).reshape(-1, 4) * 4.0
        corners[:, 2:] += random.choice([0.3, 4, 4, 4], (count, 1))
        corners[1::5] = corners[0::5][: len(corners[1::5])]
        labels = torch.from_numpy(random.integers(0, CLASSES, count))
        truths.append(InstanceData(bboxes=torch.tensor(corners).float(), labels=labels).to(device))
        crowds.append(InstanceData(bboxes=torch.tensor([[0.0, 0, 50, 40]])).to(device))
        shape = (int(height), int(width))
        metas.append(dict(pad_shape=shape, img_shape=(shape[0] - 3, shape[1] - 1), scale_factor=(1.5, 1.25)))
    return truths, metas, crowds


def sample_outputs(head, images, device='cpu', extra=()):
    widths = (head.cls_out_channels, 4, *extra)
    spreads = [(2, -4), (0.3, 0), (1, 0)]
    return [
        [(torch.randn(images, 9 * width, *size) * scale + shift).to(device).requires_grad_() for size in SIZES]
        for width, (scale, shift) in zip(widths, spreads, strict=False)
    ]


def compute_losses_and_gradients(head, outputs, case):
    torch.manual_seed(0)
    losses = {name: sum(x) if isinstance(x, list) else x for name, x in head.loss_by_feat(*outputs, *case).items()}
    return losses, torch.autograd.grad(sum(losses.values()), [level for maps in outputs for level in maps])


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.booleans())
def test_every_anchor_gets_the_box_that_mmdet_gives_it(seed, counts, off_lattice):
    head, (truths, metas, _) = build_head('RetinaHead'), sample_case(seed, counts)
    for truth in truths if off_lattice else ():
        truth.bboxes = truth.bboxes * 0.937
    grid = AnchorGrid.build(head.prior_generator, SIZES, 'cpu')
    boxes, images = (
        torch.cat([t.bboxes for t in truths]),
        torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)),
    )
    matches = match_anchors(
        grid, boxes, images, torch.tensor([m['pad_shape'][::-1] for m in metas]), head.assigner
    ).boxes
    for image, valid in enumerate(head.get_anchors(SIZES, metas, 'cpu')[1]):
        valid = torch.cat(valid)
        stock = head.assigner.assign(InstanceData(priors=grid.anchors[valid]), truths[image]).gt_inds
        expected = torch.where(stock > 0, stock - 1 + sum(counts[:image]), torch.where(stock == 0, BACKGROUND, IGNORED))
        assert torch.equal(matches[image, valid], expected)
        assert (matches[image, ~valid] == IGNORED).all()


@pytest.mark.parametrize('counts', [(7, 0, 30), (0, 0)], ids=['boxes', 'empty'])
@pytest.mark.parametrize('swap', SWAPS)
def test_losses_and_gradients_equal_mmdets(device, swap, counts):
    ours, stock = build_head('FastRetinaHead', swap), build_head('RetinaHead', swap)
    outputs, case = sample_outputs(stock, len(counts), device), sample_case(1, counts, device)
    assert ours.has_batched_recipe() == (list(SWAPS).index(swap) < 6)
    assert_close(*(compute_losses_and_gradients(head, outputs, case) for head in (ours, stock)), rtol=1e-4, atol=1e-7)


def test_a_box_that_overlaps_no_anchor_is_matched_as_in_mmdet():
    ours, stock, case = build_head('FastRetinaHead'), build_head('RetinaHead'), sample_case(0, [2])
    case[0][0].bboxes[0] = torch.tensor([900.0, 900, 910, 910])
    outputs = sample_outputs(stock, 1)
    assert_close(*(compute_losses_and_gradients(head, outputs, case) for head in (ours, stock)), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_half_precision_outputs_get_fp32_losses(device, dtype):
    head, case = build_head('ConfRetinaHead'), sample_case(2, (5, 9), device)
    halves = [
        [level.detach().to(dtype).requires_grad_() for level in maps] for maps in sample_outputs(head, 2, device, [1])
    ]
    losses, gradients = compute_losses_and_gradients(head, halves, case)
    expected, expected_gradients = compute_losses_and_gradients(
        head, [[x.float() for x in maps] for maps in halves], case
    )
    assert_close(losses, expected)
    assert_close([x.float() for x in gradients], list(expected_gradients), rtol=0.02, atol=1e-4)


def test_host_waits_do_not_grow_with_images_or_boxes():
    def waits(kind, counts):
        with simulate_gpu() as operators:
            head, case = build_head(kind), sample_case(0, counts, 'cuda')
            outputs = sample_outputs(head, len(counts), 'cuda')
            operators.counts.clear()
            compute_losses_and_gradients(head, outputs, case)
        return operators.counts['waits']

    assert waits('FastRetinaHead', [1]) == waits('FastRetinaHead', [30, 9]) <= 1 < waits('RetinaHead', [1])


@pytest.mark.parametrize('swap', ['stock', 'coder', 'softmax'])
@pytest.mark.parametrize(
    'limits', [{}, dict(nms_pre=20), dict(score_thr=0), dict(score_thr=1.0), dict(min_bbox_size=30)]
)
def test_detections_equal_mmdets(swap, limits):
    ours, stock = build_head('FastRetinaHead', swap), build_head('RetinaHead', swap)
    outputs, metas = sample_outputs(stock, 3), sample_case(3, (0, 0, 0))[1]
    options = dict(batch_img_metas=metas, cfg=ConfigDict({**stock.test_cfg, **limits}), rescale=True)
    for actual, expected in zip(*(head.predict_by_feat(*outputs, **options) for head in (ours, stock)), strict=True):
        assert_close(dict(actual.items()), dict(expected.items()))


def flat(maps, width):
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in maps], dim=1)


@pytest.mark.parametrize('swap', ['stock', 'coder', 'border', 'crowds ignored'])
def test_confidence_loss_equals_the_formula(swap):
    head, stock = build_head('ConfRetinaHead', swap), build_head('RetinaHead', swap, reg_decoded_bbox=True)
    outputs, (truths, metas, crowds) = sample_outputs(head, 3, extra=[1]), sample_case(4, (6, 0, 11))
    anchors, valid = stock.get_anchors(SIZES, metas, 'cpu')
    labels, _, boxes, *_ = stock.get_targets(anchors, valid, truths, metas, crowds)
    positive = torch.cat(labels, 1) < CLASSES
    decoded = head.bbox_coder.decode(torch.cat(anchors[0]).expand(3, -1, -1)[positive], flat(outputs[1], 4)[positive])
    iou, confidence = (
        box_iou(decoded, torch.cat(boxes, 1)[positive]).diag(),
        flat(outputs[2], 1)[positive][:, 0].sigmoid(),
    )
    expected = -(iou * confidence.log() + (1 - iou) * (1 - confidence).log()).mean()

    loss = head.loss_by_feat(*outputs, truths, metas, crowds)['loss_conf']
    gradients, expected_gradients = (torch.autograd.grad(x, outputs[1] + outputs[2]) for x in (loss, expected))
    assert_close((loss, gradients), (expected, expected_gradients))
    assert gradients[0].any(), 'the target is not detached, so the loss trains the regressor'


@pytest.mark.parametrize('score_thr_on', ['class', 'fused'])
@pytest.mark.parametrize('alpha', [0, 0.5, 0.7, 1])
def test_nms_ranks_by_the_fused_score(alpha, score_thr_on):
    head = build_head('ConfRetinaHead', alpha=alpha, score_thr_on=score_thr_on)
    head.test_cfg.update(nms_pre=10**6, score_thr=0.6, max_per_img=10**6)
    outputs = sample_outputs(head, 1, extra=[1])
    (actual,) = head.predict_by_feat(*outputs, batch_img_metas=[dict(img_shape=CANVAS)])

    classes = flat(outputs[0], CLASSES)[0].sigmoid().detach()
    fused = classes ** (1 - alpha) * flat(outputs[2], 1)[0].sigmoid().detach() ** alpha
    anchors = torch.cat(head.prior_generator.grid_priors(SIZES, device='cpu'))
    boxes = head.bbox_coder.decode(anchors, flat(outputs[1], 4)[0].detach(), max_shape=CANVAS)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)
    rows, labels = (((classes if score_thr_on == 'class' else fused) > 0.6) & has_area).nonzero(as_tuple=True)
    kept = batched_nms(boxes[rows], fused[rows, labels], labels, 0.5)
    assert len(kept) > 10
    assert_close(actual.scores, fused[rows, labels][kept])


def test_confidence_has_the_papers_size_and_start():
    head = build_head('ConfRetinaHead', in_channels=256, feat_channels=256)
    head.init_weights()
    assert sum(parameter.numel() for parameter in head.retina_conf.parameters()) == 20_745
    assert head.retina_conf.weight.std().item() == pytest.approx(0.01, rel=0.05)
    gradients = torch.autograd.grad(head([torch.randn(1, 256, 4, 4)])[2][0].sum(), [head.cls_convs[0].conv.weight])
    assert gradients[0].any(), 'it reads the classification tower'


def test_alpha_outside_its_range_is_refused():
    with pytest.raises(UserError, match='between 0 and 1'):
        build_head('ConfRetinaHead', alpha=1.5)


@pytest.mark.parametrize('limit', [1, 40, 5000, -1])
def test_the_best_pairs_are_those_of_a_full_sort_also_with_ties(device, limit):
    head = build_head('ConfRetinaHead')
    logits, factors = ((torch.randn(2, 300, width, device=device) * 4).round().bfloat16() for width in (7, 1))
    score = partial(head.compute_scores, threshold=0.05)
    scores, anchors, labels = select_best_pairs(logits, factors, score, limit)
    every = score(logits.float(), factors.float())
    assert_close(scores, every.flatten(1).sort(descending=True).values[:, : None if limit < 0 else limit])
    assert_close(scores, every[torch.arange(2)[:, None], anchors, labels])
    assert all(len(pairs.unique()) == len(pairs) for pairs in anchors * 7 + labels)
