"""YOLO, as Ultralytics reads it: a text file for each image, and a YAML file."""

from pathlib import Path

import numpy as np
import yaml

from dsanet_mmdet.inference.formats.pre_labels import Labelled, PreLabels


class YoloLabels(PreLabels):
    OUTPUT_NAMES = ('data.yaml', 'labels')

    def write(self, images: list[Labelled]) -> None:
        for name, size, detections in images:
            low, high = detections.boxes[:, :2] / size, detections.boxes[:, 2:] / size
            rows = zip(detections.labels, np.hstack([(low + high) / 2, high - low]), strict=True)
            lines = (f'{label} {" ".join(f"{value:.7f}" for value in box)}\n' for label, box in rows)
            self.save(Path('labels', name).with_suffix('.txt'), ''.join(lines))
        settings = {'train': self.IMAGES, 'val': self.IMAGES, 'names': dict(enumerate(self.classes))}
        self.save(self.OUTPUT_NAMES[0], yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
