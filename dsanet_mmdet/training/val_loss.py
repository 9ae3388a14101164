"""The training loss, on some of the validation images."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from mmdet.models import RetinaHead
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dsanet_mmdet.training.hooks import AFTER_CUSTOM_HOOKS

if TYPE_CHECKING:
    from dsanet_mmdet.training.runner import DSARunner

MAX_IMAGES = 32  # Each costs a second pass through the network.
MIN_VISIBLE_FRACTION = 0.25  # Of a box that the edge of a tile cuts


@HOOKS.register_module()
class ValLossHook(Hook):
    """Logs the loss of a RetinaNet head. Other heads change their loss in eval mode, or need all devices for it."""

    priority = AFTER_CUSTOM_HOOKS

    def __init__(self, tile: tuple[int, int] | None = None) -> None:
        self.tile = tile

    def before_val_epoch(self, runner: 'DSARunner') -> None:
        has_plain_loss = isinstance(getattr(runner.bare_model, 'bbox_head', None), RetinaHead)
        is_enabled = runner.is_training and has_plain_loss
        loader = runner.val_dataloader
        self.interval = max(len(loader) * (loader.batch_size or 1) // MAX_IMAGES, 1) if is_enabled else 0
        self.losses: list[torch.Tensor] = []

    @torch.no_grad()
    def after_val_iter(self, runner: 'DSARunner', batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.interval and batch_idx % self.interval == 0 and is_main_process():
            model, tile = runner.bare_model, self.tile
            pairs = zip(data_batch['inputs'], data_batch['data_samples'], strict=True)
            inputs, samples = map(list, zip(*(_convert_to_training_sample(*pair, tile) for pair in pairs), strict=True))
            batch = model.data_preprocessor({'inputs': inputs, 'data_samples': samples})
            self.losses.append(model.parse_losses(model(**batch, mode='loss'))[0])

    def after_val_epoch(self, runner: 'DSARunner', metrics: dict) -> None:
        if self.losses:
            runner.visualizer.add_scalars({'val_loss': torch.stack(self.losses).mean().item()}, step=runner.iter)


def _convert_to_training_sample(
    image: torch.Tensor, sample: Any, tile: tuple[int, int] | None
) -> tuple[torch.Tensor, Any]:
    """Return `image` (3, H, W), or one `tile` of it, and its `sample` with the boxes in resized pixels."""
    sample, size = copy.deepcopy(sample), torch.tensor(image.shape[:0:-1])
    truth, extent = sample.gt_instances.cpu(), torch.minimum(size, torch.tensor(tile)) if tile else size
    boxes = get_box_tensor(truth.bboxes) * torch.tensor(sample.scale_factor).repeat(2)
    start = torch.minimum((boxes[0, :2] - extent / 2).clamp(min=0), size - extent).long() if len(boxes) else 0 * size
    truth.bboxes = torch.minimum((boxes - start.repeat(2)).clamp(min=0), extent.repeat(2))
    whole, inside = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (boxes, truth.bboxes))
    (x, y), (width, height) = start.tolist(), extent.tolist()
    sample.gt_instances = truth[inside > MIN_VISIBLE_FRACTION * whole]
    sample.set_metainfo({'img_shape': (height, width)})
    return image[:, y : y + height, x : x + width], sample
