"""Finds the file for a `file_name`, which may be a path on the machine where the labelling was done."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from dsanet_mmdet.data.listing import is_hidden, list_files
from dsanet_mmdet.errors import format_truncated
from dsanet_mmdet.output_directory import is_auxiliary_directory

FOREIGN_PATH = re.compile(r'[/\\]|\.\.|\w+:')


class ImageMatch(NamedTuple):
    path: str  # To be joined to the directory
    was_searched: bool = False
    problem: str = ''


class ImageFinder:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def find_all(self, file_names: Sequence[str]) -> list[ImageMatch]:
        """Return a match for each of `file_names`. One that is weaker than others from its directory is refused."""
        matches = [self.find(name) for name in file_names]
        if not any(image.was_searched for image in matches):
            return matches
        fits = [
            _score_match(name, image.path) if not image.problem else ()
            for name, image in zip(file_names, matches, strict=True)
        ]
        best: dict[tuple[str, ...], tuple] = defaultdict(tuple)
        for name, fit in zip(file_names, fits, strict=True):
            best[split_path(name)[:-1]] = max(best[split_path(name)[:-1]], fit)
        for row, (name, image, fit) in enumerate(zip(file_names, matches, fits, strict=True)):
            if image.was_searched and (fit < best[split_path(name)[:-1]] or self._names_other_directory(name, fit)):
                matches[row] = ImageMatch('', problem=f'{name} is missing, and {image.path} may be another picture')
        return matches

    def find(self, file_name: str) -> ImageMatch:
        """Return the file `file_name`, or else the only one that shares the longest path suffix with it."""
        for name in (file_name, file_name.replace('\\', '/')):
            if os.path.isfile(os.path.join(self.directory, name)):
                return ImageMatch(name)
        query_parts = split_path(file_name)
        # The file that shares the longest end of its path with the name.
        for length in range(len(query_parts), 0, -1):
            fitting = self._files_by_ending.get(query_parts[-length:], [])
            if len(fitting) == 1:
                return ImageMatch(fitting[0], was_searched=True)
            if fitting:
                return ImageMatch(
                    '', problem=f'{file_name} is ambiguous: it could be {format_truncated(sorted(fitting), 3)}'
                )
        return ImageMatch('', problem=f'{file_name} is missing')

    def _names_other_directory(self, name: str, fit: tuple) -> bool:
        """Return whether `name` is relative to another directory, as 'train/a.jpg' is for 'val/a.jpg'."""
        shared, is_whole_path = fit
        return not FOREIGN_PATH.match(name) and shared < len(split_path(name)) and not is_whole_path

    @cached_property
    def _files_by_ending(self) -> dict[tuple[str, ...], list[str]]:
        index = defaultdict(list)
        for file in list_files(self.directory, lambda path: is_hidden(path) or is_auxiliary_directory(path)):
            parts = split_path(path := file.removeprefix(os.path.join(self.directory, '')))
            for start in range(len(parts)):
                index[parts[start:]].append(path)
        return index


def split_path(path: str) -> tuple[str, ...]:
    """Return the components of `path`, case-folded and in Unicode NFC, as Windows and macOS compare them."""
    parts = unicodedata.normalize('NFC', path).casefold().replace('\\', '/').split('/')
    return tuple(part for part in parts if part not in ('', '.', '..'))


def count_common_suffix(name: str, path: str) -> int:
    """Return the number of trailing components that `name` and `path` share."""
    pairs = zip(reversed(split_path(name)), reversed(split_path(path)), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _score_match(name: str, path: str) -> tuple[int, bool]:
    """Return the length of the common suffix of `name` and `path`, and whether it is all of `path`."""
    return (shared := count_common_suffix(name, path)), shared == len(split_path(path))
