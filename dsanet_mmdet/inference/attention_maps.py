"""Visualizes the attention of one query: one row of the attention matrix, never the whole matrix."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from matplotlib import colormaps
from mmengine.dataset import pseudo_collate
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn

from dsanet_mmdet.data.drawing import draw_boxes, load_font, tile_images
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.detector import Detector
from dsanet_mmdet.models.attention import Placement, find_attention_modules

TASKS = {'cls': 'Classification', 'reg': 'Regression', 'shared': 'Both tasks'}
CELLS_PER_OBJECT = 5  # RetinaNet's anchors are 4 to 6.3 strides wide.
MIN_CONTRAST = 2  # The brightest colour is at least this many times uniform, so flat attention looks flat.
SIDE = 640


class AttentionMap(NamedTuple):
    placement: Placement
    weights: np.ndarray  # (H, W), which sum to 1
    cell: tuple[float, float]  # A cell's width and height, in the image's pixels
    output_ratio: float  # The size of what the module adds, over that of its input


def find_viewable_modules(detector: Detector) -> list[Placement]:
    """Return the attention modules of `detector` that belong to one level, or raise an error if there are none."""
    if not hasattr(detector, 'model'):
        raise UserError('--attention needs a checkpoint, and not an ONNX file.')
    if not (placements := [placement for placement in find_attention_modules(detector.model) if placement.stride]):
        raise UserError(
            '--attention needs a model with self-attention in a DSANeck, and this one has none. Train '
            'dsanet-conf_coco-r50_fpn_finetune for one that has.'
        )
    return placements


@torch.no_grad()
def compute_attention_maps(detector: Detector, bgr: np.ndarray, box: Sequence[float]) -> list[AttentionMap]:
    """Return each task's weights from the centre of `box` in `bgr` (H, W, 3), on the level that fits its size."""
    sample = detector.predictor.preprocess(bgr)
    zoom_x, zoom_y = sample['data_samples'].scale_factor
    x1, y1, x2, y2 = box
    size = max(math.sqrt((x2 - x1) * zoom_x * (y2 - y1) * zoom_y), 1)
    placements = find_viewable_modules(detector)
    stride = min(
        (placement.stride or 1 for placement in placements), key=lambda s: abs(math.log(CELLS_PER_OBJECT * s / size))
    )
    maps = []

    def record_map(placement: Placement, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        x = inputs[0]
        step = stride * placement.module.stride
        row, column = int((y1 + y2) / 2 * zoom_y / step), int((x1 + x2) / 2 * zoom_x / step)
        weights = placement.module.compute_query_weights(x, row, column)[0].cpu().numpy()
        output_ratio = float((output.float() - x).norm() / x.float().norm())
        maps.append(AttentionMap(placement, weights, (step / zoom_x, step / zoom_y), output_ratio))

    hooks = [
        placement.module.register_forward_hook(partial(record_map, placement))
        for placement in placements
        if placement.stride == stride
    ]
    try:
        detector.model.extract_feat(detector.model.data_preprocessor(pseudo_collate([sample]))['inputs'])
    finally:
        for hook in hooks:
            hook.remove()
    return maps


def draw_attention(bgr: np.ndarray, maps: Sequence[AttentionMap], box: Sequence[float], caption: str) -> Image.Image:
    """Return the `maps` side by side over `bgr` (H, W, 3), on one colour scale, with `box` and its `caption`."""
    zoom = SIDE / max(bgr.shape[:2])
    size = (max(round(bgr.shape[1] * zoom), 1), max(round(bgr.shape[0] * zoom), 1))
    grey = cv2.cvtColor(cv2.resize(bgr, size, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2GRAY)
    peaks = [float(weights.max() * weights.size) for _, weights, *_ in maps]
    panels = []
    for (placement, weights, cell, output_ratio), peak in zip(maps, peaks, strict=True):
        covered = tuple(math.ceil(count * side * zoom) for count, side in zip(weights.shape[::-1], cell, strict=True))
        heat = cv2.resize(weights * weights.size / max(*peaks, MIN_CONTRAST), covered)[: size[1], : size[0]]
        blend = 0.35 * grey[..., None] + 0.65 * 255 * colormaps['inferno'](heat)[..., 2::-1]
        panel = draw_boxes(blend.astype(np.uint8), zoom * np.array([box]), [0], [caption])
        x, y = zoom * (box[0] + box[2]) / 2, zoom * (box[1] + box[3]) / 2
        ImageDraw.Draw(panel).ellipse((x - 4, y - 4, x + 4, y + 4), fill='cyan', outline='black')
        panel = ImageOps.expand(panel, (0, 28, max(560 - panel.width, 0), 0), 'white')
        title = f'{TASKS[placement.task]}, {placement.name.partition("_")[0]}: γ = {float(placement.module.gamma):.3f}'
        ImageDraw.Draw(panel).text(
            (2, 4), f'{title}, adds {output_ratio:.0%}, peak {peak:.1f} × uniform', 'black', load_font(16)
        )
        panels.append(panel)
    return tile_images(panels, columns=2)
