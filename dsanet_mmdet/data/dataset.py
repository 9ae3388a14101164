"""A COCO dataset that accepts the variations of real files, and reports what is invalid."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine.dataset.base_dataset import force_full_init

from dsanet_mmdet.data.classes import check_classes
from dsanet_mmdet.data.coco_json import normalize_class_name
from dsanet_mmdet.data.depth import PixelRange
from dsanet_mmdet.data.reader import Split, map_labels_by_name, read_split
from dsanet_mmdet.data.transforms import RandomTile, substitute_safe_steps
from dsanet_mmdet.errors import UserError


@DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """mmdet's `CocoDataset`, with the same arguments, on checked local files.

    Classes are matched by name. The annotations stay in arrays that all workers share, and `data_list` holds
    only row numbers. `cat_ids` has the file's own id for each class.

    Args:
        pixel_range: The values that become black and white, in images of more than 8 bits.
    """

    def __init__(
        self, *args: Any, pipeline: Sequence = (), pixel_range: PixelRange | None = None, **kwargs: Any
    ) -> None:
        self.pixel_range = pixel_range
        super().__init__(*args, pipeline=substitute_safe_steps(pipeline), **{**kwargs, 'serialize_data': False})

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        self.split = read_split(self.ann_file, self.data_prefix.get('img', self.data_root or ''))
        annotations, classes = self.split.annotations, self._metainfo['classes']
        ids = dict(zip(annotations.class_names.tolist(), annotations.class_ids.tolist(), strict=True))
        check_classes(classes, list(ids), self.split.title, training=not self.test_mode)
        self.cat_ids = [ids.get(normalize_class_name(name)) for name in classes]
        if len(self._metainfo.get('palette') or ()) < len(classes):
            self._metainfo['palette'] = 'random'
        self.labels = map_labels_by_name(annotations, classes)
        self.is_used = self.split.usable & (self.labels >= 0)
        self.data_list, self.filtered = self._filter_rows(self.split)
        for step in self.pipeline.transforms:
            if isinstance(step, RandomTile):  # An epoch then sees about all of each image.
                self.data_list = self.data_list.repeat(step.count_tiles(self.split.files.sizes[self.data_list]))
        self._fully_initialized: bool = True
        if self._indices is not None:
            self.get_subset_(self._indices)

    @cached_property
    def summary(self) -> str:
        """The counts and a checksum of the images, boxes and labels, which does not depend on their paths."""
        split, rows = self.split, np.flatnonzero(self.is_used)
        columns = (self.data_list, split.files.stamps[:, 0], split.annotations.images[rows], split.corners[rows])
        digest = hashlib.sha256(b''.join(column.tobytes() for column in (*columns, self.labels[rows])))
        return f'{len(self):,} images with {len(rows):,} boxes (checksum {digest.hexdigest()[:8]})'

    def _filter_rows(self, split: Split) -> tuple[np.ndarray, dict[str, int]]:
        """Return the image rows of `split` to use, and the number that each filter removed."""
        filters = {} if self.test_mode else self.filter_cfg or {}
        keep = split.files.sizes.min(1, initial=2**31) >= filters.get('min_size', 0)
        removed = {f'with a side under filter_cfg.min_size={filters.get("min_size")}': int((~keep).sum())}
        if filters.get('filter_empty_gt'):
            has_box = np.isin(np.arange(len(split)), split.annotations.images[self.labels >= 0])
            removed['without boxes (filter_cfg.filter_empty_gt)'] = int((keep & ~has_box).sum())
            keep &= has_box
        removed = {reason: count for reason, count in removed.items() if count}
        is_target = self.is_used & ~split.annotations.crowd & keep[split.annotations.images]
        if not (keep.any() if self.test_mode else is_target.any()):
            raise UserError(self._explain_empty_dataset(split, removed))
        return np.flatnonzero(keep), removed

    def _explain_empty_dataset(self, split: Split, removed: dict[str, int]) -> str:
        boxes = {**split.skipped, 'of other classes': self.labels < 0, 'marked as crowds': split.annotations.crowd}
        causes = [f'{count:,} images {reason}' for reason, count in removed.items()]
        causes += [f'{mask.sum():,} boxes {reason}' for reason, mask in boxes.items() if mask.any()]
        return (
            f'Nothing is left to {"evaluate" if self.test_mode else "train on"} in {split.title}. It has '
            f'{len(split):,} images and {len(self.labels):,} boxes. Removed: {"; ".join(causes) or "nothing"}. '
            "Check that this is the right file, or loosen the dataset's filter_cfg."
        )

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        split, row = self.split, int(self.data_list[idx])
        width, height = split.files.sizes[row].tolist()
        info = {
            'img_path': split.get_image_path(row),
            'img_id': split.annotations.image_ids[row],
            'seg_map_path': None,
            'height': height,
            'width': width,
            'instances': self._build_instances(split.get_box_slice(row)),
            'sample_idx': idx % len(self),
            'ann_file': self.ann_file,
        }
        if self.pixel_range:
            info['pixel_range'] = self.pixel_range
        if not split.files.upright[row]:
            info['ignore_orientation'] = True
        return info

    def _build_instances(self, boxes: slice) -> list[dict]:
        annotations, instances = self.split.annotations, []
        for box in (boxes.start + np.flatnonzero(self.is_used[boxes])).tolist():
            instance = {
                'ignore_flag': int(annotations.crowd[box]),
                'bbox': self.split.corners[box].tolist(),
                'bbox_label': int(self.labels[box]),
            }
            if mask := annotations.segmentations[box]:
                instance['mask'] = mask
            instances.append(instance)
        return instances

    def _get_unserialized_subset(self, indices: Sequence[int] | int) -> np.ndarray:
        return np.asarray(super()._get_unserialized_subset(indices), np.int64)


def unwrap_datasets(dataset: Any) -> list[Any]:
    """Return the datasets inside the mmengine wrapper `dataset`, or a list of `dataset` itself."""
    inner = getattr(dataset, 'datasets', None) or ([dataset.dataset] if hasattr(dataset, 'dataset') else [])
    return [base for wrapped in inner for base in unwrap_datasets(wrapped)] or [dataset]
