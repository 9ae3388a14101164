"""COCO: one JSON file."""

import json

from dsanet_mmdet.files import SIGNATURE
from dsanet_mmdet.inference.formats.pre_labels import Labelled, PreLabels


class CocoLabels(PreLabels):
    OUTPUT_NAMES = ('annotations.json',)

    def write(self, images: list[Labelled]) -> None:
        # Many tools take only numbers as ids, and 0 for no class.
        keeps_ids = all(isinstance(category_id, int) and category_id > 0 for category_id in self.category_ids)
        ids = self.category_ids if keeps_ids else range(1, len(self.classes) + 1)
        records, boxes = [], list[dict]()
        for image_id, (name, (width, height), detections) in enumerate(images, 1):
            records.append({'id': image_id, 'file_name': name, 'width': width, 'height': height})
            for (x1, y1, x2, y2), score, label in zip(
                detections.boxes.tolist(), detections.scores.tolist(), detections.labels, strict=True
            ):
                box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
                record = {'id': len(boxes) + 1, 'image_id': image_id, 'category_id': ids[label], 'bbox': box}
                boxes.append(record | {'area': box[2] * box[3], 'iscrowd': 0, 'segmentation': [], 'score': score})
        categories = [
            {'id': category_id, 'name': name, 'supercategory': ''}
            for category_id, name in zip(ids, self.classes, strict=True)
        ]
        document = {'info': {'description': f'Pre-labels from {SIGNATURE}'}, 'licenses': [], 'categories': categories}
        self.save(self.OUTPUT_NAMES[0], json.dumps(document | {'images': records, 'annotations': boxes}))
