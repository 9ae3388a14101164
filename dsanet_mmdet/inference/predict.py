"""`dsanet predict`: images, directories and video in, `predictions.json` and pictures out."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dsanet_mmdet.data.images import UnreadableImageError
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.attention_maps import compute_attention_maps, draw_attention, find_viewable_modules
from dsanet_mmdet.inference.detections import Detections
from dsanet_mmdet.inference.detector import Detector
from dsanet_mmdet.inference.formats import WRITERS
from dsanet_mmdet.inference.outputs import Pictures, Records
from dsanet_mmdet.inference.sources import Frame, convert_to_pixels, count_frames, find_sources, iter_frames
from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runtime.process import register_stop_callback


@dataclass(frozen=True)
class AttentionRequest:
    rank: int = 1  # Of the detection, by score
    point: Sequence[float] | None = None  # Instead of a detection


def predict(
    detector: Detector,
    inputs: Sequence[Path],
    out: Path,
    draws: bool = True,
    attention: AttentionRequest | None = None,
    label_format: str | None = None,
) -> int:
    """Run `detector` on `inputs`, write the results to `out`, and return the number of unreadable files.

    `draws` saves pictures, `attention` adds attention maps, and `label_format` is a key of `WRITERS`.
    """
    directory, unreadable = OutputDirectory(out), []
    sources = find_sources(inputs, directory)
    directory.inputs.update(os.path.realpath(source.path) for source in sources)
    if attention:
        find_viewable_modules(detector)
    writers = [WRITERS[label_format](directory, detector.classes, detector.category_ids)] if label_format else []
    with (
        ExitStack() as at_end,
        closing(Records(directory, detector.category_ids)) as records,
        closing(Pictures(directory)) as pictures,
        register_stop_callback(records.close, pictures.close, *(at_end.callback(writer.close) for writer in writers)),
        tqdm(total=sum(map(count_frames, sources)), unit='image', disable=None) as progress,
    ):
        for frame, outcome in detector.detect_frames(chain.from_iterable(map(iter_frames, sources))):
            progress.update()
            if isinstance(outcome, UnreadableImageError):
                unreadable.append(frame.source)
                progress.write(f'Skipped: {outcome}', file=sys.stderr)
                continue
            pixels, detections = outcome
            records.add(frame, detections)
            for writer in writers:
                writer.add(frame, detections, pixels)
            if draws:
                pictures.save(frame, detections.draw())
            if attention and not frame.number and (target := _select_query_box(attention, frame, pixels, detections)):
                bgr = convert_to_pixels(detections.image, bgr=False)
                maps = compute_attention_maps(detector, bgr, target[0])
                pictures.save(frame, draw_attention(bgr, maps, *target), tag='_attention')
    read = len(sources) - len(set(unreadable))
    lowest, highest = (f'{pick(detector.class_thresholds):.2f}' for pick in (min, max))
    above = lowest if lowest == highest else f"their classes' thresholds ({lowest} to {highest})"
    print(f'{records.count:,} detections above {above} in {read:,} files: {records.path}')
    return len(unreadable)


def _select_query_box(
    request: AttentionRequest, frame: Frame, pixels: np.ndarray, detections: Detections
) -> tuple[list[float], str] | None:
    """Return the box and caption that `request` selects, or print the reason and return None."""
    try:
        if request.point is not None:
            (x, y), (height, width) = request.point, pixels.shape[:2]
            if not (0 <= x < width and 0 <= y < height):
                raise UserError(f'the point is outside its {width}x{height} pixels')
            return [x, y, x, y], f'{x:g}, {y:g}'
        if request.rank > len(detections):
            raise UserError(f'it has {len(detections)} detections. Pass --point X Y, or a lower --score-thr')
    except UserError as reason:
        tqdm.write(f'No attention picture for {frame.source.path}: {reason}.', file=sys.stderr)
        return None
    index = request.rank - 1
    return detections.boxes[index].tolist(), f'{detections.names[index]} {detections.scores[index]:.2f}'
