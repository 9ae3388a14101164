"""For the formats that have one label file for each image."""

import os
from collections import Counter, defaultdict
from functools import lru_cache

from dsanet_mmdet.data.formats.labels import Labels
from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.splits import parse_split_name
from dsanet_mmdet.errors import UserError, format_truncated


def match_images(tree: FileTree, files: list[str]) -> list[str]:
    """Return the image in `tree` for each of `files`. A match outside the other images' directory is refused."""
    images = [tree.find_image(file) for file in files]
    branches = [
        image and _find_branch_directory(os.path.dirname(file), os.path.dirname(image))
        for file, image in zip(files, images, strict=True)
    ]
    branch_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for file, branch in zip(files, branches, strict=True):
        branch_counts[os.path.dirname(file)].update([branch] if branch else [])
    accepted = {
        directory: {parent for parent, _ in counts.most_common(1)} | set(filter(_is_split_directory, counts))
        for directory, counts in branch_counts.items()
    }
    claims = Counter(images)
    if missing := [
        file for file, branch in zip(files, branches, strict=True) if branch not in accepted[os.path.dirname(file)]
    ]:
        raise UserError(
            f'{len(missing):,} label files have no image of their name where the others do: '
            f'{format_truncated(missing)}. Restore those images, or remove these files.'
        )
    if shared := [file for file, image in zip(files, images, strict=True) if claims[image] > 1]:
        raise UserError(
            f'Several label files fit one image: {format_truncated(shared)}. Remove those that are duplicates.'
        )
    return [image for image in images if image]


def note_unlabelled(tree: FileTree, labels: Labels, listed: bool = False) -> None:
    """Count in `labels` the images of `tree` without a label file, unless a list of images is used (`listed`)."""
    used = {picture.path for picture in labels.pictures}
    directories = set(map(os.path.dirname, used))
    unlabelled = sum(os.path.dirname(path) in directories and path not in used for path in tree.images)
    labels.notes['images left out, because they have no label file'] += 0 if listed else unlabelled


@lru_cache(maxsize=4096)
def _find_branch_directory(labels: str, images: str) -> str:
    """Return the first directory on the path `images` that is not on the path `labels`."""
    fork = os.path.commonpath([labels, images])
    return os.path.join(fork, os.path.relpath(images, fork).partition(os.sep)[0])


def _is_split_directory(directory: str) -> bool:
    return parse_split_name(os.path.basename(directory)) is not None
