"""Pipeline steps that take any image that passed the check."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import mmcv
import numpy as np
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmdet.datasets.transforms import PackDetInputs, RandomCrop, Resize
from mmdet.registry import TRANSFORMS

from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.images import read_image

MIN_VISIBLE_FRACTION = 0.25  # Of a box that a tile cuts
PER_BOX = ('gt_bboxes', 'gt_bboxes_labels', 'gt_ignore_flags')


@TRANSFORMS.register_module()
class LoadCheckedImage(LoadImageFromFile):
    """Loads a colour image the way that the check read it, so that its boxes and pixels line up.

    Args:
        keep_bytes: Of decoded images, for a next step that changes no pixel. A huge image is needed many times.
    """

    def __init__(self, keep_bytes: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.free_bytes = keep_bytes
        self.kept: dict[str, np.ndarray] = {}

    def transform(self, results: dict) -> dict:
        if (image := self.kept.get(path := results['img_path'])) is None:
            image = read_image(path, not results.get('ignore_orientation'), results.get('pixel_range'))
            if image.nbytes <= self.free_bytes:
                self.kept[path], self.free_bytes = image, self.free_bytes - image.nbytes
        results['img'] = image.astype(np.float32) if self.to_float32 else image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class ResizeAnyShape(Resize):
    """mmdet's `Resize`, except that the short side of a very long image stops at one pixel, not at none.

    Args:
        zoom_range: The least and greatest factor, whatever `scale` would ask for. A sample's own 'zoom' overrules both.
    """

    def __init__(self, *args: Any, zoom_range: tuple[float, float] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.zoom_range = zoom_range

    def _resize_img(self, results: dict) -> None:
        old_size, zoom = results['img'].shape[1::-1], results.get('zoom')
        if not zoom and self.zoom_range:
            zoom = float(compute_zooms(results['scale'], np.array(old_size), self.zoom_range))
        if not zoom and (not self.keep_ratio or min(mmcv.rescale_size(old_size, results['scale'])) > 0):
            return super()._resize_img(results)
        width, height = (max(side, 1) for side in mmcv.rescale_size(old_size, zoom or results['scale']))
        results['img'] = mmcv.imresize(results['img'], (width, height), interpolation=self.interpolation)
        results.update(img_shape=(height, width), scale_factor=(width / old_size[0], height / old_size[1]))
        return None


@TRANSFORMS.register_module()
class RandomTile(BaseTransform):
    """A square of `side` pixels from the image as `ResizeAnyShape` would make it, times a random ratio.

    Only the square is resized. Every other one holds an object, however few of them the image has.
    """

    def __init__(
        self, scale: tuple[int, int], zoom_range: tuple[float, float], ratio_range: tuple[float, float], side: int
    ) -> None:
        self.scale, self.zoom_range, self.ratio_range, self.side = scale, zoom_range, ratio_range, side

    def count_tiles(self, sizes: np.ndarray) -> np.ndarray:
        """Return the number of tiles (I,) that equals the area of each image of `sizes` (I, 2)."""
        resized = sizes * compute_zooms(self.scale, sizes, self.zoom_range)[:, None]
        return np.maximum(resized / self.side, 1).prod(1).round().astype(np.int64)

    def transform(self, results: dict) -> dict:
        size, boxes = np.array(results['img'].shape[1::-1]), results['gt_bboxes']
        zoom = float(compute_zooms(self.scale, size, self.zoom_range)) * np.random.uniform(*self.ratio_range)
        extent = np.minimum(round(self.side / zoom), size)
        # Chosen by a point inside it, so that the image's borders are seen as often as its middle.
        point = np.random.random(2) * size
        if len(boxes) and np.random.random() < 0.5:
            point = boxes.centers[np.random.randint(len(boxes))].numpy()
        x, y = np.clip(point - np.random.uniform(0.1, 0.9, 2) * extent, 0, size - extent).astype(int).tolist()
        results['img'], whole = results['img'][y : y + extent[1], x : x + extent[0]], boxes.areas
        boxes.translate_([-x, -y])
        boxes.clip_(results['img'].shape[:2])
        kept = (boxes.areas > MIN_VISIBLE_FRACTION * whole).numpy()
        results.update({name: results[name][kept] for name in PER_BOX if name in results}, zoom=zoom)
        return ResizeAnyShape(scale=self.scale, keep_ratio=True)(results)


@TRANSFORMS.register_module()
class RandomZoom(BaseTransform):
    """Resizes within `scale` times a random ratio, and crops to the size that a ratio of 1 gives.

    So every step costs the same, where a batch of mmdet's `RandomResize` is padded to its largest draw.

    Args:
        max_side: No side of the crop is longer. Small objects can then be learnt at a large `scale`, at little cost.
    """

    def __init__(self, scale: tuple[int, int], ratio_range: tuple[float, float], max_side: int) -> None:
        self.scale, self.ratio_range, self.max_side = tuple(scale), ratio_range, max_side

    def transform(self, results: dict) -> dict:
        size = mmcv.rescale_size(results['img'].shape[1::-1], self.scale)
        crop = RandomCrop(tuple(min(max(side, 1), self.max_side) for side in size), allow_negative_crop=True)
        ratio = np.random.uniform(*self.ratio_range)
        resize = ResizeAnyShape(scale=tuple(round(side * ratio) for side in self.scale), keep_ratio=True)
        return crop(resize(results))


def substitute_safe_steps(pipeline: Sequence) -> list:
    """Return a copy of `pipeline` in which the steps of this module replace their stock equivalents."""
    return _replace_steps(copy.deepcopy(list(pipeline)))


def _replace_steps(steps: Any) -> Any:
    if isinstance(steps, list):
        for step in steps:
            _replace_steps(step)
    elif isinstance(steps, dict):
        _replace_steps(steps.get('transforms'))
        if steps.get('type') == 'LoadImageFromFile' and steps.get('color_type', 'color') == 'color':
            steps['type'] = 'mmdet.LoadCheckedImage'
        elif steps.get('type') == 'PackDetInputs':
            default_keys = inspect.signature(PackDetInputs).parameters['meta_keys'].default
            steps['meta_keys'] = (
                *steps.get('meta_keys', default_keys),
                'ignore_orientation',
                'ann_file',
                'pixel_range',
            )
        elif steps.get('type') == 'Resize':
            steps['type'] = 'mmdet.ResizeAnyShape'
        elif steps.get('type') in ('RandomResize', 'RandomChoiceResize'):
            steps.setdefault('resize_type', 'mmdet.ResizeAnyShape')
    return steps
