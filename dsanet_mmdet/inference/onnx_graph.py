"""A RetinaNet-style detector as one traceable module, from pixels to the boxes that survive NMS."""

from typing import Any

import torch
from mmdet.models import RetinaHead, RetinaNet
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmengine.model import ImgDataPreprocessor
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.models import ConfRetinaHead, DSANet, FastRetinaHead, TowerAttentionRetinaHead
from dsanet_mmdet.models.guided import GuidedDSANet, GuidedRetinaHead
from dsanet_mmdet.models.head_outputs import UNFILLED

HEADS = (RetinaHead, FastRetinaHead, ConfRetinaHead, TowerAttentionRetinaHead, GuidedRetinaHead)


def refuse_unexportable(model: Any) -> None:
    """Raise an error that names the part of `model` which cannot be exported, if there is one."""

    def refuse(what: str) -> None:
        raise UserError(f'{what} cannot be exported. Export covers RetinaNet and DSANet with a RetinaNet head.')

    if type(model) not in (RetinaNet, DSANet, GuidedDSANet):
        refuse(f'The detector {type(model).__name__}')
    head, cfg = model.bbox_head, model.test_cfg
    if type(head) not in HEADS:
        refuse(f'The head {type(head).__name__}')
    if type(head.bbox_coder) is not DeltaXYWHBBoxCoder:
        refuse(f'The coder {type(head.bbox_coder).__name__}')
    if not head.use_sigmoid_cls:
        refuse(f'The softmax of {type(head.loss_cls).__name__}')
    for module in model.modules():
        if type(module).__module__.startswith('mmcv.ops'):
            refuse(f'The compiled op {type(module).__name__}')
    if cfg.nms.get('type', 'nms') != 'nms' or cfg.nms.keys() - {'type', 'iou_threshold'}:
        refuse(f'test_cfg.nms={dict(cfg.nms)}')
    if cfg.get('min_bbox_size', 0) > 0 or cfg.get('nms_pre', -1) < 1:
        refuse('A test_cfg with min_bbox_size above 0, or without nms_pre,')


class OnnxDetector(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.head: Any = _convert_head(model.bbox_head)

    def forward(self, images: Tensor, score_floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return boxes (P, 4), scores, labels and image indices (P,) above `score_floor` in `images` (B, H, W, 3)."""
        head, cfg = self.head, self.model.test_cfg
        bgr = images.float().permute(0, 3, 1, 2)[:, [2, 1, 0]]  # TensorRT transposes no integers.
        inputs = ImgDataPreprocessor.forward(self.model.data_preprocessor, {'inputs': bgr})['inputs']
        outputs = head.collect_outputs(*head.forward_for_prediction(self.model.extract_feat(inputs)))
        size = torch.stack([torch.full((), images.shape[axis]) for axis in (2, 1)])[None]
        settings = {**cfg, 'score_thr': score_floor}
        boxes, scores, labels = head.select_candidates(outputs, size, settings)

        # As in mmcv, each class gets its own coordinate offset, so that one NMS pass serves all classes.
        apart = boxes + labels[..., None] * (boxes.abs().max() * 2 + 1)
        limits = [torch.tensor([value]) for value in (cfg.max_per_img, float(cfg.nms.iou_threshold), UNFILLED / 2)]
        kept = torch.onnx.ops.symbolic(
            'NonMaxSuppression', [apart, scores[:, None], *limits], dtype=torch.int64, shape=[images.shape[0] * 2, 3]
        )
        image, row = kept[:, 0], kept[:, 2]
        return boxes[image, row], scores[image, row], labels[image, row], image


def _convert_head(head: RetinaHead) -> FastRetinaHead:
    """Return one of our heads that shares the layers of `head`. A stock head's post-processing does not export."""
    if isinstance(head, FastRetinaHead):
        return head
    with DefaultScope.overwrite_default_scope('mmdet'):
        converted = FastRetinaHead(head.num_classes, head.in_channels, stacked_convs=0)
    for name in ('cls_convs', 'reg_convs', 'retina_cls', 'retina_reg', 'loss_cls', 'prior_generator', 'bbox_coder'):
        setattr(converted, name, getattr(head, name))
    return converted
