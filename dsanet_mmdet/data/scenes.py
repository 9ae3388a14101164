"""Draws the demo's data set: shapes on cluttered backgrounds, in COCO 2017's layout."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ('circle', 'square', 'triangle')


def write_scenes(directory: Path, train: int, val: int, size: int = 128, seed: int = 0) -> None:
    """Write `train` and `val` numbers of images, `size` pixels wide, with their labels to `directory`."""
    random = np.random.default_rng(seed)
    categories = [{'id': label + 1, 'name': name} for label, name in enumerate(CLASSES)]
    for split, count in (('train2017', train), ('val2017', val)):
        (directory / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for image_id in range(1, count + 1):
            picture, objects = _draw_scene(random, size)
            picture.save(directory / split / f'{image_id:04}.png')
            images.append({'id': image_id, 'file_name': f'{image_id:04}.png', 'width': size, 'height': picture.height})
            annotations += [{'image_id': image_id, **record} for record in objects]
        annotations = [{'id': index + 1, **record} for index, record in enumerate(annotations)]
        (directory / 'annotations').mkdir(exist_ok=True)
        document = {'images': images, 'annotations': annotations, 'categories': categories}
        (directory / 'annotations' / f'instances_{split}.json').write_text(json.dumps(document))


def _draw_scene(random: np.random.Generator, size: int) -> tuple[Image.Image, list[dict]]:
    # Two heights, so that batches are padded as they are with real photos.
    height = int(random.choice([size, size * 3 // 4]))
    patches = Image.fromarray(random.integers(0, 110, (5, 5, 3), np.uint8))
    picture = patches.resize((size, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for _ in range(4):
        pen.line(random.integers(0, size, 4).tolist(), fill=_sample_colour(random))
    objects: list[dict] = []
    for _ in range(random.integers(2, 7)):
        side = int(random.integers(size // 6, size * 2 // 5))
        x, y = int(random.integers(size - side)), int(random.integers(height - side))
        box = [x, y, side, side]
        if not any(_has_overlap(box, other['bbox']) for other in objects):
            label = int(random.integers(len(CLASSES)))
            _draw_shape(pen, CLASSES[label], (x, y, x + side - 1, y + side - 1), _sample_colour(random))
            objects.append({'category_id': label + 1, 'bbox': box, 'area': side * side, 'iscrowd': 0})
    return picture, objects


def _draw_shape(pen: ImageDraw.ImageDraw, name: str, box: tuple[int, ...], colour: tuple[int, ...]) -> None:
    left, top, right, bottom = box
    if name == 'circle':
        pen.ellipse(box, fill=colour)
    elif name == 'square':
        pen.rectangle(box, fill=colour)
    else:
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill=colour)


def _sample_colour(random: np.random.Generator) -> tuple[int, ...]:
    return tuple(random.integers(120, 256, 3).tolist())


def _has_overlap(a: list[int], b: list[int]) -> bool:
    return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))
