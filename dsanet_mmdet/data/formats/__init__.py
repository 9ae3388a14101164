"""The annotation formats, one file each. Each has a `TITLE`, and a `find` that looks for its files in a `FileTree`."""

from dsanet_mmdet.data.formats import coco, cvat, label_studio, labelme, voc, yolo
from dsanet_mmdet.data.splits import FORMAT_NAMES

FORMATS = dict(zip(FORMAT_NAMES, (coco, yolo, voc, cvat, labelme, label_studio), strict=True))
