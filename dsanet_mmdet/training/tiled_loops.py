"""mmengine's validation and test loops, for a model that sees large images in tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import LOOPS
from mmengine.runner import TestLoop, ValLoop
from mmengine.structures import InstanceData

from dsanet_mmdet.data.tiling import Boxes, Size, Tiling
from dsanet_mmdet.errors import UserError


class TiledLoop:
    """Predicts on tiles of the size `tile`, which overlap by `largest_object`. Both are in resized pixels."""

    def __init__(self, *args: Any, tile: Size, largest_object: float | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tile, self.largest_object = tile, largest_object


@LOOPS.register_module()
class TiledValLoop(TiledLoop, ValLoop):
    def run_iter(self, idx: int, data_batch: dict) -> None:
        _run_iter(self, 'val', idx, data_batch)


@LOOPS.register_module()
class TiledTestLoop(TiledLoop, TestLoop):
    def run_iter(self, idx: int, data_batch: dict) -> None:
        _run_iter(self, 'test', idx, data_batch)


@torch.no_grad()
def _run_iter(loop: Any, stage: str, idx: int, batch: dict) -> None:
    runner = loop.runner
    runner.call_hook(f'before_{stage}_iter', batch_idx=idx, data_batch=batch)
    for image, sample in zip(batch['inputs'], outputs := batch['data_samples'], strict=True):
        tiling = Tiling(image.shape[:0:-1], loop.tile, loop.largest_object)
        step = getattr(runner.model, f'{stage}_step')
        corners, scores, labels = tiling.merge_boxes(
            [_detect(step, image[:, rows, columns]) for rows, columns in tiling.list_windows()]
        )
        corners = corners / np.tile(sample.scale_factor, 2).astype(np.float32)
        columns = map(torch.from_numpy, (corners, scores, labels))
        sample.pred_instances = InstanceData(**dict(zip(('bboxes', 'scores', 'labels'), columns, strict=True)))
    loop.evaluator.process(data_samples=outputs, data_batch=batch)
    runner.call_hook(f'after_{stage}_iter', batch_idx=idx, data_batch=batch, outputs=outputs)


def _detect(step: Callable, tile: torch.Tensor) -> Boxes:
    shape = tuple(tile.shape[1:])
    sample = DetDataSample(metainfo=dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0)))
    predicted = step({'inputs': [tile], 'data_samples': [sample]})[0].pred_instances
    if 'masks' in predicted:
        raise UserError('Masks cannot be put together from tiles. Pass --tile off.')
    return Boxes.from_instances(predicted)
