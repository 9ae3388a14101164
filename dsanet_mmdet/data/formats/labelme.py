"""LabelMe: one JSON file for each image."""

import math
from collections import defaultdict
from functools import partial

from dsanet_mmdet.data.formats.labels import (
    Box,
    Labels,
    LabelSet,
    Picture,
    locate_parse_errors,
    parse_class_name,
    parse_number,
    read_json,
)
from dsanet_mmdet.data.formats.per_image import match_images, note_unlabelled
from dsanet_mmdet.data.formats.tree import FileTree, read_prefix
from dsanet_mmdet.data.geometry import enclose_ellipse, enclose_points

TITLE = 'LabelMe'
WITH_AREA = ('rectangle', 'polygon', 'circle', 'mask', 'rotation', 'oriented_rectangle')


def find(tree: FileTree) -> LabelSet | None:
    """Return the LabelMe labels in `tree`, or None."""
    files = tree.find_per_image_files('.json', lambda start: '"shapes"' in start)
    files = [file for file in files if tree.find_image(file) or '"shapes"' in read_prefix(file)]
    return LabelSet(files, partial(_read, tree, files)) if files else None


def _read(tree: FileTree, files: list[str]) -> Labels:
    labels = Labels()
    for file, image in zip(files, match_images(tree, files), strict=True):
        document, groups = read_json(file), defaultdict(list)
        with locate_parse_errors(file):
            size = (parse_number(document.get('imageWidth') or 0), parse_number(document.get('imageHeight') or 0))
            shapes = list(document['shapes'])
        for index, shape in enumerate(shapes, 1):
            with locate_parse_errors(file, f'shape {index}'):
                if (kind := shape.get('shape_type') or 'polygon') not in WITH_AREA:
                    labels.notes[f'shapes left out, because a {kind} has no box'] += 1
                    continue
                points = [(parse_number(x), parse_number(y)) for x, y in shape['points']]
                corners = enclose_points([x for x, _ in points], [y for _, y in points])
                if kind == 'circle':
                    corners = enclose_ellipse(*points[0], *[math.dist(*points)] * 2)
                # Polygons with one group id are the pieces of one object.
                group = shape.get('group_id') if kind == 'polygon' else None
                groups[parse_class_name(shape['label']), index if group is None else f'group {group}'].append(corners)
        flat = {key: [value for piece in pieces for value in piece] for key, pieces in groups.items()}
        boxes = [Box(name, enclose_points(values[::2], values[1::2])) for (name, _), values in flat.items()]
        labels.pictures.append(Picture(image, tree.infer_split(file), boxes, size))
    note_unlabelled(tree, labels)
    return labels
