"""Pascal VOC: an XML file for each image, with corners in whole pixels."""

from pathlib import Path
from xml.etree.ElementTree import Element

from dsanet_mmdet.inference.formats.pre_labels import Labelled, PreLabels, add_element


class VocLabels(PreLabels):
    IMAGES, OUTPUT_NAMES = 'JPEGImages', ('Annotations', 'ImageSets')

    def write(self, images: list[Labelled]) -> None:
        for name, (width, height), detections in images:
            root = add_element(Element(''), 'annotation', folder=self.IMAGES, filename=name, segmented=0)
            add_element(root, 'size', width=width, height=height, depth=3)
            for (x1, y1, x2, y2), kind in zip(
                detections.boxes.round().astype(int).tolist(), detections.names, strict=True
            ):
                element = add_element(root, 'object', name=kind, pose='Unspecified', truncated=0, difficult=0)
                add_element(element, 'bndbox', xmin=x1, ymin=y1, xmax=x2, ymax=y2)
            self.save_xml(Path('Annotations', name).with_suffix('.xml'), root)
        self.save('ImageSets/Main/default.txt', ''.join(f'{Path(image.name).stem}\n' for image in images))
