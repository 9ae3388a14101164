"""The limit on detections per image, and the minimum object size."""

import math
from typing import Any, NamedTuple

import numpy as np
from mmdet.registry import TASK_UTILS
from mmengine.config import Config

from dsanet_mmdet.config import parts
from dsanet_mmdet.config.facts import DataFacts
from dsanet_mmdet.data.preprocessing import find_resize_step
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models.candidates import allow_detections
from dsanet_mmdet.nested import get_type_name, iter_sections

COCO_LIMITS = (1, 10, 100)
HEADROOM = 1.5  # False positives count towards the limit too.
MAX_UNMATCHABLE_FRACTION = 0.98


class AnchorLimits(NamedTuple):
    """Box areas after resizing. Below `min_area` no anchor fits well, and below `unmatchable_area` none matches."""

    min_area: float
    unmatchable_area: float
    heading: str


def compute_detection_limit(data: DataFacts) -> int | None:
    """Return a limit on detections per image that suits `data`, or None if COCO's limit is enough."""
    return 100 * math.ceil(HEADROOM * data.max_object_count / 100) if data.max_object_count > COCO_LIMITS[-1] else None


def set_limit(cfg: Config, limit: int, at_least: bool) -> None:
    """Set `limit` detections per image in the model and metrics of `cfg`. `at_least` keeps a higher limit."""
    allow_detections(cfg.model.get('test_cfg'), limit, at_least)
    for metric in parts.find_metrics(cfg):
        if get_type_name(metric) == 'CheckedCocoMetric' and not (
            at_least and metric.get('proposal_nums', COCO_LIMITS)[:3] != COCO_LIMITS
        ):
            limit = max(limit, *metric.get('proposal_nums', [0])) if at_least else limit
            metric['proposal_nums'] = (*(default for default in COCO_LIMITS if default < limit), limit)


def compute_anchor_coverage(cfg: Config) -> AnchorLimits | None:
    """Return the box areas that the anchors of `cfg` can match, or None for an anchor-free detector."""

    def find_setting(name: str) -> Any:
        return next((section[name] for section in iter_sections(cfg.model) if name in section), None)

    if not (anchors := find_setting('anchor_generator')) or 'AnchorGenerator' not in get_type_name(anchors):
        return None
    generator = TASK_UTILS.build(anchors)
    if (min_iou := find_setting('pos_iou_thr')) is None:  # An adaptive assigner has no IoU to anchor_limits.
        return AnchorLimits(cell := math.prod(generator.strides[0]), cell / 2, "too small to fill an anchor's cell")
    shapes = generator.base_anchors[0]
    min_area = min_iou * float((shapes[:, 2:] - shapes[:, :2]).prod(1).min())
    return AnchorLimits(min_area, min_area / 4, 'too small for any anchor')


def refuse_if_all_too_small(cfg: Config, data: DataFacts) -> None:
    """Raise an error if nearly every box of `data` is too small for the anchors of `cfg`."""
    if not len(data.box_sizes) or not (step := find_resize_step(parts.find_steps(cfg, 'test'))):
        return
    areas = data.box_sizes.prod(1) * data.compute_box_zooms(step['scale'], step.get('zoom_range')) ** 2
    if (
        areas.min() < 32**2
        and (anchor_limits := compute_anchor_coverage(cfg))
        and (areas < anchor_limits.unmatchable_area).mean() >= MAX_UNMATCHABLE_FRACTION
    ):
        zoom = (2 * anchor_limits.min_area / np.median(areas)) ** 0.5
        suggested_size = 'x'.join(str(32 * math.ceil(side * zoom / 32)) for side in step['scale'])
        raise UserError(
            f'Nearly every object is too small to be learnt: resized within {tuple(step["scale"])}, a typical one is '
            f'{np.median(areas) ** 0.5:.1f} pixels wide. Pass --image-size {suggested_size}, or train '
            'dsanet-conf_r18_fpn_finetune without that flag, which fits the size. fit_to_data=None skips this check.'
        )
