"""The DSANet paper's AP on COCO val2017, for the shipped configs that have one."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from dsanet_mmdet.data.reader import read_annotations
from dsanet_mmdet.runs.config_files import CONFIGS

COCO_2017_IMAGES = [118_287, 5_000]


def get_published_ap(config: Path, annotation_files: Sequence[Path]) -> float | None:
    """Return the paper's AP for `config`, or None unless `annotation_files` are the whole of COCO 2017."""
    models = yaml.safe_load((CONFIGS / 'metafile.yml').read_bytes())['Models']
    if not (model := next((entry for entry in models if config.samefile(CONFIGS.parent / entry['Config'])), None)):
        return None
    images = [len(read_annotations(path).image_ids) for path in annotation_files]
    return model['Results'][0]['Metrics']['box AP in the paper'] if images == COCO_2017_IMAGES else None
