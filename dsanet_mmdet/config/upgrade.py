"""Puts a trained detector into a config of ours, and adds the parts that fit it."""

import copy

from mmengine.config import Config

from dsanet_mmdet.config import datasets, parts
from dsanet_mmdet.data.preprocessing import find_resize_step
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.nested import get_type_name, iter_sections
from dsanet_mmdet.runs.record import ModelRecord

# They add nothing to `SingleStageDetector`, so `DSANet` can replace them.
PLAIN_SINGLE_STAGE = ('RetinaNet', 'ATSS', 'FCOS', 'GFL', 'FSAF', 'FOVEA', 'AutoAssign', 'SingleStageDetector')
HEADS_WITH_TOWERS = ('RetinaHead', 'FastRetinaHead', 'ConfRetinaHead', 'FreeAnchorRetinaHead', 'ATSSHead', 'FCOSHead')
HEADS_WITH_TOWERS += ('GFLHead', 'FSAFHead', 'FoveaHead', 'AutoAssignHead')  # type: ignore[assignment]
PYRAMIDS = ('FPN', 'PAFPN')


def build_upgrade_config(recipe: Config, record: ModelRecord) -> Config:
    """Return a config with the data and schedule of `recipe`, and the model and test scale of `record`."""
    if record.scope != 'mmdet' or not record.test_pipeline:
        raise UserError('This is not a detector with a test pipeline. Name its config in the command.')
    cfg = copy.deepcopy(recipe)
    cfg.model, resize = record.model, find_resize_step(record.test_pipeline)
    has_masks = any('mask_head' in section for section in iter_sections(record.model))
    for dataset in parts.find_datasets(cfg, 'val', 'test'):
        dataset['pipeline'] = record.test_pipeline
    for step in parts.find_steps(cfg, 'train'):
        if get_type_name(step) == 'LoadAnnotations':
            step['with_mask'] = has_masks
        elif get_type_name(step) == 'Resize':
            step.update(
                resize or next((stored for stored in record.test_pipeline if get_type_name(stored) == 'Resize'), {})
            )
    cfg.tta_pipeline = None  # The recipe's is for its own size.
    datasets.set_classes(cfg, record.classes)
    return cfg


def add_parts(stock: Config, attention: dict) -> tuple[Config, list[str]]:
    """Return `stock` with the parts that fit it, and their names.

    Its initial results are unchanged. `attention` configures the attention modules.
    """
    model, added = (cfg := copy.deepcopy(stock)).model, []
    head = model.get('bbox_head') or {}
    if get_type_name(model.get('backbone') or {}) == 'ResNet':
        model.backbone.type = 'SPAResNet'
        added.append('SPA gates')
    if isinstance(neck := model.get('neck'), dict) and get_type_name(neck) in PYRAMIDS:
        is_decoupled = get_type_name(model) in PLAIN_SINGLE_STAGE and get_type_name(head) in HEADS_WITH_TOWERS
        is_decoupled &= not head.get('with_deform')  # FoveaBox then aligns the input of its classification tower.
        # From P4 up, as in the paper. The pyramid of a two-stage detector starts a level lower.
        first = max(2 - neck.get('start_level', 0), 0) if len(neck['in_channels']) == 4 else 1
        levels = list(range(first, neck['num_outs']))
        model.neck = dict(type='DSANeck', fpn=neck, decoupled=is_decoupled, levels=levels, attention=attention)
        model.update({'type': 'DSANet'} if is_decoupled else {})
        added.append('decoupled self-attention' if is_decoupled else 'self-attention')
    if get_type_name(head) in ('RetinaHead', 'FastRetinaHead') and head.get('loss_cls', {}).get('use_sigmoid', True):
        head['type'] = 'ConfRetinaHead'
        added.append('object confidence')
    if not added:
        raise UserError(
            f'None of the parts can be added to this {get_type_name(model)}: they need a plain ResNet, FPN or '
            'RetinaHead. To fine-tune it as it is, train its config with --cfg-options load_from=FILE.'
        )
    return cfg, added
