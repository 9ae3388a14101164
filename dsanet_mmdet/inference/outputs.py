"""Writes the results of `dsanet predict` incrementally."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from dsanet_mmdet.inference.detections import Detections
from dsanet_mmdet.inference.sources import Frame, Source
from dsanet_mmdet.inference.video import VideoWriter
from dsanet_mmdet.output_directory import PICTURES, OutputDirectory

PREDICTIONS = 'predictions.json'
END = b'\n]\n'


class Records:
    """A JSON list with one detection per line. It is valid after every image, so a killed process loses nothing."""

    def __init__(self, directory: OutputDirectory, category_ids: Sequence[int | str]) -> None:
        self.directory, self.category_ids, self.count = directory, category_ids, 0
        self.path = directory.reserve(PREDICTIONS)
        self.file = self.path.open('wb', buffering=0)
        self.file.write(b'[' + END)

    def add(self, frame: Frame, detections: Detections) -> None:
        """Append the `detections` of `frame`."""
        origin = {'file_name': str(frame.source.path), **({} if frame.number is None else {'frame': frame.number})}
        columns, text = (detections.boxes.tolist(), detections.scores.tolist(), detections.labels, detections.names), ''
        for (x1, y1, x2, y2), score, label, name in zip(*columns, strict=True):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            record = {**origin, 'bbox': box, 'score': score, 'category_id': self.category_ids[label], 'category': name}
            text += (',\n' if self.count else '\n') + json.dumps(record)
            self.count += 1
        self.file.seek(-len(END), os.SEEK_END)
        self.file.write(text.encode() + END)

    def close(self) -> None:
        self.file.close()
        self.directory.finish(self.path)


class Pictures:
    """Saves each picture under a unique path, and the frames of a video as a video."""

    def __init__(self, directory: OutputDirectory) -> None:
        self.directory = directory
        self.video: VideoWriter | None = None

    def save(self, frame: Frame, picture: Image.Image, tag: str = '') -> None:
        """Save `picture` for `frame`, with `tag` appended to its name."""
        if frame.seconds is None or tag:
            page = f'_page{frame.number}' if frame.number is not None and frame.seconds is None else ''
            picture.save(path := self._reserve_path(frame.source, f'{page}{tag}.jpg'), quality=90)
            self.directory.finish(path)
            return
        if frame.number == 0 or self.video is None:
            self.close()
            self.video = VideoWriter(self._reserve_path(frame.source, '.mp4'), picture.size)
        self.video.add(np.asarray(picture), frame.seconds)

    def close(self) -> None:
        if (video := self.video) is not None:
            self.video = None
            video.close()
            self.directory.finish(video.path)

    def _reserve_path(self, source: Source, ending: str) -> Path:
        return self.directory.reserve(PICTURES / source.name.with_name(source.name.stem + ending))
