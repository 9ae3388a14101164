"""Compares the classes that a config names with those in a file."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dsanet_mmdet.data.coco_json import normalize_class_name
from dsanet_mmdet.errors import UserError, format_truncated, suggest_nearest


def check_classes(classes: Sequence[str] | str, in_file: list[str], path: str | Path, training: bool) -> None:
    """Compare the model's `classes` with those `in_file` at `path`.

    For `training` the file must have them all, and for evaluation it may lack some.
    """
    if not in_file:
        raise UserError(f'{path} has no categories. Export the labels again, with their classes.')
    if isinstance(classes, str):
        suggestion = suggest_nearest(classes, in_file)
        raise UserError(
            f"The config's classes are the one string {classes!r}, not a tuple: a comma is missing. The nearest "
            f'name in {path} is {suggestion!r}, so write classes=({suggestion!r},).'
        )
    names = [normalize_class_name(name) for name in classes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"The config's classes repeat {format_truncated(map(repr, repeated))}. Name each class once.")
    missing = [name for name in names if name not in in_file]
    spellings = {_normalize_name(name) for name in in_file if name not in names}
    if not training and len(missing) < len(names):
        missing = [name for name in missing if _normalize_name(name) in spellings]
    if missing:
        others = [name for name in in_file if name not in names] or in_file
        listed = format_truncated((f'{name!r} (nearest: {suggest_nearest(name, others)!r})' for name in missing[:5]), 5)
        raise UserError(
            f"{len(missing)} of the model's classes are not in {path}: {listed}. That file has "
            f'{format_truncated(map(repr, in_file), 10)}. Correct the names, or pass --data DIR to take the classes '
            'from the data.'
        )


def _normalize_name(name: str) -> str:
    return ''.join(filter(str.isalnum, name.casefold()))
