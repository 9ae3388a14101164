"""Chooses the config for `dsanet train --data`, from the training images alone."""

import io
from collections import Counter
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope

from dsanet_mmdet.backends import apply_fast_path, cache_weights
from dsanet_mmdet.config.backbones import use_weights
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.data.reader import Split, read_split
from dsanet_mmdet.data.sets import Data
from dsanet_mmdet.data.transforms import ResizeAnyShape
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.runs import weights
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runtime.devices import resolve_precision

GUIDED = 'retinanet-conf_guided-r50_fpn_finetune'
FINE_TUNED = 'retinanet-conf_coco-r50_fpn_finetune'
SMALL = 'dsanet-conf_r18_fpn_finetune'
PROBE_IMAGES = 32
MIN_KNOWN_FRACTION = 0.4


class Choice(NamedTuple):
    config: str
    reason: str


class ProposalMatch(NamedTuple):
    name: str  # Of a labelled object
    coco_id: int | None  # The class of DETR's matching proposal, if there is one


def choose_config(flags: Flags, data: Data) -> Choice:
    """Return the shipped fine-tuning config that suits the training split of `data`, and the reason."""
    if flags.backbone or flags.pretrained == 'none':
        return Choice(SMALL, 'The backbone is not to start from COCO.')
    paths = data.splits['train']
    if paths.is_class_directories:
        raise UserError(
            'Class directories train a classifier. Name one of the spanet/ configs that `dsanet config` lists.'
        )
    known = compute_known_fraction(match_proposals(read_split(*paths), flags.pretrained))
    finding = f'DETR, which COCO has trained, finds and tells apart {known:.0%} of a sample of the training objects'
    if known >= MIN_KNOWN_FRACTION:
        return Choice(GUIDED, f'{finding}, so it stays frozen and the model builds on its detections.')
    return Choice(FINE_TUNED, f'{finding}, so only its ResNet is used, and that goes on learning.')


def compute_known_fraction(matches: list[ProposalMatch]) -> float:
    """Return the mean over the classes of the fraction of `matches` that DETR finds under one consistent COCO class."""
    totals = Counter(name for name, _ in matches)
    fractions = {
        pair: count / totals[pair.name] for pair, count in Counter(matches).items() if pair.coco_id is not None
    }
    best = {
        class_id: max(fractions[pair] for pair in fractions if pair.coco_id == class_id) for _, class_id in fractions
    }
    return sum(best.values()) / max(len(totals), 1)


@torch.no_grad()
def match_proposals(split: Split, pretrained: str | None) -> list[ProposalMatch]:
    """Match DETR's proposals, with the weights `pretrained`, to the boxes of a sample of `split`.

    It runs on the CPU, so that every process selects the same config.
    """
    cfg = load_config(GUIDED)
    if pretrained:
        use_weights(cfg, pretrained)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(cfg.model).eval()
    MMLogger.get_instance('probe', log_level='WARNING')  # Or mmengine would list every weight.
    with redirect_stdout(io.StringIO()):
        weights.initialize(model)
    apply_fast_path(model, resolve_precision('auto', 'cpu'), 'cpu')
    with cache_weights(model):
        return _match_proposals(model, split, cfg.auto_defaults.scale)


def _match_proposals(model: Any, split: Split, scale: tuple[int, int]) -> list[ProposalMatch]:
    resize, matches = ResizeAnyShape(scale=scale, keep_ratio=True), []
    labelled = np.unique(split.annotations.images[split.usable])
    for row in np.random.default_rng(0).permutation(labelled)[:PROBE_IMAGES]:
        resized = resize(dict(img=read_image(split.get_image_path(row), split.files.upright[row])))
        inputs = model.data_preprocessor({'inputs': [torch.from_numpy(resized['img']).permute(2, 0, 1)]})['inputs']
        proposals = model.proposer(model.backbone(inputs)[-1], inputs.shape[-2:])
        is_in_image = split.usable & (split.annotations.images == row)
        truth = torch.from_numpy(split.corners[is_in_image] * np.tile(resized['scale_factor'], 2)).float()
        overlaps = bbox_overlaps(truth, bbox_cxcywh_to_xyxy(proposals.boxes[0])) * (proposals.objectness[0] > 0)
        coco_ids = model.proposer.class_labels_classifier(proposals.embeddings[0])[:, :-1].argmax(1)
        names = [split.annotations.class_names[label] for label in split.annotations.classes[is_in_image]]
        for name, overlap, query in zip(names, *overlaps.max(1), strict=True):
            matches.append(ProposalMatch(name, int(coco_ids[query]) if overlap >= 0.5 else None))
    return matches
