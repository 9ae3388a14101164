"""YOLO: one text file for each image, with fractions of its size, and perhaps a YAML file that names the splits."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from dsanet_mmdet.data.formats.labels import (
    Box,
    Labels,
    LabelSet,
    Picture,
    locate_parse_errors,
    parse_class_name,
    read_text,
)
from dsanet_mmdet.data.formats.tree import FileTree, read_prefix, sample_evenly
from dsanet_mmdet.data.geometry import enclose_points
from dsanet_mmdet.data.listing import IMAGE_SUFFIXES, get_suffix, list_files
from dsanet_mmdet.data.splits import SPLIT_WORDS
from dsanet_mmdet.errors import UserError, format_truncated

TITLE = 'YOLO'
NAME_FILES = ('classes.txt', 'obj.names', 'classes.names', 'labels.txt', '_darknet.labels')
ROW = re.compile(r'\d+(\.0*)?([\s,]+[-+.\de]+){4}')
MAX_YAML_BYTES, MAX_CLASSES = 2**20, 100_000
KEYPOINTS = 'it looks like a box with keypoints, and the YAML file has no kpt_shape for them'
MAX_NORMALIZED_COORDINATE = 1.5  # A greater value is no rounding error.


def find(tree: FileTree) -> LabelSet | None:
    """Return the YOLO labels in `tree`, or None."""
    yaml_files = tree.find_multi_image_files('.yaml', _is_dataset_yaml) + tree.find_multi_image_files(
        '.yml', _is_dataset_yaml
    )
    if len(yaml_files) > 1:
        yaml_files = [path for path in yaml_files if Path(path).stem in ('data', 'dataset')] or yaml_files
    if len(yaml_files) > 1:
        raise UserError(
            f'{tree.root} has several YAML files: {format_truncated(yaml_files)}. Pass one of them to --data.'
        )
    if not yaml_files and not any(ROW.match(read_prefix(path)) for path in _sample_each_directory(tree)):
        return None
    settings = _read_settings(yaml_files[0]) if yaml_files else {}
    lists = [
        path for path in tree.list_label_files('.txt') if Path(path).stem in SPLIT_WORDS and 'ImageSets' not in path
    ]
    entries = {
        SPLIT_WORDS[key]: settings[key] for key in SPLIT_WORDS if settings.get(key) not in (None, '', 'null', '~')
    }
    entries = entries or {SPLIT_WORDS[Path(path).stem]: path for path in lists}
    entries.pop('test' if 'val' in entries else '', None)
    base_directory = Path(yaml_files[0]).parent if yaml_files else tree.root
    images = {
        split: _list_images(split_entry, base_directory, settings, yaml_files[:1])
        for split, split_entry in entries.items()
    }
    if images.get('val') == images.get('train'):
        images.pop('val', None)  # A split is made instead.
    pairs: list[tuple[str | None, str]] = [(split, image) for split in images for image in images[split]]
    pairs = pairs or [(tree.infer_split(path), path) for path in tree.images]
    labelled = _match_label_files(pairs, tree, declared=bool(images))
    name_files = [path for path in tree.files if os.path.basename(path) in NAME_FILES or get_suffix(path) == '.names']
    files = [*yaml_files, *lists, *name_files, *(label for *_, label in labelled if label)]
    source = yaml_files[0] if yaml_files else str(tree.root)
    read = partial(_read, tree, labelled, settings, name_files, source)
    return LabelSet(files, read, [image for _, image, _ in labelled], is_declared=bool(yaml_files))


def _is_dataset_yaml(start: str) -> bool:
    return bool(re.search(r'(?m)^\W*(names|nc)\W*:', start) or re.search(r'(?ms)^train *:.*^val *:', start))


def _sample_each_directory(tree: FileTree) -> Iterator[str]:
    by_directory: dict[str, list[str]] = {}
    for path in tree.list_label_files('.txt'):
        by_directory.setdefault(os.path.dirname(path), []).append(path)
    for paths in by_directory.values():
        yield from sample_evenly([path for path in paths[:2000] if os.path.getsize(path)])


def _read_settings(path: str) -> dict:
    """Return the YAML file `path` with string values only, so a class named `no` keeps its name and tags are inert."""
    try:
        if os.path.getsize(path) > MAX_YAML_BYTES:
            raise yaml.YAMLError(f'it is larger than the limit of {MAX_YAML_BYTES >> 20} MiB')
        if not isinstance(settings := yaml.load(read_text(path), yaml.BaseLoader), dict):
            raise yaml.YAMLError('it is not a mapping')
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f'{path} cannot be read as YAML: {error}. Correct it.') from error
    return settings


def _list_images(split_entry: Any, base_directory: Path, settings: dict, yaml_files: list[str]) -> list[str]:
    images: list[str] = []
    for entry in split_entry if isinstance(split_entry, list) else [split_entry]:
        if not isinstance(entry, str) or not (path := _resolve_path(entry, base_directory, settings.get('path'))):
            raise UserError(
                f'{yaml_files[0]}: the split {entry if isinstance(entry, str) else ""} is not in {base_directory}. '
                'Correct it.'
            )
        if path.is_dir():
            images += [file for file in list_files(path) if get_suffix(file) in IMAGE_SUFFIXES]
            continue
        lines = [line.strip() for line in read_text(str(path)).splitlines() if line.strip()]
        matches = [
            _resolve_path(line, path.parent, None, min_parts=2)
            or _resolve_path(line, base_directory, None, min_parts=2)
            for line in lines
        ]
        if missing := [line for line, image in zip(lines, matches, strict=True) if not image]:
            raise UserError(
                f'{path}: {len(missing):,} of its images are missing: {format_truncated(missing)}. Correct the list.'
            )
        images += map(str, matches)
    return list(dict.fromkeys(images))


def _resolve_path(entry: str, base_directory: Path, root: Any, min_parts: int = 1) -> Path | None:
    """Return the longest suffix of `entry`, often a path on another machine, that exists in `base_directory`."""
    parts = [part for part in PureWindowsPath(entry).parts[bool(PureWindowsPath(entry).anchor) :] if part != '..']
    roots = [base_directory / root] if isinstance(root, str) else []
    endings = [base_directory.joinpath(*parts[start:]) for start in range(max(len(parts) - min_parts, 0) + 1)]
    # What lies beside the YAML file comes first: `path` may lead to another copy of the set.
    candidates = [endings[0], *(base / entry.replace('\\', '/') for base in (*roots, base_directory)), *endings[1:]]
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)


def _match_label_files(
    pairs: list[tuple[str | None, str]], tree: FileTree, declared: bool
) -> list[tuple[str | None, str, str]]:
    """Return each (split, image) of `pairs` with its label file, or '' if it has none."""
    directories: dict[str, list[str]] = {}
    for directory in {os.path.dirname(image) for _, image in pairs}:
        sibling = re.sub(r'(?i)(.*[/\\])(?:images|jpegimages)(?=[/\\]|$)', r'\1labels', directory)
        given = [str(tree.only)] if tree.only and tree.only.is_dir() else []
        directories[directory] = [
            path
            for path in dict.fromkeys([*given, sibling, sibling.replace('labels', 'Labels'), directory])
            if os.path.isdir(path)
        ]
    listed = {directory: set(os.listdir(directory)) for candidates in directories.values() for directory in candidates}
    labelled = []
    for split, image in pairs:
        directory, name = os.path.split(os.path.splitext(image)[0] + '.txt')
        labelled.append(
            (
                split,
                image,
                next(
                    (
                        os.path.join(candidate, name)
                        for candidate in directories[directory]
                        if name in listed[candidate]
                    ),
                    '',
                ),
            )
        )
    with_labels = {os.path.dirname(image) for _, image, label in labelled if label}
    return labelled if declared else [one for one in labelled if os.path.dirname(one[1]) in with_labels]


def _read(tree: FileTree, labelled: list, settings: dict, name_files: list[str], source: str) -> Labels:
    for split in {split for split, *_ in labelled} or [None]:
        if not any(label for split_name, _, label in labelled if split_name == split):
            raise UserError(
                f'{source}: no label file was found for the {split or "unsplit"} images. They belong beside them, '
                'or in a directory `labels` that mirrors `images`.'
            )
    names, labels = _read_class_names(settings, name_files, source), Labels()
    with locate_parse_errors(source, 'kpt_shape'):
        points, values = map(int, settings.get('kpt_shape', (0, 0)))
    long_rows = []
    for split, image, label in labelled:
        boxes = []
        for location, line in enumerate(read_text(label).splitlines() if label else (), 1):
            if line.strip() and not line.startswith('#'):
                try:
                    row = [float(word) for word in line.split()]
                    row = row[:5] if points and len(row) == 5 + points * values else row
                    boxes.append(_parse_box(row, names))
                    long_rows += [(label, location, row[1:])] if len(row) > 6 else []
                except (ValueError, OverflowError) as error:
                    raise UserError(f'{label}, line {location}: {error}. Correct that line.') from error
        labels.notes['images without a label file, taken as background'] += not label
        labels.pictures.append(Picture(image, split, boxes, in_fractions=True))
    _refuse_keypoint_pairs(long_rows)
    _refuse_orphans(labelled)
    if names is None:
        labels.notes['classes that go by their numbers, because no names were found'] += len(
            used := {box.name for picture in labels.pictures for box in picture.boxes}
        )
        names = dict(enumerate(sorted(used, key=int)))
    labels.classes = list(names.values())
    return labels


def _read_class_names(settings: dict, name_files: list[str], source: str) -> dict[int, str] | None:
    if 'names' in settings:
        with locate_parse_errors(source, 'names'):
            if isinstance(names := settings['names'], str):
                raise ValueError('they are neither a list nor a mapping')
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return dict(sorted((int(label), parse_class_name(name)) for label, name in pairs))
    lists = {tuple(read_text(path).strip().splitlines()): path for path in name_files}
    if len(lists) > 1:
        raise UserError(
            f'{format_truncated(lists.values())} name different classes. Make them agree, or add a data.yaml.'
        )
    for lines, path in lists.items():
        with locate_parse_errors(path):
            return dict(enumerate(parse_class_name(line) for line in lines if line.strip())) or None
    return None


def _parse_box(row: list[float], names: dict[int, str] | None) -> Box:
    label, *values = row
    if label != int(label) or not (int(label) in names if names else 0 <= label < MAX_CLASSES):
        raise ValueError(f'its class {label:g} is not one of the {len(names or ())} that are named, counting from 0')
    if len(values) > 5 and _has_visibilities(values):
        raise ValueError(KEYPOINTS)
    if len(values) < 4:
        raise ValueError(f'it has {len(values)} coordinates, and a box needs 4')
    values = values[: len(values) // 2 * 2]  # An odd one out is a confidence.
    if not all(1 - MAX_NORMALIZED_COORDINATE <= value <= MAX_NORMALIZED_COORDINATE for value in values):
        raise ValueError('its values are not fractions of the image size, from 0 to 1, and may be pixels')
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return Box(names[int(label)] if names else str(int(label)), enclose_points(values[::2], values[1::2]))


def _has_visibilities(values: list[float]) -> bool:
    """Return whether `values` are a box followed by keypoint triples."""
    flags = values[6::3]
    return len(values) % 3 == 1 and set(flags) <= {0, 1, 2} and (len(values) % 2 == 1 or 2 in flags)


def _refuse_keypoint_pairs(rows: list[tuple[str, int, list[float]]]) -> None:
    """Refuse `rows` that are boxes with keypoints, which unlike a polygon's points lie inside the box."""

    def has_keypoints(x: float, y: float, width: float, height: float, *rest: float) -> bool:
        points = [(width, height), *((u, v) for u, v in zip(rest[::2], rest[1::2], strict=False) if u or v)]
        first, *others = (abs(u - x) <= 0.55 * width and abs(v - y) <= 0.55 * height for u, v in points)
        return not first and all(others)

    suspects = [(file, location) for file, location, values in rows if has_keypoints(*values)]
    if len({len(values) for *_, values in rows}) == 1 and len(suspects) > len(rows) / 2:
        raise UserError(f'{suspects[0][0]}, line {suspects[0][1]}: {KEYPOINTS}. Add that to it.')


def _refuse_orphans(labelled: list) -> None:
    used = {label for *_, label in labelled if label}
    image_directories = {os.path.dirname(label): os.path.dirname(image) for _, image, label in labelled if label}
    orphans = []
    for directory, images in image_directories.items():
        stems = {os.path.splitext(name)[0] for name in os.listdir(images) if get_suffix(name) in IMAGE_SUFFIXES}
        paths = (
            os.path.join(directory, name)
            for name in os.listdir(directory)
            if name.endswith('.txt') and name[:-4] not in stems
        )
        orphans += [path for path in paths if path not in used and ROW.match(read_prefix(path))]
    if orphans:
        raise UserError(
            f'{len(orphans):,} label files have no image of their name: {format_truncated(sorted(orphans))}. '
            'Restore those images, or remove these files.'
        )
