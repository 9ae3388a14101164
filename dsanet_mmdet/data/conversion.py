"""Writes labels of any format, and parts or unions of sets, as COCO files for the one reader."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from dsanet_mmdet.data.cache import get_cached_files
from dsanet_mmdet.data.coco_json import DIFFICULT, INFO_KEY
from dsanet_mmdet.data.formats.labels import Labels, LabelSet, Picture
from dsanet_mmdet.data.image_check import probe_images, read_file_stamps, refuse_images
from dsanet_mmdet.data.reader import Split
from dsanet_mmdet.data.splits import SplitPaths

UNSPLIT = 'all'
Part = tuple[Split, np.ndarray]  # Some rows of a split


def convert_labels(label_set: LabelSet, images: Sequence[str], origin: str) -> dict[str, SplitPaths]:
    """Return a cached COCO file for each split of `label_set`. `images` invalidate it, and `origin` names it."""
    files = [*label_set.files, *(label_set.images or images)]
    state = hashlib.sha256(os.fsencode('\0'.join(files)) + read_file_stamps('', files).tobytes()).hexdigest()
    return _cache_documents(origin, state, lambda: _build_documents(label_set.read(), origin))


def combine_splits(splits: dict[str, list[Part]], classes: Sequence[str], origin: str) -> dict[str, SplitPaths]:
    """Return a cached COCO file of the parts in each of `splits`, with `classes` matched by name."""
    state = [
        (name, part.path, part.digest, part.directory, rows.tolist()) for name in splits for part, rows in splits[name]
    ]
    digest = hashlib.sha256(repr(state).encode()).hexdigest()
    return _cache_documents(
        origin, digest, lambda: {name: _merge_documents(splits[name], classes, f'{origin}, {name}') for name in splits}
    )


def _cache_documents(subject: str, state: str, make: Callable[[], dict[str, dict]]) -> dict[str, SplitPaths]:
    def encode_files() -> dict[str, bytes]:
        files, directories = {}, {}
        for name, document in make().items():
            directories[name] = os.path.commonpath(
                {os.path.dirname(image['file_name']) for image in document['images']}
            )
            for image in document['images']:
                image['file_name'] = image['file_name'].removeprefix(os.path.join(directories[name], ''))
            files[f'{name}.json'] = _encode_json(document)
        return {**files, 'directories.json': _encode_json(directories)}

    cache_directory = get_cached_files(subject, state, encode_files)
    directories = orjson.loads((cache_directory / 'directories.json').read_bytes())
    return {
        name: SplitPaths(cache_directory / f'{name}.json', Path(directory)) for name, directory in directories.items()
    }


def _build_documents(labels: Labels, origin: str) -> dict[str, dict]:
    used = {box.name for picture in labels.pictures for box in picture.boxes}
    classes = list(dict.fromkeys([*labels.classes, *sorted(used)]))
    ids = {name: label for label, name in enumerate(classes, 1)}
    notes, by_split = [f'{what}: {count:,}' for what, count in labels.notes.items() if count], {}  # type: ignore[var-annotated]
    for picture in labels.pictures:
        by_split.setdefault(picture.split or UNSPLIT, []).append(picture)
    documents = {}
    for split in sorted(by_split, key=lambda split: split != 'train'):
        title = origin if split == UNSPLIT else f'{origin}, {split}'
        documents[split] = _build_document(title, notes, ids, *_build_records(by_split[split], ids, title))
        notes = []  # They are about the whole set.
    return documents


def _build_records(pictures: list[Picture], ids: dict[str, int], title: str) -> tuple[list[dict], list[dict]]:
    probes, problems = probe_images([picture.path for picture in pictures])
    refuse_images(title, list(problems.values()), 'Restore these files, or remove them and their labels.')
    images: dict[str, dict] = {}
    annotations = []
    for picture, (width, height) in zip(pictures, probes[:, :2].tolist(), strict=True):
        size = dict(zip(('width', 'height'), picture.size, strict=True))
        image = images.setdefault(picture.path, {'id': len(images) + 1, 'file_name': picture.path, **size})
        across, down = (width, height) if picture.in_fractions else (1, 1)
        for name, (x1, y1, x2, y2), is_difficult in picture.boxes:
            box = [round(value, 4) for value in (x1 * across, y1 * down, (x2 - x1) * across, (y2 - y1) * down)]
            record = {'image_id': image['id'], 'category_id': ids[name], 'bbox': box, 'area': box[2] * box[3]}
            annotations.append({**record, 'iscrowd': 0, **({DIFFICULT: 1} if is_difficult else {})})
    return list(images.values()), annotations


def _merge_documents(parts: list[Part], classes: Sequence[str], title: str) -> dict:
    """Return one COCO document for `parts`. A single file keeps its ids, and several are renumbered."""
    first, ids = parts[0][0].annotations, {name: label for label, name in enumerate(classes, 1)}
    if set(classes) == set(first.class_names.tolist()):
        ids = dict(zip(first.class_names.tolist(), first.class_ids.tolist(), strict=True))
    images: dict[str, dict] = {}
    annotations, notes = [], []
    for split, rows in parts:
        table, category_ids = split.annotations, [ids[name] for name in split.annotations.class_names.tolist()]
        notes += table.notes.tolist() if title.endswith('train') else []
        for row, (width, height) in zip(rows.tolist(), split.files.sizes[rows].tolist(), strict=True):
            path, image_id = (
                os.path.abspath(split.get_image_path(row)),
                table.image_ids[row] if len(parts) == 1 else len(images) + 1,
            )
            image = images.setdefault(path, {'id': image_id, 'file_name': path, 'width': width, 'height': height})
            image['upright'] = bool(split.files.upright[row])
            for box in range(*split.get_box_slice(row).indices(len(table.boxes))):
                record = {
                    'image_id': image['id'],
                    'category_id': category_ids[table.classes[box]],
                    'bbox': table.boxes[box],
                }
                record |= {'area': table.areas[box], 'iscrowd': int(table.crowd[box])}
                rare = {
                    'ignore': table.ignored[box],
                    DIFFICULT: table.difficult[box],
                    'segmentation': table.segmentations[box],
                }
                annotations.append(record | {name: value for name, value in rare.items() if value})
    return _build_document(title, notes, ids, list(images.values()), annotations)


def _build_document(
    title: str, notes: list[str], ids: dict[str, Any], images: list[dict], boxes: Iterable[dict]
) -> dict:
    return {
        'info': {INFO_KEY: {'title': title, 'notes': notes}},
        'categories': [{'id': record_id, 'name': name} for name, record_id in ids.items()],
        'images': images,
        'annotations': [{'id': number, **record} for number, record in enumerate(boxes, 1)],
    }


def _encode_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
