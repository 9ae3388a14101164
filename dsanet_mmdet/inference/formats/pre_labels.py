"""What all formats of pre-labels share: a data set with its own copy of each image.

hotcoco's writers are not used: its YOLO file names no splits, and they write past `OutputDirectory`.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple
from xml.etree import ElementTree

import cv2
import numpy as np

from dsanet_mmdet.data.formats.yolo import NAME_FILES
from dsanet_mmdet.data.images import probe_image
from dsanet_mmdet.data.splits import SPLIT_WORDS
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.detections import Detections
from dsanet_mmdet.inference.sources import Frame
from dsanet_mmdet.output_directory import OutputDirectory, iter_numbered_paths

PORTABLE_SUFFIXES = ('.jpg', '.jpeg', '.png')
MAX_NAME_BYTES = 200
NOT_IN_XML = re.compile('[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]')


class Labelled(NamedTuple):
    name: str  # Of the image, in the directory of images
    size: tuple[int, int]
    detections: Detections


class PreLabels:
    """A subclass names the files and directories that it writes, and fills them in `write`."""

    IMAGES = 'images'
    OUTPUT_NAMES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, directory: OutputDirectory, classes: Sequence[str], category_ids: Sequence[int | str]) -> None:
        self.directory, self.classes, self.category_ids = directory, classes, category_ids
        self.images: list[Labelled] | None = []
        if odd := next(filter(NOT_IN_XML.search, classes), None):
            raise UserError(f'The class {odd!r} has a control character, which labelling tools cannot read.')
        names = {name for kind in PreLabels.__subclasses__() for name in (kind.IMAGES, *kind.OUTPUT_NAMES)}
        # A label file with one of these names would be taken for something else.
        self.stems = {Path(name).stem.casefold() for name in (*names, *NAME_FILES, *SPLIT_WORDS)}
        self._back_up_files([directory.path / name for name in names])

    def add(self, frame: Frame, detections: Detections, pixels: np.ndarray) -> None:
        """Copy the image of `frame`, and record its `detections`. `pixels` are at the file's own bit depth."""
        number = '' if frame.number is None else f'_{frame.number:06}'
        ending = '_'.join(frame.source.name.with_suffix('').parts).encode(errors='replace')[-MAX_NAME_BYTES:]
        stem = re.sub(r'^\.|[\0-\x1f\\?]', '_', ending.decode(errors='ignore'))
        stem = next(
            candidate.stem
            for candidate in iter_numbered_paths(Path(f'{stem}{number}.x'))
            if candidate.stem.casefold() not in self.stems
        )
        self.stems.add(stem.casefold())
        suffix = frame.source.path.suffix.lower()
        if frame.number is None and suffix in PORTABLE_SUFFIXES and probe_image(frame.source.path).orientation == 1:
            shutil.copyfile(frame.source.path, path := self.directory.reserve(Path(self.IMAGES, stem + suffix)))
        else:  # Tools differ on EXIF rotation, and most read neither video nor HEIC.
            is_photo = frame.source.is_video or suffix in ('.jpg', '.jpeg', '.heic', '.heif')
            suffix = '.jpg' if is_photo and pixels.dtype == np.uint8 else '.png'
            pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, 2**16 - 1).astype(np.uint16)
            (path := self.directory.reserve(Path(self.IMAGES, stem + suffix))).write_bytes(
                cv2.imencode(suffix, pixels)[1].data
            )
        self.directory.finish(path)
        size = pixels.shape[1], pixels.shape[0]
        boxes = detections.boxes.astype(np.float64).clip(0, size * 2).round(2)
        assert self.images is not None
        self.images.append(
            Labelled(path.name, size, Detections(boxes, detections.scores, detections.labels, detections.names))
        )

    def close(self) -> None:
        """Write the label files, once."""
        images, self.images = self.images, None
        if images:
            self.write(images)
            print(f'Pre-labels for {len(images):,} images: {self.directory.path / self.OUTPUT_NAMES[0]}', flush=True)

    def write(self, images: list[Labelled]) -> None:
        """Write the label files for `images`."""
        raise NotImplementedError

    def save(self, name: str | Path, text: str) -> None:
        """Write `text` to the file `name` in the output directory."""
        (path := self.directory.reserve(name)).write_text(text, encoding='utf-8')
        self.directory.finish(path)

    def save_xml(self, name: str | Path, root: ElementTree.Element) -> None:
        """Write the XML tree `root` to the file `name` in the output directory."""
        ElementTree.indent(root)
        self.save(name, ElementTree.tostring(root, 'unicode') + '\n')

    def _back_up_files(self, paths: list[Path]) -> None:
        """Move earlier output at `paths` to a backup, or raise an error if the user has modified any of it."""
        files = [
            path
            for target in paths
            for path in (target, *target.rglob('*'))
            if os.path.lexists(path) and not path.is_dir()
        ]
        if kept := next((path for path in files if not self.directory.can_modify(path)), None):
            raise UserError(f'--out contains {kept}, which is an input or was modified. Choose another directory.')
        for path in files:
            self.directory.move_to_backup(path)


def add_element(parent: ElementTree.Element, tag: str, **texts: object) -> ElementTree.Element:
    """Append and return a child `tag` of `parent`, with a text element for each of `texts`."""
    child = ElementTree.SubElement(parent, tag)
    for name, text in texts.items():
        ElementTree.SubElement(child, name).text = str(text)
    return child
