"""A whole run on drawn scenes, which needs neither a data set nor weights."""

import os
from pathlib import Path

from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.drawing import tile_images
from dsanet_mmdet.data.listing import find_images
from dsanet_mmdet.data.scenes import write_scenes
from dsanet_mmdet.data.splits import NamedData
from dsanet_mmdet.files import compute_fingerprint
from dsanet_mmdet.inference.detector import Detector
from dsanet_mmdet.output_directory import iter_numbered_paths
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runs.run_directory import CONFIG, RunDirectory
from dsanet_mmdet.training import jobs

DEMO, SCENES = 'dsanet-conf_spa-r18_fpn_demo', 'scenes'


def run_demo(path: Path, epochs: int | None, precision: str) -> None:
    """Train in the directory `path` for `epochs` in `precision`, and save a sheet of detections there."""
    directory = RunDirectory(path.absolute())
    if not directory.names.get(CONFIG, '').startswith(DEMO):  # Only an earlier demo's checkpoints may be replaced.
        directory.refuse_if_taken()
    scenes = _prepare_scenes(directory)
    jobs.train(
        load_config(DEMO),
        Flags(NamedData((scenes,)), work_dir=str(path), precision=precision, epochs=epochs, overwrite=True),
    )

    directory, detector = RunDirectory(path), Detector(path, precision=precision)
    photos = find_images(scenes / 'val2017', limit=12)
    sheet = tile_images([detector(photo).draw(photo, side=320) for photo in photos], 4)
    saved, metrics = directory.write('detections.png', lambda to: sheet.save(to, 'PNG')), directory.read_metrics()
    print(f'\nOn unseen scenes: AP {metrics["coco/bbox_mAP"]:.3f}, AP50 {metrics["coco/bbox_mAP_50"]:.3f}')
    print(f'Pictures: {saved}')


def _prepare_scenes(directory: RunDirectory) -> Path:
    """Return the scenes of an earlier demo in `directory`, or write new ones to a new subdirectory."""
    if (labels := directory.find(SCENES)) is None or not directory.has_written(labels):
        scenes = next(path for path in iter_numbered_paths(directory.path / SCENES) if not os.path.lexists(path))
        write_scenes(scenes, train=640, val=96)
        directory.note(SCENES, labels := scenes / 'annotations/instances_val2017.json', compute_fingerprint(labels))
    return labels.parent.parent
