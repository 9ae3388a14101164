"""COCO's JSON, in any arrangement. It needs no converting, and `coco_json.py` parses it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.reader import read_annotations
from dsanet_mmdet.data.splits import SplitPaths

TITLE = 'COCO'
OTHER_TASKS = ('captions_', 'person_keypoints_', 'panoptic_', 'stuff_', 'image_info_')


class CocoFiles(NamedTuple):
    files: list[str]
    tree: FileTree
    is_declared: bool = False

    def infer_split(self, file: str) -> str | None:
        return self.tree.infer_file_split(file)

    def get_split_paths(self, file: str) -> SplitPaths:
        """Return the annotation `file` with the directory of its images."""
        return SplitPaths(
            Path(file), Path(self.tree.find_image_directory(read_annotations(file).file_names.tolist(), file))
        )


def find(tree: FileTree) -> CocoFiles | None:
    """Return the COCO detection files in `tree`, or None."""
    files = tree.find_multi_image_files(
        '.json', lambda start: bool(re.match(r'(?s)\{.*"(images|annotations|categories)"\s*:\s*\[', start))
    )
    files = [file for file in files if not os.path.basename(file).startswith(OTHER_TASKS)] or files
    return CocoFiles(files, tree) if files else None
