"""What `dsanet predict --format` writes, one file each."""

from collections.abc import Callable
from typing import Any

from dsanet_mmdet.inference.formats import coco, cvat, label_studio, spreadsheet, voc, yolo

WRITERS: dict[str, Callable[..., Any]] = {
    'coco': coco.CocoLabels,
    'yolo': yolo.YoloLabels,
    'voc': voc.VocLabels,
    'cvat': cvat.CvatLabels,
    'label-studio': label_studio.LabelStudioLabels,
    'csv': spreadsheet.Spreadsheets,
}
