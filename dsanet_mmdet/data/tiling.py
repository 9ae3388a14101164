"""Divides a large image into tiles, and merges their boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Size = tuple[int, int]

DEFAULT_OVERLAP, MAX_OVERLAP = 0.25, 0.4  # Fractions of a tile's shorter side
EDGE_TOLERANCE = 0.02  # A box this near a tile's edge, as a fraction of the overlap and its own side, may be cut.
MATCH_THRESHOLD, MIN_SCORE_RATIO = 0.5, 0.7


class Boxes(NamedTuple):
    corners: np.ndarray  # (P, 4)
    scores: np.ndarray  # (P,)
    labels: np.ndarray  # (P,)

    @classmethod
    def from_instances(cls, instances: Any) -> 'Boxes':
        """Convert mmdet's `pred_instances` to arrays."""
        return cls(*(values.cpu().numpy() for values in (instances.bboxes, instances.scores, instances.labels.long())))


class Tiling:
    """Overlapping tiles of one size, evenly spread over an image. Pairs of numbers are (x, y).

    Args:
        largest_object: With that much overlap, each object is whole in some tile.
    """

    def __init__(self, image: Size, tile: Sequence[float], largest_object: float | None) -> None:
        self.overlap = min(largest_object or DEFAULT_OVERLAP * min(tile), MAX_OVERLAP * min(tile))
        self.size = np.minimum(np.round(tile), image).astype(int)
        counts = (
            math.ceil((side - self.overlap) / (tile_side - self.overlap)) if side > tile_side else 1
            for side, tile_side in zip(image, self.size, strict=True)
        )
        self.starts = [
            np.linspace(0, side - tile_side, count).round().astype(int)
            for side, tile_side, count in zip(image, self.size, counts, strict=True)
        ]
        self.cells = [(column, row) for row in range(len(self.starts[1])) for column in range(len(self.starts[0]))]

    def list_windows(self) -> list[tuple[slice, slice]]:
        """Return the row and column slices of each tile."""
        corners = (self._get_origin(cell) for cell in self.cells)
        return [(slice(y, y + self.size[1]), slice(x, x + self.size[0])) for x, y in corners]

    def merge_boxes(self, detections: Sequence[Boxes]) -> Boxes:
        """Return one box per object in image pixels, by descending score, from each tile's `detections`."""
        tiles = {cell: self._translate_boxes(cell, boxes) for cell, boxes in zip(self.cells, detections, strict=True)}
        first = dict(zip(tiles, np.cumsum([0, *(len(boxes.scores) for boxes, _ in tiles.values())]), strict=False))
        corners, scores, labels = (
            np.concatenate(column) for column in zip(*(tile_boxes for tile_boxes, _ in tiles.values()), strict=True)
        )
        is_redundant, joined = np.zeros(len(scores), bool), [np.zeros((2, 0), int)]
        reach = [int(np.searchsorted(starts, side)) for starts, side in zip(self.starts, self.size, strict=True)]
        for (column, row), tile_boxes in tiles.items():
            near = [
                (column + dx, row + dy)
                for dx in range(-reach[0], reach[0] + 1)
                for dy in range(-reach[1], reach[1] + 1)
            ]
            for other in (cell for cell in near if cell in tiles and cell != (column, row)):
                redundant, pieces = self._compare_tiles(
                    tile_boxes,
                    tiles[other],
                    self._get_origin((column, row)),
                    self._get_origin(other),
                    other < (column, row),
                )
                is_redundant[first[column, row] + redundant] = True
                joined.append(pieces + np.array([[first[column, row]], [first[other]]]))
        pairs = np.concatenate(joined, axis=1)
        pairs = pairs[:, ~is_redundant[pairs].any(0)]
        _, objects = connected_components(coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(scores),) * 2))
        low, high = np.full((len(scores), 2), np.inf), np.full((len(scores), 2), -np.inf)
        np.minimum.at(low, objects, corners[:, :2])
        np.maximum.at(high, objects, corners[:, 2:])
        order = np.argsort(-scores, kind='stable')
        order = order[np.sort(np.unique(objects[order], return_index=True)[1])]
        kept = order[~is_redundant[order]]
        return Boxes(np.hstack([low, high])[objects[kept]].astype(np.float32), scores[kept], labels[kept])

    def _get_origin(self, cell: tuple[int, int]) -> np.ndarray:
        return np.array([starts[index] for starts, index in zip(self.starts, cell, strict=True)])

    def _translate_boxes(self, cell: tuple[int, int], detections: Boxes) -> tuple[Boxes, np.ndarray]:
        """Return the `detections` of the tile `cell` in image pixels, and a mask of those that a seam may have cut.

        One that is cut and so small that the next tile has all of it is left to that tile.
        """
        corners = detections.corners
        top_left: np.ndarray = corners[:, :2]
        bottom_right: np.ndarray = corners[:, 2:]
        sides = np.tile(bottom_right - top_left, 2)
        is_seam = np.array(
            [
                *(index > 0 for index in cell),
                *(index < len(starts) - 1 for index, starts in zip(cell, self.starts, strict=True)),
            ]
        )
        gaps = np.hstack([top_left, self.size - bottom_right])
        is_cut = is_seam & (gaps < EDGE_TOLERANCE * (self.overlap + sides))
        kept = ~(is_cut & (gaps + sides < (1 - 4 * EDGE_TOLERANCE) * self.overlap)).any(1)
        placed = Boxes(
            corners[kept] + np.tile(self._get_origin(cell), 2), detections.scores[kept], detections.labels[kept]
        )
        return placed, is_cut[kept].any(1)

    def _compare_tiles(
        self,
        first: tuple[Boxes, np.ndarray],
        other: tuple[Boxes, np.ndarray],
        origin: np.ndarray,
        other_origin: np.ndarray,
        loses_ties: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the boxes of `first` that `other` supersedes, and the pairs (2, N) to merge."""
        (first_boxes, is_first_cut), (other_boxes, is_other_cut) = first, other
        low, high = (
            np.tile(np.maximum(origin, other_origin), 2),
            np.tile(np.minimum(origin, other_origin) + self.size, 2),
        )
        if (low >= high).any():
            return np.zeros(0, int), np.zeros((2, 0), int)
        shared = [boxes.corners.clip(low, high) for boxes in (first_boxes, other_boxes)]
        rows, columns = (np.flatnonzero(_compute_area(boxes) > 0) for boxes in shared)
        a, b = shared[0][rows, None], shared[1][columns]
        top_left, bottom_right = np.maximum(a[..., :2], b[:, :2]), np.minimum(a[..., 2:], b[:, 2:])
        common = _compute_area(np.concatenate([top_left, bottom_right], axis=-1))
        # They are compared where both tiles can see.
        is_same = (first_boxes.labels[rows, None] == other_boxes.labels[columns]) & (
            common > MATCH_THRESHOLD * (_compute_area(a) + _compute_area(b) - common)
        )
        cut, other_cut = is_first_cut[rows, None], is_other_cut[columns]
        score, other_score = first_boxes.scores[rows, None], other_boxes.scores[columns]
        is_outscored = (other_score >= score) if loses_ties else (other_score > score)
        is_a_piece = cut & (other_score > MIN_SCORE_RATIO * score)
        is_redundant = is_same & ~other_cut & (is_a_piece | is_outscored)
        pieces = np.nonzero(
            is_same
            & cut
            & other_cut
            & (np.minimum(score, other_score) > MATCH_THRESHOLD * np.maximum(score, other_score))
        )
        is_redundant |= is_same & ~cut & other_cut & (score <= MIN_SCORE_RATIO * other_score)
        return rows[is_redundant.any(1)], np.stack([rows[pieces[0]], columns[pieces[1]]])


def _compute_area(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(-1)
