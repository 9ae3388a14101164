"""The report's pictures, with a distinct style for true positives, false positives and false negatives."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from dsanet_mmdet.data.drawing import Line, draw_boxes
from dsanet_mmdet.data.images import read_image
from dsanet_mmdet.evaluation import mistakes
from dsanet_mmdet.evaluation.diagnosis import Diagnosis
from dsanet_mmdet.evaluation.mistakes import NONE, Mistake

# The line styles differ too, for colour-blind readers.
TRUE_POSITIVE, FALSE_POSITIVE, LABEL = (
    Line((0, 130, 255)),
    Line((255, 70, 70), 2),
    Line((255, 225, 0), 1.5, is_dashed=True),
)
PER_KIND, SUSPECTS, WORST_IMAGES = 12, 24, 6
CROP_SIDE, WHOLE_SIDE, CONTEXT = 256, 960, 2.2


class Picture(NamedTuple):
    jpeg: bytes
    file_name: str
    caption: str


def build_galleries(diagnosis: Diagnosis) -> dict[str, list[Picture]]:
    """Return the pictures of `diagnosis` for each error type, for 'suspects', and for the 'worst' images."""
    subjects_by_kind: dict[str, Sequence[Mistake | int]] = {
        'worst': diagnosis.find_worst_images(WORST_IMAGES),
        'suspects': mistakes.find_suspect_labels(diagnosis.mistakes)[:SUSPECTS],
        **{kind: [entry for entry in diagnosis.mistakes if entry.kind == kind][:PER_KIND] for kind in mistakes.KINDS},
    }
    by_image, drawn = defaultdict(set), {}
    for subject in (subject for subjects in subjects_by_kind.values() for subject in subjects):
        by_image[subject.image if isinstance(subject, Mistake) else subject].add(subject)
    for image, subjects in by_image.items():
        if (result := diagnosis.evaluation.results[image]).path:  # A pipeline's meta_keys may leave it out.
            pixels = read_image(result.path, result.upright, result.pixel_range)
            for entry in subjects:
                drawn[entry] = (
                    _draw_crop(diagnosis, pixels, entry)
                    if isinstance(entry, Mistake)
                    else _draw_image(diagnosis, pixels, entry)
                )
    return {name: [drawn[entry] for entry in subjects if entry in drawn] for name, subjects in subjects_by_kind.items()}


def _draw_image(diagnosis: Diagnosis, pixels: np.ndarray, image: int) -> Picture:
    truth, detections, point = diagnosis.evaluation.truth, diagnosis.evaluation.detections, diagnosis.point
    misses = truth.select_rows(point.is_missed & (truth.images == image))
    alarms, hits = (
        detections.select_rows(selected & (detections.images == image))
        for selected in (point.is_false_positive, point.is_true_positive)
    )
    names = [diagnosis.evaluation.classes[label] for label in (*misses.labels, *alarms.labels)] + [''] * len(
        hits.labels
    )
    lines = [
        line
        for selected, line in ((misses, LABEL), (alarms, FALSE_POSITIVE), (hits, TRUE_POSITIVE))
        for _ in selected.labels
    ]
    corners = np.concatenate([selected.corners for selected in (misses, alarms, hits)])
    caption = f'{len(hits.labels):,} found, {len(misses.labels):,} missed, {len(alarms.labels):,} false'
    return _encode_picture(draw_boxes(pixels, corners, lines, names, WHOLE_SIDE), diagnosis.file_names[image], caption)


def _draw_crop(diagnosis: Diagnosis, pixels: np.ndarray, mistake: Mistake) -> Picture:
    evaluation, boxes, lines, sentences = diagnosis.evaluation, [], [], []
    if mistake.detection != NONE:
        predicted = evaluation.detections.select_rows([mistake.detection])
        boxes, lines = [predicted.corners], [FALSE_POSITIVE]
        sentences = [f'Detected: {evaluation.classes[predicted.labels[0]]}, {predicted.scores[0]:.2f}']  # type: ignore[index]
    if mistake.truth != NONE:
        true = evaluation.truth.select_rows([mistake.truth])
        boxes, lines = [true.corners, *boxes], [LABEL, *lines]
        sentences.append(f'Labelled: {evaluation.classes[true.labels[0]]}')
    sentences += {mistakes.BACKGROUND: ['No label'], mistakes.MISSED: ['Not detected']}.get(mistake.kind, [])
    corners, size = np.concatenate(boxes), np.array(pixels.shape[1::-1])
    low, high = corners[:, :2].min(0), corners[:, 2:].max(0)
    extent = np.minimum(max(int(CONTEXT * (high - low).max()), CROP_SIDE // 4), size)
    x, y = np.clip((low + high - extent) / 2, 0, size - extent).astype(int)
    window = pixels[y : y + extent[1], x : x + extent[0]]
    picture = draw_boxes(window, corners - (x, y, x, y), lines, [''] * len(lines), CROP_SIDE)
    location = f'{diagnosis.file_names[mistake.image]} at {low[0]:.0f}, {low[1]:.0f}'
    return _encode_picture(picture, location, '. '.join(sentences) + '.')


def _encode_picture(drawn: Image.Image, file_name: str, caption: str) -> Picture:
    with io.BytesIO() as file:
        drawn.save(file, 'JPEG', quality=85, subsampling=0)
        return Picture(file.getvalue(), file_name, caption)
