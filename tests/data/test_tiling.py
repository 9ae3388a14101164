import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from dsanet_mmdet.data.tiling import Boxes, Tiling
from dsanet_mmdet.data.transforms import RandomTile


def crop_to_window(window, corners, labels, random):
    """A good detector: it finds the visible part of each object, to within a pixel."""
    rows, columns = window
    low, high = np.array([columns.start, rows.start] * 2), np.array([columns.stop, rows.stop] * 2)
    clipped = corners.clip(low, high)
    seen = (clipped[:, 2:] - clipped[:, :2] > 4).all(1)
    noisy = (clipped[seen] + random.uniform(-1, 1, (seen.sum(), 4))).clip(low, high)
    return Boxes(noisy - low, random.uniform(0.75, 0.95, seen.sum()), labels[seen])


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([60, 130, 450]), st.integers(200, 1500), st.integers(200, 1500))
def test_no_object_is_doubled_or_cut_at_a_seam(seed, largest, width, height):
    """Objects may be larger than the overlap, and even than a tile."""
    random = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, width - 20, largest) for y in range(0, height - 20, largest)])
    sides = random.uniform(0.3, 0.95, (len(cells), 2)) * largest
    low = cells + random.random((len(cells), 2)) * (largest - sides)
    corners = np.hstack([low, low + sides])[(low + sides < (width, height)).all(1)]
    labels, tiling = random.integers(0, 2, len(corners)), Tiling((width, height), (320, 240), 70)
    actual = tiling.merge_boxes([crop_to_window(window, corners, labels, random) for window in tiling.list_windows()])
    assert len(actual.scores) == len(corners)
    for box, label in zip(corners, labels, strict=True):
        assert np.abs(actual.corners[actual.labels == label] - box).max(1).min() < 7
    assert (np.diff(actual.scores) <= 0).all()


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_tiles_cover_the_image_and_overlap(width, height):
    tiling, covered = Tiling((width, height), (320, 240), 70), np.zeros((height, width), bool)
    for window in tiling.list_windows():
        assert covered[window].shape == (min(height, 240), min(width, 320))
        covered[window] = True
    assert covered.all()
    assert all((np.diff(starts) <= side - 69).all() for starts, side in zip(tiling.starts, (320, 240), strict=True))


@given(st.integers(0, 2**31))
def test_a_training_tiles_boxes_stay_on_their_pixels(seed):
    np.random.seed(seed)
    image = np.zeros((900, 1200, 3), np.uint8)
    image[400:460, 500:590] = 255
    sample = dict(img=image, gt_bboxes=HorizontalBoxes([[500.0, 400, 590, 460]]), gt_bboxes_labels=np.array([0]))
    step = RandomTile((600, 450), (0.5, 0.5), (0.8, 1.2), 150)
    result = step(sample)
    assert result['img'].shape[:2] == result['img_shape'] == pytest.approx((150, 150), abs=1)
    assert step.count_tiles(np.array([[1200, 900], [100, 100]])).tolist() == [12, 1]
    rows, columns = np.nonzero(result['img'][..., 0] > 127)
    if len(result['gt_bboxes_labels']):
        corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert result['gt_bboxes'].tensor.tolist() == [pytest.approx(corners, abs=1)]
    else:
        assert len(rows) < 0.3 * 90 * 60 * 0.6**2
