"""Reading and checking an annotation file of COCO train2017's size, or a multiple of it."""

import os
import re
import time
from pathlib import Path

import numpy as np
import orjson
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks import inputs
from benchmarks.measuring import read_resident_memory

IMAGES, BOXES_PER_IMAGE, POLYGON_POINTS = 118_000, 7.3, 24
LINKS_PER_FILE = 50_000


def write_set(directory: Path, times: float) -> None:
    """The images are links to a few files, so the disk's own speed is left out."""
    random, count = np.random.default_rng(0), int(IMAGES * times)
    (directory / 'images').mkdir(parents=True)
    for image in range(count):
        original = directory / 'images' / f'{image - image % LINKS_PER_FILE}.jpg'
        if image % LINKS_PER_FILE:
            os.link(original, directory / 'images' / f'{image}.jpg')
        else:
            Image.new('RGB', (640, 480)).save(original)
    images = [{'id': image, 'file_name': f'{image}.jpg', 'width': 640, 'height': 480} for image in range(count)]
    polygon = [random.uniform(0, 480, 2 * POLYGON_POINTS).round(2).tolist()]
    boxes = inputs.sample_boxes(random, int(count * BOXES_PER_IMAGE), 640, 480).round(2)
    with (directory / 'truth.json').open('wb') as file:
        file.write(
            orjson.dumps({'images': images, 'categories': inputs.list_coco_categories()})[:-1] + b',"annotations":['
        )
        for index, box in enumerate(boxes):
            record = {'id': index, 'image_id': index % count, 'category_id': index % 80 + 1, 'iscrowd': 0}
            record |= {'bbox': box.tolist(), 'area': float(box[2] * box[3]), 'segmentation': polygon}  # type: ignore
            file.write(b',' * (index > 0) + orjson.dumps(record))
        file.write(b']}')


def load(ours: bool, directory: Path) -> tuple[float, float, float]:
    """Seconds and peak MiB to build the dataset, and the MiB that a worker has made its own after reading from it."""
    from mmdet.datasets import CocoDataset

    from dsanet_mmdet.data.dataset import CheckedCocoDataset

    os.environ['DSANET_CACHE'] = str(directory / 'cache')
    before, start = read_resident_memory('VmRSS'), time.perf_counter()
    dataset = (CheckedCocoDataset if ours else CocoDataset)(
        ann_file=str(directory / 'truth.json'),
        data_prefix=dict(img=str(directory / 'images')),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
    )
    seconds, peak = time.perf_counter() - start, read_resident_memory() - before
    return seconds, peak, next(iter(DataLoader(_WorkerMemory(dataset), batch_size=None, num_workers=1)))


class _WorkerMemory(Dataset):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> float:
        for row in np.linspace(0, len(self.dataset) - 1, 30_000).astype(int):  # type: ignore[arg-type]
            self.dataset[row]
        return int(re.findall(r'Private_Dirty:\s+(\d+)', Path('/proc/self/smaps_rollup').read_text())[0]) / 1024
