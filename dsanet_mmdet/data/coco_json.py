"""Parses a COCO annotation file, as people's tools write it, into arrays."""

import json
import math
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dsanet_mmdet.data.columns import JsonColumn, encode_json_value
from dsanet_mmdet.data.geometry import enclose_rotated_box
from dsanet_mmdet.errors import UserError, format_truncated

INFO_KEY = 'dsanet'  # In the "info" of the files that we write
DIFFICULT = 'voc_difficult'  # Other converters' "difficult" counts for nothing in COCO's evaluation.
BOOLEAN_STRINGS = {'0': False, 'false': False, '': False, '1': True, 'true': True}
EXPECTED_STRUCTURE = (
    'A COCO annotation file is one JSON object with the lists "images", "annotations" and "categories".'
)
OTHER_FORMATS = {
    'shapes': 'a LabelMe file',
    '_via_img_metadata': 'a VIA project',
    'image_id': 'detection results',
    'data': "a Label Studio export in that tool's own format",
    'imagefilename': 'a Create ML file',
}


@dataclass(frozen=True)
class Annotations:
    """One file's I images, K classes and G boxes. The boxes are sorted by image, and otherwise in file order."""

    image_ids: JsonColumn  # (I,), as the file has them
    file_names: JsonColumn  # (I,)
    sizes: np.ndarray  # (I, 2) widths and heights; 0 where the file gives none
    upright: np.ndarray  # (I,) 1 or 0 where it is known whether EXIF rotation was applied, and otherwise -1
    class_names: JsonColumn  # (K,)
    class_ids: JsonColumn  # (K,), as the file has them
    images: np.ndarray  # (G,) rows of the image columns
    classes: np.ndarray  # (G,) rows of the class columns
    boxes: np.ndarray  # (G, 4) x, y, width, height
    areas: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,)
    ignored: np.ndarray  # (G,) marked "ignore"
    difficult: np.ndarray  # (G,) trained on, but neither rewarded nor missed in evaluation
    segmentations: JsonColumn  # (G,)
    notes: JsonColumn  # What the report says about the file
    titles: JsonColumn  # (1,): for a file that we wrote, what it was made from

    @property
    def title(self) -> str | None:
        return self.titles[0]


def normalize_id(value: Any) -> int | str:
    """Return one key for the equivalent ids 7, 7.0 and "7". Any other type of `value` raises ValueError."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.isdecimal() and str(int(value)) == value else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f'{value!r} is not an id')


def normalize_class_name(name: Any) -> str:
    """Return `name` in Unicode NFC, without surrounding spaces. macOS stores accents decomposed."""
    return unicodedata.normalize('NFC', str(name)).strip()


def parse_annotations(path: Path, content: bytes) -> Annotations:
    """Parse and validate `content`, the bytes of the COCO file `path`."""
    document = _parse_document(path, content)
    images = list(_parse_records(path, document, 'images', _parse_image))
    categories = list(_parse_records(path, document, 'categories', _parse_category))
    image_rows = _index_rows_by_id(path, 'images', [image[0] for image in images])
    category_rows = _index_rows_by_id(path, 'categories', [category[0] for category in categories])

    records = _parse_records(
        path, document, 'annotations', lambda record: _parse_annotation(record, image_rows, category_rows)
    )
    table = np.fromiter(records, dtype=(np.float64, 11), count=len(document['annotations']))
    classes, class_of_category, notes = _index_classes(categories, set(np.unique(table[:, 1]).astype(int).tolist()))
    table[:, 1] = class_of_category[table[:, 1].astype(np.int64)]
    order = _drop_duplicates(table)
    counts = {'annotations that repeat another, left out': len(table) - len(order)}
    table = table[order]
    counts['boxes that are rotated or drawn backwards, replaced by the box around them'] = int(table[:, 10].sum())
    notes += [f'{what}: {count:,}' for what, count in counts.items() if count]
    conversion_info = info.get(INFO_KEY, {}) if isinstance(info := document.get('info'), dict) else {}
    segmentations = [record.get('segmentation') for record in document['annotations']]
    return Annotations(
        image_ids=JsonColumn.from_values(image[0] for image in images),
        file_names=JsonColumn.from_values(image[1] for image in images),
        sizes=np.array([image[2:4] for image in images], np.int64).reshape(-1, 2),
        upright=np.array([image[4] for image in images], np.int8),
        class_names=JsonColumn.from_values(classes),
        class_ids=JsonColumn.from_values(classes.values()),
        images=table[:, 0].astype(np.int64),
        classes=table[:, 1].astype(np.int64),
        boxes=table[:, 2:6].copy(),
        areas=table[:, 6].copy(),
        crowd=table[:, 7] > 0,
        ignored=table[:, 8] > 0,
        difficult=table[:, 9] > 0,
        segmentations=JsonColumn.from_values(segmentations[row] for row in order.tolist()),
        notes=JsonColumn.from_values([*conversion_info.get('notes', ()), *notes]),
        titles=JsonColumn.from_values([conversion_info.get('title')]),
    )


def _drop_duplicates(table: np.ndarray) -> np.ndarray:
    """Return the indices of the first occurrence of each row of `table`, sorted by image."""
    as_bytes = np.ascontiguousarray(table[:, :10]).view(np.dtype((np.void, 80)))[:, 0]
    first = np.sort(np.unique(as_bytes, return_index=True)[1])
    return first[np.argsort(table[first, 0], kind='stable')]


def _parse_document(path: Path, content: bytes) -> dict:
    try:
        document = json.loads(content, object_hook=_pack_segmentation)
    except json.JSONDecodeError as error:
        raise UserError(f'{path} {_describe_syntax_error(error)} {EXPECTED_STRUCTURE}') from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise UserError(
            f'{path} is not JSON text in UTF-8 or UTF-16 ({error}). Save it as UTF-8. {EXPECTED_STRUCTURE}'
        ) from error
    if not isinstance(document, dict) or not {'images', 'categories'} <= document.keys():
        raise UserError(
            f'{path} holds {_describe_document(document)}. {EXPECTED_STRUCTURE} Pass other formats to --data.'
        )
    # Test sets come without annotations.
    document['annotations'] = document.get('annotations') or []
    return document


def _pack_segmentation(record: dict) -> dict:
    # Polygons are most of a file, and take ten times the memory as lists of floats.
    if record.get('segmentation'):
        record['segmentation'] = encode_json_value(record['segmentation'])
    return record


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return 'is empty.'
    if error.doc.lstrip()[0] not in '{[':
        return f'is not JSON: it starts with {error.doc[:30]!r}.'
    location = f'line {error.lineno}, column {error.colno}'
    if error.msg.startswith('Unterminated') or not any(end in error.doc[error.pos :] for end in ']}'):
        return f'is truncated: its JSON breaks off at {location}. Copy or export it again.'
    return f'is not valid JSON: {error.msg} at {location}. Correct it there, or export it again.'


def _describe_document(document: Any) -> str:
    first = document[0] if isinstance(document, list) and document else document
    keys = list(first) if isinstance(first, dict) else []
    description = 'a list' if isinstance(document, list) else 'an object' if keys else repr(document)
    if keys:
        description += f' with the keys {format_truncated(keys)}'
    return next((f'{name} ({description})' for key, name in OTHER_FORMATS.items() if key in keys), description)


def _parse_records[Parsed](
    path: Path, document: dict, section: str, parse: Callable[[dict], Parsed]
) -> Iterator[Parsed]:
    """Yield `parse` of each record in `section` of `document`. An error names the first invalid record."""
    if not isinstance(document[section], list):
        raise UserError(f'{path}: "{section}" is not a list. {EXPECTED_STRUCTURE}')
    for index, record in enumerate(document[section]):
        try:
            if not isinstance(record, dict):
                raise ValueError(f'it is {record!r:.60}, not an object')
            yield parse(record)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f'it has no "{error.args[0]}"' if isinstance(error, KeyError) else error
            record_id = f' (id {record["id"]!r})' if isinstance(record, dict) and 'id' in record else ''
            raise UserError(
                f'{path}: {section}[{index}]{record_id}: {cause}. Correct or remove that record.'
            ) from error


def _parse_image(record: dict) -> tuple[Any, str, int, int, int]:
    if not isinstance(record['file_name'], str) or not record['file_name']:
        raise ValueError(f'its file_name is {record["file_name"]!r}')
    width, height = (round(_parse_number(record.get(side) or 0, side)) for side in ('width', 'height'))
    upright = record.get('upright')
    return _parse_id(record), record['file_name'], width, height, int(upright) if isinstance(upright, bool) else -1


def _parse_category(record: dict) -> tuple[Any, str, str]:
    if record['name'] is None or not normalize_class_name(record['name']):
        raise ValueError('its name is empty')
    return _parse_id(record), normalize_class_name(record['name']), normalize_class_name(record.get('supercategory'))


def _parse_id(record: dict) -> int | str:
    key = normalize_id(record['id'])
    if isinstance(key, int) and abs(key) >= 2**63:
        return str(key)  # JSON readers lose such numbers.
    return record['id'] if isinstance(record['id'], str) else key


def _parse_annotation(record: dict, image_rows: dict, category_rows: dict) -> tuple[float, ...]:
    image, category = (
        image_rows.get(normalize_id(record['image_id'])),
        category_rows.get(normalize_id(record['category_id'])),
    )
    if image is None:
        raise ValueError(f'its image_id {record["image_id"]!r} is not in "images"')
    if category is None:
        raise ValueError(f'its category_id {record["category_id"]!r} is not in "categories"')
    x, y, width, height = _parse_box(record['bbox'])
    area = _parse_number(record.get('area') or 0, 'area')
    attributes = record.get('attributes')  # CVAT's
    degrees = _parse_number(attributes.get('rotation') or 0, 'rotation') % 360 if isinstance(attributes, dict) else 0
    if is_redrawn := bool(degrees) or width < 0 or height < 0:
        x, y, right, bottom = enclose_rotated_box((x, y, x + width, y + height), degrees)
        width, height, area = right - x, bottom - y, 0
    # Some tools write an area of 0 for every box.
    area = area if area > 0 else width * height
    flags = _parse_flag(record, 'iscrowd'), _parse_flag(record, 'ignore'), _parse_flag(record, DIFFICULT)
    return image, category, x, y, width, height, area, *flags, is_redrawn


def _parse_box(bbox: Any) -> tuple[float, ...]:
    if isinstance(bbox, list) and len(bbox) == 4:
        try:
            box = tuple(map(float, bbox))
            if math.isfinite(sum(box)):
                return box
        except (TypeError, ValueError):
            pass
    raise ValueError(f'its bbox is {bbox!r:.80}, not the four numbers [x, y, width, height]')


def _parse_number(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        number = float(value)
        return number if math.isfinite(number) else 0  # pandas writes NaN for what is missing.
    raise ValueError(f'its {name} is {value!r:.60}, not a number')


def _parse_flag(record: dict, name: str) -> bool:
    value = record.get(name)
    if not value:
        return False
    if isinstance(value, str) and value.lower() in BOOLEAN_STRINGS:
        return BOOLEAN_STRINGS[value.lower()]
    return _parse_number(value, name) != 0


def _index_rows_by_id(path: Path, section: str, ids: list[Any]) -> dict[int | str, int]:
    rows: dict[int | str, int] = {}
    for row, record_id in enumerate(ids):
        if (first := rows.setdefault(normalize_id(record_id), row)) != row:
            raise UserError(
                f'{path}: {section}[{first}] and {section}[{row}] both have the id {record_id!r}, so their '
                'annotations cannot be told apart. Give each its own id.'
            )
    return rows


def _index_classes(
    categories: list[tuple[Any, str, str]], used: set[int]
) -> tuple[dict[str, Any], np.ndarray, list[str]]:
    """Return each class's id by name, each category's class index, and notes on the merged or dropped categories."""
    classes: dict[str, Any] = {}
    notes = []
    for row, (record_id, name, _) in enumerate(categories):
        if row not in used and normalize_id(record_id) == 0 and _is_parent(name, categories):
            notes.append(f'category 0 ({name!r}) is an unused parent of the others, and not a class')
        elif name in classes:
            notes.append(f'categories {classes[name]!r} and {record_id!r} are both named {name!r}, and are one class')
        else:
            classes[name] = record_id
    rows = {name: row for row, name in enumerate(classes)}
    return classes, np.array([rows.get(name, -1) for _, name, _ in categories], np.int64), notes


def _is_parent(name: str, categories: list[tuple[Any, str, str]]) -> bool:
    """Roboflow's category 0 is what the others name as their supercategory, and may have one's name."""
    return any(name in other[1:] for other in categories if normalize_id(other[0]) != 0)
