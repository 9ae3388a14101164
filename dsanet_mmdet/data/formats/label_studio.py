"""Label Studio's JSON export: a list of tasks, with coordinates in per cent."""

import re
from functools import partial
from urllib.parse import parse_qs, unquote, urlsplit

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
from dsanet_mmdet.data.formats.tree import FileTree
from dsanet_mmdet.data.geometry import enclose_ellipse, enclose_points, enclose_rotated_box
from dsanet_mmdet.data.listing import IMAGE_SUFFIXES, get_suffix
from dsanet_mmdet.files import SIGNATURE

TITLE = 'Label Studio'
SHAPES = ('rectangle', 'polygon', 'ellipse')


def find(tree: FileTree) -> LabelSet | None:
    """Return the Label Studio labels in `tree`, or None."""
    signs = r'(?s)\[.*"(annotations|completions|predictions)"\s*:\s*\[|\[.*"(rectangle|polygon)labels"'
    files = tree.find_multi_image_files(
        '.json', lambda start: bool(re.match(signs, start)) and '"coordinates"' not in start
    )
    return LabelSet(files, partial(_read, tree, files)) if files else None


def _read(tree: FileTree, files: list[str]) -> Labels:
    labels = Labels()
    for file in files:
        by_image: dict[str, list[dict]] = {}
        for index, task in enumerate(read_json(file), 1):
            with locate_parse_errors(file, f'task {index}'):
                if 'data' not in task:
                    raise ValueError('it is in the form JSON-MIN, and the full JSON export is needed')
                given = task.get('annotations') or task.get('completions') or []
                if 'annotations' not in task:  # Every export has that key, so this task has not been through the tool.
                    given += [
                        prediction
                        for prediction in task.get('predictions', ())
                        if prediction.get('model_version') == SIGNATURE
                    ]
                done = [annotation for annotation in given if not annotation.get('was_cancelled')]
                by_image.setdefault(_parse_file_name(task['data'], tree), []).extend(done)
        labelled = {name: done for name, done in by_image.items() if done}
        labels.notes['images left out, because their task was skipped or not done'] += len(by_image) - len(labelled)
        for (name, done), path in zip(labelled.items(), tree.find_images_by_name(list(labelled), file), strict=True):
            labels.notes['images with several annotations, of which the ground truth or the latest is used'] += (
                len(done) > 1
            )
            with locate_parse_errors(file, f'image {name}'):
                chosen = max(
                    reversed(done), key=lambda one: (bool(one.get('ground_truth')), one.get('updated_at') or '')
                )
                boxes = _parse_boxes(chosen['result'], labels)
            labels.pictures.append(Picture(path, tree.infer_file_split(file), boxes, in_fractions=True))
    return labels


def _parse_file_name(data: dict, tree: FileTree) -> str:
    for value in data.values():
        address = urlsplit(value if isinstance(value, str) else '')
        name = parse_qs(address.query).get('d', [unquote(address.path)])[0]  # Local storage has ?d=PATH.
        if get_suffix(name) in IMAGE_SUFFIXES:
            original = re.sub(r'(?<=/)[0-9a-f]{8}-(?=[^/]+$)', '', name)  # An upload gets a prefix.
            return '/' + (name if tree.has_image(name) else original).lstrip('/')
    raise ValueError('its "data" names no image file')


def _parse_boxes(results: list[dict], labels: Labels) -> list[Box]:
    # With a separate <Labels> tag, a region's class is in another result with the same id.
    classes = {result.get('id'): result['value']['labels'] for result in results if result.get('type') == 'labels'}
    boxes = []
    for result in results:
        if (kind := result['type'].removesuffix('labels')) not in SHAPES:
            labels.notes[f'results left out, because "{result["type"]}" has no box'] += result['type'] != 'labels'
            continue
        value = result['value']
        # Rotation happens in pixels, which are not square in per cent.
        across, down = (parse_number(result.get(f'original_{side}') or 100) / 100 for side in ('width', 'height'))
        degrees = parse_number(value.get('rotation') or 0)
        if kind == 'polygon':
            points = value['points']
            corners = enclose_points(
                [parse_number(x) * across for x, _ in points], [parse_number(y) * down for _, y in points]
            )
        elif kind == 'ellipse':
            x, y = parse_number(value['x']) * across, parse_number(value['y']) * down
            corners = enclose_ellipse(
                x, y, parse_number(value['radiusX']) * across, parse_number(value['radiusY']) * down, degrees
            )
        else:
            x, y = parse_number(value['x']) * across, parse_number(value['y']) * down
            far = x + parse_number(value['width']) * across, y + parse_number(value['height']) * down
            corners = enclose_rotated_box((x, y, *far), degrees, pivot=(x, y))
        x1, y1, x2, y2 = (corner / 100 / unit for corner, unit in zip(corners, (across, down) * 2, strict=True))
        names = value.get(result['type']) or classes.get(result.get('id')) or []
        labels.notes['shapes left out, because they have no class'] += not names
        boxes += [Box(parse_class_name(name), (x1, y1, x2, y2)) for name in names]
    return boxes
