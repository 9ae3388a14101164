"""Two CSV files: each image's counts, and each box."""

import csv
from collections.abc import Iterable, Sequence

import numpy as np

from dsanet_mmdet.inference.detections import Detections
from dsanet_mmdet.inference.sources import Frame
from dsanet_mmdet.output_directory import OutputDirectory

FORMULA_PREFIXES = ('=', '+', '-', '@', '＝', '＋', '－', '＠')


class Spreadsheets:
    def __init__(self, directory: OutputDirectory, classes: Sequence[str], category_ids: Sequence[int | str]) -> None:
        self.directory, self.classes = directory, classes
        self.paths = [directory.reserve(name) for name in ('counts.csv', 'boxes.csv')]
        # Without the byte order mark, Excel would not take them for UTF-8.
        self.files = [path.open('w', encoding='utf-8-sig', errors='replace', newline='') for path in self.paths]
        self._write(
            [['file', 'frame', 'total', *classes]], [['file', 'frame', 'class', 'score', 'x1', 'y1', 'x2', 'y2']]
        )

    def add(self, frame: Frame, detections: Detections, pixels: np.ndarray) -> None:
        """Append the rows for the `detections` of `frame`. `pixels` is not used."""
        origin = [str(frame.source.path), '' if frame.number is None else frame.number]
        counts = np.bincount(detections.labels, minlength=len(self.classes)).tolist()
        rows = zip(
            detections.names, detections.scores.tolist(), detections.boxes.astype(float).round(2).tolist(), strict=True
        )
        self._write(
            [[*origin, len(detections), *counts]], ([*origin, name, round(score, 4), *box] for name, score, box in rows)
        )

    def close(self) -> None:
        for file, path in zip(self.files, self.paths, strict=True):
            file.close()
            self.directory.finish(path)

    def _write(self, *tables: Iterable[list]) -> None:
        for file, rows in zip(self.files, tables, strict=True):
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_formula, row) for row in rows)
            file.flush()


def _escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with ' if a spreadsheet would evaluate it. Quotes do not prevent that."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell
