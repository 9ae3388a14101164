"""mmdet's RetinaHead, with the same weights and results, working on whole batches."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmdet.models import RetinaHead, losses
from mmdet.models.task_modules import AnchorGenerator, PseudoSampler
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import InstanceList, OptInstanceList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dsanet_mmdet.layers.focal_loss import split_off_background
from dsanet_mmdet.models.adaptive_matching import AdaptiveAssigner
from dsanet_mmdet.models.anchor_matching import BACKGROUND, AnchorGrid, is_plain_max_iou, match_anchors
from dsanet_mmdet.models.candidates import Candidates, select_best_pairs
from dsanet_mmdet.models.head_outputs import UNFILLED, DenseAnchorValues, HeadOutputs, flatten_anchors
from dsanet_mmdet.models.positives import Positives

# Sums over boxes, so leaving out the anchors of weight 0 changes nothing.
BOXWISE_LOSSES = (losses.L1Loss, losses.SmoothL1Loss, losses.IoULoss, losses.GIoULoss, losses.DIoULoss)
# A `TowerRunner` replaces the calls of these.
BYPASSED_METHODS = (
    'forward',
    'forward_single',
    'forward_for_prediction',
    'run_towers',
    'loss_by_feat',
    'predict_by_feat',
)

# A backend's function from a head and its input features to the values that `forward` would give
type TowerRunner = Callable[['FastRetinaHead', Sequence], HeadOutputs]

_get_anchor_grid = lru_cache(maxsize=32)(AnchorGrid.build)


@MODELS.register_module()
class FastRetinaHead(RetinaHead):
    """A `RetinaHead` whose targets, losses and candidate search never loop over images or boxes.

    That covers RetinaNet's own assigner, sampler and focal loss, and `AdaptiveAssigner`. A config with others
    gets mmdet's code. Losses and decoding run in fp32, whatever precision `forward` gives.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loss_runner: TowerRunner | None = None
        self.prediction_runner: TowerRunner | None = None

    def run_towers(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last features of the classification and regression towers, for one level x (B, C, H, W)."""
        return run_tower(self.cls_convs, x), run_tower(self.reg_convs, x)

    def get_class_predictors(self) -> list[nn.Module]:
        """Return the layers that read the classification tower."""
        return [self.retina_cls]

    def has_plain_towers(self) -> bool:
        """Return whether every layer is a 3×3 convolution, with a ReLU and no norm, as a `TowerRunner` needs."""
        layers = [*self.cls_convs, *self.reg_convs]
        if not all(type(layer) is ConvModule and not layer.with_norm and layer.with_activation for layer in layers):
            return False
        convs = [*(layer.conv for layer in layers), *self.get_class_predictors(), self.retina_reg]
        return (
            self.conv_cfg is None
            and all(type(layer.activate) is nn.ReLU for layer in layers)
            and all(map(_is_plain_3x3, convs))
        )

    def list_overridden_methods(self) -> list[str]:
        """Return those of `BYPASSED_METHODS` that a subclass overrides, and that a `TowerRunner` would so skip."""
        # A class that defines `get_class_predictors` thereby declares that its own methods are equivalent.
        described = next(cls for cls in type(self).__mro__ if 'get_class_predictors' in vars(cls))
        return [name for name in BYPASSED_METHODS if getattr(type(self), name) is not getattr(described, name)]

    def forward_for_prediction(self, x: Sequence) -> tuple:
        """Return the outputs of `forward`, as `predict_by_feat` is to read them."""
        return self(x)

    def collect_outputs(
        self, cls_scores: list[Tensor], bbox_preds: list[Tensor], score_factors: list[Tensor] | None = None
    ) -> HeadOutputs:
        """Return the outputs of `forward` as one value."""
        box_deltas = [DenseAnchorValues(level, self.bbox_coder.encode_size) for level in bbox_preds]
        return HeadOutputs(cls_scores, box_deltas, tuple(level.shape[-2:] for level in cls_scores), score_factors)

    def loss(self, x: Sequence, batch_data_samples: SampleList) -> dict:
        """Return the named losses of the pyramid `x` against the labels in `batch_data_samples`."""
        if self.loss_runner is None or not self.has_batched_recipe():
            return super().loss(x, batch_data_samples)
        targets, _, metas = unpack_gt_instances(batch_data_samples)
        return self.compute_losses(self.loss_runner(self, x), targets, metas)

    def predict(self, x: Sequence, batch_data_samples: SampleList, rescale: bool = False) -> InstanceList:
        """Return each image's detections for the pyramid `x`, in original pixels if `rescale`."""
        metas = [sample.metainfo for sample in batch_data_samples]
        if self.prediction_runner is None:
            options: dict[str, Any] = dict(batch_img_metas=metas, rescale=rescale)
            return self.predict_by_feat(*self.forward_for_prediction(x), **options)
        return self.compute_detections(self.prediction_runner(self, x), metas, self.test_cfg, rescale)

    def loss_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict:
        if self.has_batched_recipe():
            return self.compute_losses(
                self.collect_outputs(cls_scores, bbox_preds), batch_gt_instances, batch_img_metas
            )
        outputs = ([level.float() for level in maps] for maps in (cls_scores, bbox_preds))
        return super().loss_by_feat(*outputs, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)

    def has_batched_recipe(self) -> bool:
        """Return whether `compute_losses` supports the anchors, assigner, sampler and losses of this head."""
        return (
            type(self.prior_generator) is AnchorGenerator
            and not self.prior_generator.use_box_type
            and (isinstance(self.assigner, AdaptiveAssigner) or is_plain_max_iou(self.assigner))
            and type(self.sampler) is PseudoSampler
            and self.train_cfg['allowed_border'] < 0
            and self.train_cfg['pos_weight'] <= 0
            and type(self.loss_cls) is losses.FocalLoss
            and not self.loss_cls.activated
            and type(self.loss_bbox) in BOXWISE_LOSSES
        )

    def compute_losses(self, outputs: HeadOutputs, targets: InstanceList, metas: list[dict]) -> dict:
        """Return the named scalar losses of a batch, for a config that `has_batched_recipe`."""
        grid = _get_anchor_grid(self.prior_generator, outputs.level_sizes, outputs.class_logits[0].device)
        boxes = torch.cat([get_box_tensor(target.bboxes) for target in targets])
        labels = torch.cat([target.labels for target in targets])
        image_of_box = torch.tensor(
            [image for image, target in enumerate(targets) for _ in range(len(target))], dtype=torch.long
        )
        image_sizes = torch.tensor([(meta['pad_shape'][1], meta['pad_shape'][0]) for meta in metas])
        image_of_box, image_sizes = (x.to(boxes.device, non_blocking=True) for x in (image_of_box, image_sizes))
        if isinstance(self.assigner, AdaptiveAssigner):
            matches = self.assigner.match(grid, boxes, image_of_box, image_sizes)
        else:
            matches = match_anchors(grid, boxes, image_of_box, image_sizes, self.assigner)

        anchor_counts = [x[0, 0].numel() * self.num_base_priors for x in outputs.class_logits]
        positives = Positives.from_matches(matches, grid.anchors, boxes, anchor_counts)
        # mmdet counts an image without positives as having one.
        normalizer = (matches.boxes >= 0).sum(1).clamp(min=1).sum()
        is_background = (matches.boxes == BACKGROUND).split(anchor_counts, dim=1)
        class_loss = self._compute_class_loss(outputs.class_logits, is_background, positives, labels)
        deltas = positives.select_values(outputs.box_deltas)
        return {
            'loss_cls': class_loss / normalizer,
            'loss_bbox': self._compute_box_loss(deltas, positives) / normalizer,
            **self.compute_extra_losses(outputs, positives, deltas),
        }

    def compute_extra_losses(self, outputs: HeadOutputs, positives: Positives, deltas: Tensor) -> dict:
        """Return a subclass's further losses. `deltas` (P, 4) are the box deltas of the `positives`."""
        return {}

    def _compute_class_loss(
        self, cls_scores: list[Tensor], is_background: Sequence[Tensor], positives: Positives, labels: Tensor
    ) -> Tensor:
        focal = self.loss_cls
        levels = [
            split_off_background(
                flatten_anchors(logits, self.num_classes).flatten(0, 1), mask.flatten(), rows, focal.gamma
            )
            for logits, mask, rows in zip(cls_scores, is_background, positives.rows, strict=True)
        ]
        background = focal.loss_weight * (1 - focal.alpha) * sum(total for total, _ in levels)
        logits = torch.cat([logits for _, logits in levels])
        one_hot = labels[positives.box_indices, None] == torch.arange(self.num_classes, device=labels.device)
        return background + positives.sum_losses(focal(logits, one_hot, reduction_override='none'))

    def _compute_box_loss(self, deltas: Tensor, positives: Positives) -> Tensor:
        if len(deltas) == 0:
            return deltas.sum()  # Zero, but every weight still gets a gradient.
        if self.reg_decoded_bbox:
            predictions, targets = self.decode(positives.anchors, deltas), positives.boxes
        else:
            predictions, targets = deltas, self.bbox_coder.encode(positives.anchors, positives.boxes)
        return positives.sum_losses(self.loss_bbox(predictions, targets, reduction_override='none'))

    def decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        """Return the corners (N, 4) of `anchors` (N, 4) moved by `deltas` (N, 4)."""
        return get_box_tensor(self.bbox_coder.decode(anchors, deltas))

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        score_factors: list[Tensor] | None = None,
        batch_img_metas: Sequence[dict] = (),
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceList:
        outputs = self.collect_outputs(cls_scores, bbox_preds, score_factors)
        return self.compute_detections(
            outputs, batch_img_metas, self.test_cfg if cfg is None else cfg, rescale, with_nms
        )

    @torch.no_grad()
    def compute_detections(
        self, outputs: HeadOutputs, metas: Sequence[dict], cfg: ConfigDict, rescale: bool, with_nms: bool = True
    ) -> InstanceList:
        """Return the boxes, scores and labels of each image. The other arguments are those of `predict_by_feat`."""
        image_sizes = torch.tensor([meta['img_shape'][1::-1] for meta in metas])
        candidates = self.select_candidates(
            outputs, image_sizes.to(outputs.class_logits[0].device, non_blocking=True), cfg
        )
        results = []
        for meta, boxes, scores, labels in zip(metas, *candidates, strict=True):
            filled = (scores > UNFILLED).nonzero()[:, 0]
            instances = InstanceData(bboxes=boxes[filled], scores=scores[filled], labels=labels[filled])
            results.append(self._bbox_post_process(instances, cfg, rescale, with_nms, meta))
        return results

    def select_candidates(self, outputs: HeadOutputs, image_sizes: Tensor, cfg: dict) -> Candidates:
        """Return the input of NMS, for PyTorch and ONNX alike. `image_sizes` (B, 2) are widths and heights."""
        priors = self.prior_generator.grid_priors(outputs.level_sizes, device=outputs.class_logits[0].device)
        compute_scores, levels = partial(self.compute_scores, threshold=cfg.get('score_thr', 0)), []
        for level, anchors in enumerate(priors):
            factors = None if outputs.score_factors is None else flatten_anchors(outputs.score_factors[level], 1)
            logits = self._flatten_class_logits(outputs.class_logits[level])
            scores, rows, labels = select_best_pairs(logits, factors, compute_scores, cfg.get('nms_pre', -1))
            if 'min_score' in cfg:  # Skip box regression for scores at or below it.
                scores = torch.where(scores > cfg['min_score'], scores, UNFILLED)
            deltas = outputs.box_deltas[level].select_candidates(rows, scores)
            levels.append((get_box_tensor(anchors)[rows], deltas, scores, labels))
        anchors, deltas, scores, labels = (torch.cat(column, dim=1) for column in zip(*levels, strict=True))
        boxes = self.decode(anchors.flatten(0, 1), deltas.flatten(0, 1)).reshape(anchors.shape)
        if getattr(self.bbox_coder, 'clip_border', False):
            boxes = torch.minimum(boxes.clamp(min=0), image_sizes.repeat(1, 2)[:, None])
        if cfg.get('min_bbox_size', -1) >= 0:
            scores = torch.where((boxes[..., 2:] > boxes[..., :2]).all(-1), scores, UNFILLED)
        return Candidates(boxes, scores, labels)

    def compute_scores(self, logits: Tensor, factors: Tensor | None, threshold: float | Tensor) -> Tensor:
        """Return the NMS scores of `logits`, or UNFILLED up to `threshold`. Subclasses use the anchors' `factors`."""
        scores = logits.float().sigmoid() if self._has_plain_sigmoid else logits
        return torch.where(scores > threshold, scores, UNFILLED)

    @property
    def _has_plain_sigmoid(self) -> bool:
        return self.use_sigmoid_cls and not getattr(self.loss_cls, 'custom_cls_channels', False)

    def _flatten_class_logits(self, cls_score: Tensor) -> Tensor:
        """Return `cls_score` as logits (B, A, K), or as scores if the activation couples the classes."""
        logits = flatten_anchors(cls_score, self.cls_out_channels)
        if getattr(self.loss_cls, 'custom_cls_channels', False):
            return self.loss_cls.get_activation(logits.flatten(0, 1).float()).unflatten(0, logits.shape[:2])
        return logits if self.use_sigmoid_cls else logits.float().softmax(-1)[..., :-1]


def run_tower(tower: Sequence[nn.Module], x: Tensor) -> Tensor:
    """Return the output of the layers of `tower`, applied in sequence to `x` (B, C, H, W)."""
    for layer in tower:
        x = layer(x)
    return x


def _is_plain_3x3(conv: nn.Module) -> bool:
    geometry = [getattr(conv, name, None) for name in ('kernel_size', 'stride', 'padding', 'dilation', 'groups')]
    return (
        isinstance(conv, nn.Conv2d) and geometry == [(3, 3), (1, 1), (1, 1), (1, 1), 1] and conv.padding_mode == 'zeros'
    )
