"""The data flags, and the names of the splits."""

import re
from pathlib import Path, PurePath
from typing import NamedTuple

FORMAT_NAMES = ('coco', 'yolo', 'voc', 'cvat', 'labelme', 'label-studio')
SPLIT_WORDS = {
    **dict.fromkeys(('train', 'training', 'trainval'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
}


class SplitPaths(NamedTuple):
    annotations: Path  # For class directories, the same as `images`
    images: Path

    @property
    def is_class_directories(self) -> bool:
        return self.annotations == self.images

    @property
    def exist(self) -> bool:
        return self.annotations.exists()


class NamedData(NamedTuple):
    """The data flags."""

    sets: tuple[Path, ...] = ()
    format: str | None = None
    train_ann: Path | None = None
    train_images: Path | None = None
    val_ann: Path | None = None
    val_images: Path | None = None


def parse_split_name(path: str | PurePath) -> str | None:
    """Return 'train', 'val' or 'test' from the innermost component of `path` that names one, or None."""
    for part in reversed(PurePath(path).parts):
        words = re.findall(r'[a-z]+', re.sub(r'(?<=[a-z])(?=[A-Z])', ' ', part).lower())
        if len(named := {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}) == 1:
            return named.pop()
    return None
