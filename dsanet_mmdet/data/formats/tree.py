"""Lists a dataset's files, and finds label files and their images among them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

from dsanet_mmdet.data.image_paths import ImageFinder, count_common_suffix, split_path
from dsanet_mmdet.data.listing import IMAGE_SUFFIXES, get_suffix, is_hidden, list_files
from dsanet_mmdet.data.splits import parse_split_name
from dsanet_mmdet.errors import UserError, format_truncated
from dsanet_mmdet.output_directory import METADATA_DIRECTORY, is_auxiliary_directory

MAX_FILES = 5_000_000
SAMPLES = 12  # Of the files in a directory, or of the names in a file


class FileTree:
    """The files under `root`. With `only`, the labels are that file, or in that directory."""

    def __init__(self, root: Path, only: Path | None = None, images: Path | None = None) -> None:
        self.root, self.only, self.image_root = root, only, images or root

    @classmethod
    def from_path(cls, path: Path) -> 'FileTree':
        """Return the tree for `path`, a directory or a label file. A file's images may be in a sibling directory."""
        if not path.exists():
            raise UserError(f'--data {path} does not exist. It takes a directory, a data.yaml or an annotation file.')
        if path.is_dir():
            return cls(path)
        beside = cls(path.parent, path)
        return beside if get_suffix(path) in ('.yaml', '.yml') or beside.images else cls(path.parent.parent, path)

    @cached_property
    def files(self) -> list[str]:
        return _list_files(self.root)

    @cached_property
    def images(self) -> list[str]:
        files = self.files if self.image_root == self.root else _list_files(self.image_root)
        return [path for path in files if get_suffix(path) in IMAGE_SUFFIXES]

    def has_image(self, name: str) -> bool:
        """Return whether an image has the stem of `name`."""
        return _get_stem(name) in self._images_by_stem

    def list_label_files(self, *suffixes: str) -> list[str]:
        """Return the files that have one of `suffixes`."""
        files = [str(self.only)] if self.only and self.only.is_file() else self.files
        return [path for path in files if get_suffix(path) in suffixes]

    def find_per_image_files(self, suffix: str, has_signature: Callable[[str], bool]) -> list[str]:
        """Return the `suffix` files of each directory in which `has_signature` accepts the start of a sample."""
        by_directory = defaultdict(list)
        for path in self.list_label_files(suffix):
            by_directory[os.path.dirname(path)].append(path)
        selected = (
            files
            for files in by_directory.values()
            if any(has_signature(read_prefix(path)) for path in sample_evenly(files))
        )
        return [path for files in selected for path in files]

    def find_multi_image_files(self, suffix: str, has_signature: Callable[[str], bool]) -> list[str]:
        """Return the `suffix` files that are not named after an image, and whose start `has_signature`."""
        paths = (path for path in self.list_label_files(suffix) if self.only or not self.has_image(path))
        return [path for path in paths if has_signature(read_prefix(path))]

    def infer_split(self, path: str) -> str | None:
        """Return the split that the directories of `path` name, or None."""
        return self._infer_directory_split(os.path.dirname(path))

    def infer_file_split(self, path: str) -> str | None:
        """Return the split that the annotation file `path` or its directories name, or None."""
        return None if self.only else parse_split_name(os.path.relpath(path, self.root))

    def find_image(self, label: str) -> str | None:
        """Return the image with the stem of the file `label`, from its own or the most similar directory."""
        fitting = self._images_by_stem.get(_get_stem(label)) or self._images_by_stem.get(
            _get_stem(_get_stem(label)), []
        )
        split = self.infer_split(label)
        fitting = [path for path in fitting if split is None or self.infer_split(path) in (split, None)]
        if len(fitting) > 1:
            likeness = [_score_similarity(os.path.dirname(label), os.path.dirname(path)) for path in fitting]
            fitting = [path for path, alike in zip(fitting, likeness, strict=True) if alike == max(likeness)]
        if len(fitting) > 1:
            raise UserError(
                f'{label} could belong to {format_truncated(fitting, 3)}. Remove or rename all but one of them.'
            )
        return fitting[0] if fitting else None

    def find_image_directory(self, file_names: Sequence[str], label: str) -> str:
        """Return the directory to which the `file_names` in the annotation file `label` are relative."""
        votes: Counter[str] = Counter()
        for name in sample_evenly(file_names):
            for path in self._images_by_stem.get(_get_stem(name.replace('\\', '/')), ()):
                if shared := count_common_suffix(name, os.path.relpath(path, self.image_root)):
                    votes[str(Path(path).parents[shared - 1])] += 1
        split = parse_split_name(os.path.relpath(label, self.root))
        ranks = {
            directory: (
                count,
                self._infer_directory_split(directory) == split,
                _score_similarity(os.path.dirname(label), directory),
            )
            for directory, count in votes.items()
            if split is None
            or self._infer_directory_split(directory) in (split, None)
            or count == len(sample_evenly(file_names))
        }
        best = [directory for directory, rank in ranks.items() if rank == max(ranks.values())]
        if not best or votes[best[0]] < len(sample_evenly(file_names)) / 2:  # They are scattered, or missing.
            return os.path.commonpath([*ranks] or [str(self.image_root)])
        if len(best) > 1:
            raise UserError(
                f'The images of {label} could be in {format_truncated(best, 3)}. '
                'Choose with --train-ann and --train-images.'
            )
        return best[0]

    def find_images_by_name(self, file_names: Sequence[str], label: str) -> list[str]:
        """Return the path of each of the `file_names` in the annotation file `label`, or raise an error."""
        directory = self.find_image_directory(file_names, label)
        matches = ImageFinder(directory).find_all(file_names)
        if problems := [image.problem for image in matches if image.problem]:
            listed = format_truncated(problems, separator='\n  ')
            raise UserError(f'{label}: {len(problems):,} of its images cannot be found in {directory}:\n  {listed}')
        return [os.path.join(directory, image.path) for image in matches]

    @lru_cache(maxsize=4096)  # noqa: B019  A command has only a few trees.
    def _infer_directory_split(self, directory: str) -> str | None:
        return parse_split_name(
            os.path.relpath(directory, self.root if directory.startswith(str(self.root)) else self.image_root)
        )

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.images:
            index[_get_stem(path)].append(path)
        return dict(index)


def sample_evenly(items: Sequence[str]) -> Sequence[str]:
    """Return up to `SAMPLES` evenly spaced `items`."""
    return items[:: max(len(items) // SAMPLES, 1)][:SAMPLES]


def read_prefix(path: str) -> str:
    """Return the ASCII characters at the start of the UTF-8 or UTF-16 file `path`, to detect its format."""
    with open(path, 'rb') as file:
        return file.read(2**16).replace(b'\0', b'').decode('ascii', 'ignore').lstrip()


def _list_files(directory: Path) -> list[str]:
    def is_excluded(path: str) -> bool:  # Runs and predictions hold pictures and labels too.
        is_an_output = not get_suffix(path) and os.path.isdir(os.path.join(path, METADATA_DIRECTORY))
        return is_hidden(path) or is_an_output or is_auxiliary_directory(path)

    if len(files := list(islice(list_files(directory, is_excluded), MAX_FILES + 1))) > MAX_FILES:
        raise UserError(
            f"{directory} has more than the limit of {MAX_FILES:,} files. Name the data set's own directory."
        )
    return files


def _get_stem(path: str) -> str:
    return (split_path(os.path.splitext(os.path.basename(path))[0]) or ('',))[-1]


@lru_cache(maxsize=4096)
def _score_similarity(directory: str, other: str) -> tuple[bool, int, bool]:
    """Return a sort key for how well `other` suits the labels in `directory`. VOC's masks share their images' names."""
    parts, others = split_path(directory), split_path(other)
    return directory == other, len(set(parts) & set(others)), bool({'jpegimages', 'images'} & set(others[-2:]))
