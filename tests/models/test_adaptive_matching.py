"""`AdaptiveAssigner` against mmdet's `ATSSAssigner`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import AnchorGenerator, ATSSAssigner
from mmengine.structures import InstanceData

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.adaptive_matching import AdaptiveAssigner
from dsanet_mmdet.models.anchor_matching import IGNORED, AnchorGrid
from dsanet_mmdet.runs.config_files import load_config
from tests.helpers import build, compute_total_loss, make_batch, shrink_model


def build_grid(strides, width, height, device='cpu'):
    generator = AnchorGenerator(strides, ratios=[1.0], scales=[5], center_offset=0.5)
    map_sizes = tuple((-(-height // stride), -(-width // stride)) for stride in strides)
    return AnchorGrid.build(generator, map_sizes, torch.device(device))


def sample_boxes(count, size, least_side, most_side):
    sides = least_side + torch.rand(count, 2) * (torch.minimum(size, torch.tensor(most_side)) - least_side)
    corner = torch.rand(count, 2) * (size - sides)
    return torch.cat([corner, corner + sides], dim=1)


@pytest.mark.parametrize('seed', range(20))
def test_it_equals_atss_on_boxes_of_a_cell_or_more(seed, device):
    torch.manual_seed(seed)
    topk, sizes = (9, 4)[seed % 2], torch.tensor([[256, 192], [64, 192], [160, 64]])
    grid = build_grid([8, 16, 32], 256, 192, device)
    boxes = [
        sample_boxes(count, size, 33, 150).to(device) for count, size in zip((12, 3, seed % 3), sizes, strict=True)
    ]
    image_of_box = torch.cat([torch.full((len(entry),), image) for image, entry in enumerate(boxes)]).to(device)
    matches = AdaptiveAssigner(topk).match(grid, torch.cat(boxes), image_of_box, sizes.to(device)).boxes

    earlier = 0
    for entry, size, actual in zip(boxes, sizes.to(device), matches, strict=True):
        inside = (grid.origins < size).all(1)
        truth = InstanceData(bboxes=entry, labels=entry.new_zeros(len(entry), dtype=torch.long))
        per_level = [int(level.sum()) for level in inside.split(grid.level_sizes)]
        expected = ATSSAssigner(topk).assign(InstanceData(priors=grid.anchors[inside]), per_level, truth).gt_inds - 1
        assert (actual[~inside] == IGNORED).all()
        # Where ATSS gives a box nothing, we give it its best anchor.
        served = torch.isin(actual[inside] - earlier, expected.unique()) | (actual[inside] < 0)
        assert torch.equal(actual[inside][served], torch.where(expected < 0, expected, expected + earlier)[served])
        assert served.float().mean() > 0.97
        earlier += len(entry)


@given(seed=st.integers(0, 2**31), most_side=st.sampled_from([1.5, 6, 40, 400]), width=st.sampled_from([32, 96, 416]))
def test_every_lone_box_gets_an_anchor(seed, most_side, width):
    torch.manual_seed(seed)
    size = torch.tensor([width, 320])
    boxes = sample_boxes(40, size, 0.5, most_side)
    boxes[::4, 2] = boxes[::4, 0] + 0.5  # Thin ones
    grid = build_grid([8, 16, 32, 64, 128], width, 320)
    matches = AdaptiveAssigner().match(grid, boxes, torch.arange(40), size.expand(40, 2)).boxes
    assert matches.amax(1).tolist() == list(range(40))


def test_a_head_that_cannot_use_it_says_so():
    model = shrink_model(load_config('dsanet-conf_r18_fpn_finetune').model)
    model.bbox_head.loss_bbox.type = 'CIoULoss'
    with pytest.raises(UserError, match='AdaptiveAssigner needs'):
        compute_total_loss(build(model), make_batch())
