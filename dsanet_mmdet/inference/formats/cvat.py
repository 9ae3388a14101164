"""CVAT for images, version 1.1: one XML file."""

from xml.etree.ElementTree import Element, SubElement

from dsanet_mmdet.inference.formats.pre_labels import Labelled, PreLabels, add_element


class CvatLabels(PreLabels):
    OUTPUT_NAMES = ('annotations.xml',)

    def write(self, images: list[Labelled]) -> None:
        root = add_element(Element(''), 'annotations', version='1.1')
        labels = add_element(
            add_element(add_element(root, 'meta'), 'task', size=len(images), mode='annotation'), 'labels'
        )
        for name in self.classes:
            add_element(labels, 'label', name=name, type='rectangle', attributes='')
        for number, (name, (width, height), detections) in enumerate(images):
            image = SubElement(root, 'image', id=str(number), name=name, width=str(width), height=str(height))
            for box, kind in zip(detections.boxes.tolist(), detections.names, strict=True):
                corners = dict(zip(('xtl', 'ytl', 'xbr', 'ybr'), map(str, box), strict=True))
                SubElement(image, 'box', corners, label=kind, source='auto', occluded='0', z_order='0')
        self.save_xml(self.OUTPUT_NAMES[0], root)
