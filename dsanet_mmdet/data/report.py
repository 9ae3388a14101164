"""Describes a checked split, and every record that is changed or skipped."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsanet_mmdet.data.coco_json import normalize_class_name
from dsanet_mmdet.data.dataset import CheckedCocoDataset, unwrap_datasets
from dsanet_mmdet.data.reader import Split, map_labels_by_name
from dsanet_mmdet.errors import format_truncated
from dsanet_mmdet.files import hash_file


def describe_datasets(datasets: Sequence[Any], classes: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield a log level and a message for each checked one of `datasets`, for a model with `classes`."""
    checked = [
        base for dataset in datasets for base in unwrap_datasets(dataset) if isinstance(base, CheckedCocoDataset)
    ]
    for dataset in checked:
        yield logging.INFO, '\n'.join(describe(dataset.split, classes, dataset.filtered))
        for train in checked if dataset.test_mode else ():
            overlaps = () if train.test_mode else describe_overlap(train.split, dataset.split)
            yield from ((logging.WARNING, overlap) for overlap in overlaps)


def describe(split: Split, classes: Sequence[str], filtered: dict[str, int]) -> list[str]:
    """Return a summary line for `split`, and a line for each adjustment. `filtered` counts images by filter."""
    annotations, files = split.annotations, split.files
    names, model_classes = annotations.class_names.tolist(), [normalize_class_name(name) for name in classes]
    others = format_truncated(repr(name) for name in names if name not in model_classes)
    counts = {
        'images without boxes': len(split) - len(np.unique(annotations.images)),
        **{f'images left out of training, {why}': count for why, count in filtered.items()},
        'images found under another path than their file_name': files.searched.sum(),
        'images turned upright, as their EXIF data says': (files.upright & (files.orientations != 1)).sum(),
        'images labelled without their EXIF rotation, and read so': (~files.upright).sum(),
        'images with more than 8 bits': (files.levels[:, 1] >= 0).sum(),
        'boxes marked difficult, which are trained on but never missed': annotations.difficult.sum(),
        'crowd regions, which are neither trained on nor missed': annotations.crowd.sum(),
        'boxes that stick out of their image, clipped for training': split.clipped.sum(),
        **{f'boxes {why}, skipped in training': mask.sum() for why, mask in split.skipped.items()},
    }
    lines = [f'{split.title}: {len(split):,} images, {len(annotations.boxes):,} boxes, {len(names):,} classes']
    lines += [f'  {what}: {count:,}' for what, count in counts.items() if count]
    if others:
        left_out = (map_labels_by_name(annotations, classes) < 0).sum()
        lines.append(f'  boxes left out, of classes that the model does not have ({others}): {left_out:,}')
    if lacking := [name for name in model_classes if name not in names]:
        lines.append(f'  classes of the model that are not in this file: {format_truncated(map(repr, lacking))}')
    return lines + [f'  {note}' for note in annotations.notes.tolist()]


def describe_overlap(train: Split, val: Split) -> list[str]:
    """Return a message on the images of `val` whose bytes are also in `train`, or an empty list."""
    train_keys, val_keys = _compute_fingerprints(train), _compute_fingerprints(val)
    in_train = {_hash_image(train, row) for row in np.flatnonzero(np.isin(train_keys, val_keys)).tolist()}
    suspects = np.flatnonzero(np.isin(val_keys, train_keys)).tolist()
    shared = [val.files.paths[row] for row in suspects if _hash_image(val, row) in in_train]
    return (
        [f'Images in both splits, which flatter the AP: {len(shared):,} ({format_truncated(shared)})'] if shared else []
    )


def _compute_fingerprints(split: Split) -> np.ndarray:
    """Return a key (I,) of each image's byte and pixel counts. Files with different keys need no hashing."""
    return split.files.stamps[:, 0] * 2**28 + split.files.sizes.prod(1)


def _hash_image(split: Split, row: int) -> str:
    return hash_file(Path(split.get_image_path(row)))
