"""A classification dataset with one directory for each class."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from dsanet_mmdet.data.cache import Arrays, get_cached_arrays
from dsanet_mmdet.data.classes import check_classes
from dsanet_mmdet.data.coco_json import normalize_class_name
from dsanet_mmdet.data.image_check import probe_images, read_file_stamps, refuse_images
from dsanet_mmdet.data.listing import find_images
from dsanet_mmdet.data.reader import list_class_directories
from dsanet_mmdet.errors import UserError, format_truncated


@DATASETS.register_module()
class ClassFolderDataset(BaseDataset):
    """The images in `data_root`/CLASS/, checked before the run.

    Directories are matched to `metainfo['classes']` by name. mmpretrain's `CustomDataset` numbers them in order,
    so that one missing directory shifts the labels of all that follow it.
    """

    def __init__(self, data_root: str, **kwargs: Any) -> None:
        super().__init__(ann_file='', data_root=data_root, **kwargs)

    def load_data_list(self) -> list[dict]:
        root = Path(self.data_root)
        directories = list_class_directories(root)
        classes = self._metainfo.setdefault('classes', tuple(directories))
        check_classes(classes, list(directories), root, training=not self.test_mode)
        labels = {normalize_class_name(name): label for label, name in enumerate(classes)}
        if unknown := [name for name in directories if name not in labels]:
            raise UserError(
                f'{root} has classes that the model does not: {format_truncated(unknown)}. Move those directories.'
            )
        samples = [
            {'img_path': str(path), 'gt_label': labels[name]}
            for name in directories
            for path in find_images(directories[name])
        ]
        stamps = _check_images(root, [sample['img_path'] for sample in samples])  # type: ignore[misc]
        digest = hashlib.sha256(stamps[:, 0].tobytes() + repr([sample['gt_label'] for sample in samples]).encode())
        self.summary = f'{len(samples):,} images (checksum {digest.hexdigest()[:8]})'
        return samples


def _check_images(root: Path, paths: Sequence[str]) -> np.ndarray:
    stamps = read_file_stamps('', list(paths))

    def check() -> Arrays:
        refuse_images(root, list(probe_images(paths)[1].values()), 'Restore or remove these files.')
        return {'stamps': stamps}

    get_cached_arrays(
        f'directories in {os.path.realpath(root)}', check, lambda old: np.array_equal(old['stamps'], stamps)
    )
    return stamps
