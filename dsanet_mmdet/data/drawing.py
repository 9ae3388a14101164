"""Draws labelled boxes on pictures."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from importlib.metadata import distributions
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from dsanet_mmdet.data.captions import CaptionLayout
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.data.reader import Split
from dsanet_mmdet.files import SIGNATURE, write_atomically

GOLDEN_RATIO = 0.618034  # Steps of it keep neighbouring labels' hues far apart.
GAP = 4
MAX_CAPTIONS = 300  # Each is compared with every box.
CJK_FONT = 'noto-cjk-sans-otc'


class Line(NamedTuple):
    colour: tuple[int, ...]
    weight: float = 1
    is_dashed: bool = False


def draw_boxes(
    bgr: np.ndarray, corners: np.ndarray, labels: Sequence[int | Line], captions: Sequence[str], side: int | None = None
) -> Image.Image:
    """Return `bgr` (H, W, 3) with the boxes `corners` (P, 4), their `labels` and `captions`, the first on top.

    `side` resizes the longer side before drawing.

    A caption that would hide another object is left out, unless it is the first in its colour.
    """
    zoom = 1.0 if side is None else side / max(bgr.shape[:2])
    size = [max(round(length * zoom), 1) for length in bgr.shape[1::-1]]
    resized = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    picture = Image.fromarray(cv2.cvtColor(resized, cv2.COLOR_BGR2RGB))
    pen, boxes = ImageDraw.Draw(picture), np.reshape(corners, (-1, 4)) * zoom
    text_size = max(round(max(picture.size) / max(55, 9 * len(captions) ** 0.5)), 11)
    lines = [label if isinstance(label, Line) else Line(_get_label_colour(label)) for label in labels]
    for box, line in zip(boxes[::-1].tolist(), lines[::-1], strict=True):
        _draw_outline(pen, box, line, max(round(line.weight * max(text_size // 7, 2)), 1))
    layout, captioned = CaptionLayout(boxes, picture.size), set()
    for row in (
        row for row, caption in enumerate(captions) if caption and (row < MAX_CAPTIONS or lines[row] not in captioned)
    ):
        text, font = _select_caption_font(f' {captions[row]} ', labels[row], text_size)
        _, top, width, bottom = font.getbbox(text)
        if position := layout.place_caption(row, width, bottom - top + 4, is_required=lines[row] not in captioned):
            captioned.add(lines[row])
            pen.rectangle(position, fill=lines[row].colour)
            pen.text((position[0], position[1] + 2 - top), text, fill='black', font=font)
    return picture


def tile_images(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    """Return `pictures` as one grid with a number of `columns`."""
    cells = [ImageOps.expand(picture, GAP // 2, 'white') for picture in pictures]
    width, height = max(cell.width for cell in cells), max(cell.height for cell in cells)
    sheet = Image.new('RGB', (min(columns, len(cells)) * width, math.ceil(len(cells) / columns) * height), 'white')
    for index, cell in enumerate(cells):
        sheet.paste(cell, (index % columns * width, index // columns * height))
    return sheet


def draw_labels(split: Split, row: int, side: int) -> Image.Image:
    """Return the image `row` of `split` with its training boxes, resized to a longer side of `side`."""
    boxes = split.get_box_slice(row)
    shown = boxes.start + np.flatnonzero(split.usable[boxes])
    labels, crowd = split.annotations.classes[shown].tolist(), split.annotations.crowd[shown]
    names = (split.annotations.class_names[label] for label in labels)
    captions = [f'{name} (crowd)' if is_crowd else name for name, is_crowd in zip(names, crowd, strict=True)]
    image = read_image(split.get_image_path(row), upright=split.files.upright[row])
    return draw_boxes(image, split.corners[shown], labels, captions, side)


def draw_contact_sheet(splits: Sequence[Split], per_split: int = 8) -> Image.Image:
    """Return a grid of `per_split` evenly spaced labelled images from each of `splits`."""
    rows = [np.linspace(0, len(split) - 1, min(per_split, len(split))).round().astype(int) for split in splits]
    return tile_images(
        [draw_labels(split, row, 448) for split, some in zip(splits, rows, strict=True) for row in some], 4
    )


def save_signed(picture: Image.Image, path: Path) -> None:
    """Save `picture` to `path` as a PNG or JPEG with our signature, so that a later command may replace it."""
    (text := PngInfo()).add_text('Software', SIGNATURE)
    with write_atomically(path) as partial:
        picture.save(partial, 'PNG' if path.suffix.lower() == '.png' else 'JPEG', comment=SIGNATURE, pnginfo=text)


def _draw_outline(pen: ImageDraw.ImageDraw, box: list[float], line: Line, width: int) -> None:
    if not line.is_dashed:
        return pen.rectangle(box, outline=line.colour, width=width)
    x1, y1, x2, y2 = box
    for start, end in pairwise(np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)])):
        stops = np.linspace(start, end, 2 * min(int(np.abs(end - start).max() / (5 * width)), 500) + 2)
        for dash in stops.reshape(-1, 4).tolist():
            pen.line(dash, fill=line.colour, width=width)
    return None


def _get_label_colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.33 + label * GOLDEN_RATIO) % 1, 0.65, 1))


def _select_caption_font(caption: str, label: int | Line, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `caption` as one line, and a font with its letters. Without such a font, `label` replaces them."""
    text = ''.join(letter if letter.isprintable() else ' ' for letter in caption)
    if file := _find_font(''.join(sorted(letter for letter in set(text) if not letter.isascii()))):
        return text, load_font(size, file)
    return f' #{label if isinstance(label, int) else ""}{text.encode("ascii", "ignore").decode()}', load_font(size)


@cache
def _find_font(letters: str) -> str | None:
    # matplotlib's length font has accents, Greek, Cyrillic, Hebrew and Arabic, which Pillow's lacks.
    cjk = (
        str(file.locate())
        for package in distributions(name=CJK_FONT)
        for file in package.files or ()
        if file.suffix == '.ttc'
    )
    others = (font.fname for font in font_manager.fontManager.ttflist if 'Last Resort' not in font.name)
    files = chain([font_manager.findfont('DejaVu Sans')], cjk, others)
    return next(
        (file for file in files if all(map(font_manager.get_font(file).get_char_index, map(ord, letters)))), None
    )


@cache
def load_font(size: int, file: str | None = None) -> ImageFont.FreeTypeFont:
    """Return the font in `file`, by default DejaVu Sans, at `size` pixels."""
    return ImageFont.truetype(str(file or _find_font('')), size)
