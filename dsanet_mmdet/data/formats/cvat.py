"""CVAT for images: one XML file for a task or a project."""

import re
from collections import defaultdict
from functools import partial
from xml.etree.ElementTree import Element

from dsanet_mmdet.data.formats.labels import (
    Box,
    Labels,
    LabelSet,
    Picture,
    locate_parse_errors,
    parse_class_name,
    parse_number,
    read_xml,
)
from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.geometry import Corners, enclose_ellipse, enclose_points, enclose_rotated_box
from dsanet_mmdet.data.splits import parse_split_name
from dsanet_mmdet.errors import UserError

TITLE = 'CVAT'
WITHOUT_AREA = ('tag', 'points', 'polyline', 'skeleton', 'cuboid')


def find(tree: FileTree) -> LabelSet | None:
    """Return the CVAT labels in `tree`, or None."""
    files = tree.find_multi_image_files('.xml', lambda start: bool(re.search(r'<annotations[\s>]', start)))
    return LabelSet(files, partial(_read, tree, files)) if files else None


def _read(tree: FileTree, files: list[str]) -> Labels:
    labels = Labels()
    for file in files:
        if (root := read_xml(file)).find('track') is not None:
            raise UserError(f'{file} has the tracks of a video. Export it as "CVAT for images", with its images.')
        with locate_parse_errors(file):
            declared = root.findall('meta/*/labels/label')
            labels.classes += [
                parse_class_name(one.findtext('name'))
                for one in declared
                if one.findtext('type') not in WITHOUT_AREA and one.find('parent') is None
            ]
            subsets = defaultdict(list)
            for image in root.findall('image'):
                subsets[image.get('subset', '')].append(image)
            for subset, images in subsets.items():
                # A project keeps each subset's images in a directory of that name.
                names = [f'/{subset}/{image.attrib["name"]}' if subset else image.attrib['name'] for image in images]
                split = parse_split_name(subset) or tree.infer_file_split(file)
                for image, path in zip(images, tree.find_images_by_name(names, file), strict=True):
                    with locate_parse_errors(file, f'image {image.get("name")}'):
                        size = (parse_number(image.get('width', 0)), parse_number(image.get('height', 0)))
                        labels.pictures.append(Picture(path, split, _parse_boxes(image, labels), size))
    return labels


def _parse_boxes(image: Element, labels: Labels) -> list[Box]:
    boxes = []
    for shape in image:
        if corners := _parse_corners(shape):
            boxes.append(Box(parse_class_name(shape.get('label')), corners))
        else:
            labels.notes[f'shapes left out, because <{shape.tag}> has no box'] += 1
    return boxes


def _parse_corners(shape: Element) -> Corners | None:
    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.attrib[name]) for name in names]

    degrees = parse_number(shape.get('rotation', 0))
    if shape.tag == 'box':
        x1, y1, x2, y2 = parse_attributes('xtl', 'ytl', 'xbr', 'ybr')
        return enclose_rotated_box((x1, y1, x2, y2), degrees)
    if shape.tag == 'ellipse':
        x, y, radius_x, radius_y = parse_attributes('cx', 'cy', 'rx', 'ry')
        return enclose_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == 'mask':
        x, y, width, height = parse_attributes('left', 'top', 'width', 'height')
        return x, y, x + width, y + height
    if shape.tag == 'polygon':
        values = [parse_number(value) for value in re.split('[,;]', shape.attrib['points'].strip(';'))]
        return enclose_points(values[::2], values[1::2])
    return None
