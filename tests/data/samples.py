"""A small COCO set, and what training and evaluation make of it."""

import json

import numpy as np
import torch
from PIL import Image

from dsanet_mmdet.data.dataset import CheckedCocoDataset
from dsanet_mmdet.evaluation.metric import CheckedCocoMetric

CLASSES = ('cat', 'dog')
SIZE = (64, 48)
OBJECTS = [(1, 1, [4, 6, 20, 10]), (1, 2, [30, 20, 25, 22]), (2, 2, [10, 4, 40, 30]), (3, 1, [22, 16, 12, 24])]
PIPELINE = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]


def make_clean_document():
    return {
        'info': {},
        'licenses': [],
        'images': [{'id': id, 'file_name': f'{id}.png', 'width': SIZE[0], 'height': SIZE[1]} for id in (1, 2, 3)],
        'categories': [{'id': id, 'name': name, 'supercategory': 'pets'} for id, name in enumerate(CLASSES, 1)],
        'annotations': [
            dict(
                id=id,
                image_id=image,
                category_id=label,
                bbox=list(box),
                area=box[2] * box[3],
                iscrowd=0,
                segmentation=[],
            )
            for id, (image, label, box) in enumerate(OBJECTS, 1)
        ],
    }


def make_picture(image_id):
    """White boxes on black."""
    pixels = np.zeros((*SIZE[::-1], 3), np.uint8)
    for image, _, (x, y, width, height) in OBJECTS:
        pixels[y : y + height, x : x + width] |= 255 * (image == image_id)
    return Image.fromarray(pixels)


class Sample:
    def __init__(self, directory):
        self.images, self.path, self.document = directory / 'images', directory / 'labels.json', make_clean_document()
        self.images.mkdir(parents=True)
        self.encode = lambda document: json.dumps(document).encode()
        for image_id in (1, 2, 3):
            make_picture(image_id).save(self.images / f'{image_id}.png')

    def each(self, section, **changes):
        """Sets fields of every record, to a value or to a function of the old one."""
        for record in self.document[section]:
            record.update({key: new(record[key]) if callable(new) else new for key, new in changes.items()})

    def without(self, section, *keys):
        for record in self.document[section]:
            for key in keys:
                del record[key]

    def move(self, path, file_name=None):
        """Moves the first image, and gives it another file_name."""
        (self.images / path).parent.mkdir(parents=True, exist_ok=True)
        (self.images / '1.png').rename(self.images / path)
        self.document['images'][0]['file_name'] = file_name or path

    def resave(self, name, convert, **options):
        convert(make_picture(1)).save(self.images / name, **options)
        self.document['images'][0]['file_name'] = name

    def dataset(self, classes=CLASSES, kind=CheckedCocoDataset, **options):
        self.path.write_bytes(self.encode(self.document))
        paths = dict(ann_file=str(self.path), data_prefix=dict(img=str(self.images)))
        return kind(**paths, metainfo=dict(classes=classes), pipeline=PIPELINE, **options)

    def read_training_samples(self, classes=CLASSES):
        """For each image: its boxes, their class names, and its white pixels."""
        return [
            (
                item['gt_bboxes'].tensor.tolist(),
                [classes[label] for label in item['gt_bboxes_labels']],
                (item['img'] > 127).tolist(),
            )
            for item in self.dataset(classes)
        ]

    def score_perfect_detections(self, classes=CLASSES, **options):
        dataset, metric = self.dataset(classes, test_mode=True), CheckedCocoMetric(str(self.path), **options)
        metric.dataset_meta = dataset.metainfo
        for image_id, item in enumerate(dataset, 1):
            own = [(classes.index(CLASSES[label - 1]), box) for image, label, box in OBJECTS if image == image_id]
            actual = {
                'bboxes': torch.tensor([[x, y, x + width, y + height] for _, (x, y, width, height) in own]).reshape(
                    -1, 4
                ),
                'labels': torch.tensor([label for label, _ in own], dtype=torch.long),
                'scores': torch.ones(len(own)),
            }
            metric.process({}, [{'img_id': item['img_id'], 'ori_shape': item['ori_shape'], 'pred_instances': actual}])
        return metric.evaluate(len(dataset))
