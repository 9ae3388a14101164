"""Label Studio: tasks with predictions, and the labelling interface that they fit."""

import json
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

from dsanet_mmdet.files import SIGNATURE
from dsanet_mmdet.inference.formats.pre_labels import Labelled, PreLabels


class LabelStudioLabels(PreLabels):
    OUTPUT_NAMES = ('tasks.json', 'label_config.xml')

    def write(self, images: list[Labelled]) -> None:
        self.save(self.OUTPUT_NAMES[0], json.dumps(list(map(self._build_task, images))))
        SubElement(view := Element('View'), 'Image', name='image', value='$image')
        labels = SubElement(view, 'RectangleLabels', name='label', toName='image')
        for name in self.classes:
            SubElement(labels, 'Label', value=name)
        self.save_xml(self.OUTPUT_NAMES[1], view)

    def _build_task(self, image: Labelled) -> dict:
        name, (width, height), detections = image
        common = dict(type='rectanglelabels', from_name='label', to_name='image', image_rotation=0)
        common |= dict(original_width=width, original_height=height)
        results, boxes = [], (100 * detections.boxes / (image.size * 2)).tolist()
        for row, ((x1, y1, x2, y2), kind, score) in enumerate(
            zip(boxes, detections.names, detections.scores.tolist(), strict=True)
        ):
            value = dict(x=x1, y=y1, width=x2 - x1, height=y2 - y1, rotation=0, rectanglelabels=[kind])
            results.append({**common, 'id': f'box{row}', 'score': score, 'value': value})
        score = float(detections.scores.mean()) if len(detections) else 0.0
        return {
            'data': {'image': f'/data/local-files/?d={self.IMAGES}/{quote(name)}'},
            'predictions': [{'model_version': SIGNATURE, 'score': score, 'result': results}],
        }
