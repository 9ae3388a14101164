"""Walks mmdet's single-stage configs, and holds docs/other-detectors.md to what it finds."""

import contextlib
import copy
import re
from pathlib import Path

import mmdet
import pytest
import torch
from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from mmengine.logging import MessageHub

from dsanet_mmdet.models.towers import DecoupledFeaturesError
from tests.helpers import ROOT, build, compute_total_loss, load_stock_config, make_batch

CONFIGS = Path(mmdet.__file__).parent / '.mim/configs'
# They load a teacher or a language model, or (NAS-FCOS) cannot be built on today's PyTorch even without us.
UNTRIED = ('LDHead', 'LADHead', 'ATSSVLFusionHead', 'NASFCOSHead')


def list_single_stage_configs():
    """For each dense head, the config with the shortest name."""
    paths = {}
    for path in sorted(CONFIGS.rglob('*.py'), key=lambda path: (len(path.name), path)):
        if head := re.search(r"\n    bbox_head=dict\(\s*(?:_delete_=True,\s*)?type='(\w+)'", path.read_text()):
            paths.setdefault(head[1], path)
    return {head: path for head, path in paths.items() if head not in UNTRIED}


def read_documented_heads(head):
    rows = (ROOT / 'docs/other-detectors.md').read_text().splitlines()
    return next(
        (
            row.split('|')[1].strip()
            for row in rows
            if row.startswith(('| Decoupled', '| Shared', '| None')) and f'`{head}`' in row
        ),
        None,
    )


def make_image(model):
    return torch.zeros(1, 3, 320, 320) if 'SSD' in model.bbox_head.type else torch.zeros(2, 3, 128, 128)


def add_attention(model, detector, decoupled):
    model = copy.deepcopy(model)
    if model.backbone.type == 'ResNet' and isinstance(model.neck, dict) and isinstance(model.neck.in_channels, list):
        model.backbone.base_channels = 8
        model.neck.in_channels = [width // 8 for width in model.neck.in_channels]
    backbone, neck = build(model.backbone), build(model.neck)
    with torch.no_grad():
        widths = [x.shape[1] for x in neck(backbone(make_image(model)))]
    model.neck = dict(type='DSANeck', fpn=model.neck, decoupled=decoupled, channels=widths, levels=[0])
    built = build({**model, 'type': detector})
    if 'SSD' in model.bbox_head.type:  # Until then, its neck's L2Norm holds uninitialised memory.
        built.neck.init_weights()
    return built


def classify_head(model):
    detector = MODELS.get(model.type)
    if not model.get('neck'):
        return 'None'
    own_flow = any(
        getattr(detector, name) is not getattr(SingleStageDetector, name)
        for name in ('loss', 'predict', 'extract_feat')
    )
    for decoupled in (False,) if own_flow else (True, False):
        with contextlib.suppress(DecoupledFeaturesError), torch.no_grad():
            built = add_attention(model, 'DSANet' if decoupled else model.type, decoupled)
            built(make_image(model))
            check_that_the_loss_trains_the_attention(built)
            return 'Decoupled or shared' if decoupled else 'Shared'
    return 'Neither works'


@torch.enable_grad()
def check_that_the_loss_trains_the_attention(model):
    MessageHub.get_current_instance().update_info_dict(dict(epoch=0, iter=0))
    data = make_batch([(300, 300) if 'SSD' in type(model.bbox_head).__name__ else (128, 128)] * 2, classes=2)
    for sample in data['data_samples'] if 'Ins' not in type(model.bbox_head).__name__ else ():
        del sample.gt_instances.masks
    loss = compute_total_loss(model, data)
    gammas = [weight for name, weight in model.named_parameters() if name.endswith('gamma')]
    gradients = torch.stack(torch.autograd.grad(loss, gammas))
    assert loss.isfinite() and gradients.isfinite().all() and gradients.any()


@pytest.mark.parametrize(
    ('head', 'path'), list_single_stage_configs().items(), ids=lambda value: getattr(value, 'stem', value)
)
def test_the_docs_say_which_attention_each_stock_head_takes(head, path):
    model = load_stock_config(path).model
    if not issubclass(MODELS.get(model.type), SingleStageDetector):
        assert head not in (ROOT / 'docs/other-detectors.md').read_text()
        return
    assert classify_head(model) == read_documented_heads(head) is not None
