"""Pascal VOC: one XML file for each image. Corners are taken as they stand, as labelling tools write them."""

import math
import os
import re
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
    read_text,
    read_xml,
)
from dsanet_mmdet.data.formats.per_image import match_images, note_unlabelled
from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.geometry import enclose_points, enclose_rotated_box
from dsanet_mmdet.errors import UserError, format_truncated

TITLE = 'Pascal VOC'
PAIRS_OF_LISTS = (
    ('train', 'val'),
    ('train', 'valid'),
    ('trainval', 'test'),
    ('train', 'test'),
    ('trainval',),
    ('train',),
)


def find(tree: FileTree) -> LabelSet | None:
    """Return the Pascal VOC labels in `tree`, or None."""
    if not (files := tree.find_per_image_files('.xml', lambda start: bool(re.search(r'<annotation[\s>]', start)))):
        return None
    lists = [path for path in tree.files if re.search(r'(?i)[/\\]imagesets[/\\](main[/\\])?\w+\.txt$', path)]
    return LabelSet([*files, *lists], partial(_read, tree, files, lists))


def _read(tree: FileTree, files: list[str], lists: list[str]) -> Labels:
    labels, splits = Labels(), _read_split_lists(lists, files)
    for file, image in zip(files, match_images(tree, files), strict=True):
        root = read_xml(file)
        with locate_parse_errors(file):
            if root.tag != 'annotation':
                raise ValueError(f'it holds <{root.tag}>, and not <annotation>')
            size = (parse_number(root.findtext('size/width') or 0), parse_number(root.findtext('size/height') or 0))
        boxes = []
        for index, element in enumerate(root.findall('object'), 1):
            with locate_parse_errors(file, f'object {index}'):
                boxes += _parse_box(element, labels)
        if splits and file not in splits:
            labels.notes['images left out, because the lists in ImageSets name them for neither split'] += 1
        else:
            labels.pictures.append(Picture(image, splits.get(file) or tree.infer_split(file), boxes, size))
    note_unlabelled(tree, labels, listed=bool(splits))
    return labels


def _parse_box(element: Element, labels: Labels) -> list[Box]:
    if (box := element.find('bndbox')) is not None:
        xs, ys = ([parse_number(box.findtext(axis + end)) for end in ('min', 'max')] for axis in 'xy')
        corners = enclose_points(xs, ys)
    elif (box := element.find('robndbox')) is not None:  # roLabelImg's
        x, y, width, height, angle = (parse_number(box.findtext(name)) for name in ('cx', 'cy', 'w', 'h', 'angle'))
        corners = enclose_rotated_box(
            (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle)
        )
    else:
        labels.notes['objects left out, because they have no <bndbox>'] += 1
        return []
    is_difficult = (element.findtext('difficult') or '').strip().lower() in ('1', 'true')
    return [Box(parse_class_name(element.findtext('name')), corners, is_difficult)]


def _read_split_lists(lists: list[str], files: list[str]) -> dict[str, str]:
    """Return the split of each of the XML `files` that `lists` name. VOCdevkit has lists for each year."""
    splits: dict[str, str] = {}
    for directory in dict.fromkeys(map(os.path.dirname, lists)):
        devkit_root = re.split(r'(?i)imagesets', directory)[0]
        by_stem = {os.path.splitext(os.path.basename(file))[0]: file for file in files if file.startswith(devkit_root)}
        paths = ([os.path.join(directory, f'{name}.txt') for name in pair] for pair in PAIRS_OF_LISTS)
        for split, path in zip(
            ('train', 'val'), next((pair for pair in paths if set(pair) <= set(lists)), ()), strict=False
        ):
            names = [re.split(r'[/\\]', line.strip())[-1] for line in read_text(path).splitlines() if line.strip()]
            stems = [name if name in by_stem else os.path.splitext(name)[0] for name in names]
            if missing := [stem for stem in stems if stem not in by_stem]:
                raise UserError(
                    f'{path} names images without an XML file: {format_truncated(missing)}. Correct the list.'
                )
            splits |= {by_stem[stem]: split for stem in stems}
    return splits
