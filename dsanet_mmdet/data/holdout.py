"""Selects validation images for a dataset that has none. The selection does not depend on the images' paths."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from dsanet_mmdet.data.reader import Split
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.files import hash_file

HOLDOUT_FRACTION, MAX_IMAGES = 0.2, 2000


def select_holdout(splits: Sequence[Split]) -> list[np.ndarray]:
    """Return a validation mask (I,) for each of `splits`.

    Duplicates stay together, and each class is on both sides where possible.
    """
    groups = _group_duplicates(splits)
    classes = [{name for part, row in group for name in _get_image_classes(splits[part], row)} for group in groups]
    left, target_count = (
        Counter(name for image_classes in classes for name in image_classes),
        min(round(HOLDOUT_FRACTION * len(groups)), MAX_IMAGES) or 1,
    )
    is_held, in_val, total = np.zeros(len(groups), bool), Counter[str](), left.copy()

    def hold_out(group: int) -> None:
        if not is_held[group] and all(left[name] > 1 for name in classes[group]):
            is_held[group] = True
            left.subtract(classes[group])
            in_val.update(classes[group])

    for name in sorted(total, key=lambda name: (total[name], name)):  # The rare classes have the least choice.
        for group in (group for group, image_classes in enumerate(classes) if name in image_classes):
            if in_val[name] >= max(total[name] * target_count // len(groups) // 2, 1):
                break
            hold_out(group)
    for group in range(len(groups)):
        if np.count_nonzero(is_held) >= target_count:
            break
        hold_out(group)
    if not in_val:
        raise UserError(
            f'{splits[0].title} has too few different labelled images to hold some out for validation. Add more, or '
            'train without validation by passing --train-ann and --train-images.'
        )
    masks = [np.zeros(len(split), bool) for split in splits]
    for part, row in (image for group in np.flatnonzero(is_held) for image in groups[group]):
        masks[part][row] = True
    return masks


def _group_duplicates(splits: Sequence[Split]) -> list[list[tuple[int, int]]]:
    """Return shuffled groups of (split index, row) with identical bytes, or that are Roboflow variants of one photo."""
    sizes = Counter(size for split in splits for size in split.files.stamps[:, 0].tolist())
    groups: dict[str, list[tuple[int, int]]] = {}
    for part, split in enumerate(splits):
        for row, (path, size) in enumerate(
            zip(split.files.paths.tolist(), split.files.stamps[:, 0].tolist(), strict=True)
        ):
            original, is_variant, _ = PurePath(path).name.partition('.rf.')
            key = (
                original if is_variant else hash_file(Path(split.get_image_path(row))) if sizes[size] > 1 else str(size)
            )
            groups.setdefault(key, []).append((part, row))
    return [groups[key] for key in sorted(groups, key=lambda key: hashlib.sha256(key.encode()).digest())]


def _get_image_classes(split: Split, row: int) -> set[str]:
    boxes = split.get_box_slice(row)
    return {
        split.annotations.class_names[label] for label in set(split.annotations.classes[boxes][split.usable[boxes]])
    }
