import os

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dsanet_mmdet.data import depth, images
from dsanet_mmdet.data.drawing import draw_boxes
from dsanet_mmdet.data.images import UnreadableImageError, probe_image, read_image
from tests.data.test_file_forms import make_exif

GREY = np.tile(np.arange(256, dtype=np.uint8).repeat(3), (30, 1))


@pytest.mark.parametrize('bits', [8, 10, 12, 14, 16])
@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
@pytest.mark.parametrize('channels', [1, 3])
def test_any_depth_reads_like_8_bits_and_no_hot_pixel_moves_it(tmp_path, bits, name, channels):
    picture = np.dstack([GREY, GREY // 2, 255 - GREY][:channels])
    deep = picture.astype(np.uint16) << (bits - 8)
    deep[0, 0] = deep[7, 9] = 65535
    cv2.imwrite(str(tmp_path / name), deep)
    picture[0, 0] = picture[7, 9] = 255
    assert np.array_equal(read_image(tmp_path / name), np.broadcast_to(picture, (*GREY.shape, 3)))
    assert probe_image(tmp_path / name).brightest == 255 << (bits - 8)


def test_a_narrow_band_is_stretched_and_a_set_shares_one_range():
    thermal = 7000 + GREY.astype(np.uint16) * 4
    assert np.ptp(depth.convert_to_uint8(thermal)) > 200
    dark, bright, overexposed = [0, 900], [0, 4000], [0, 65535]
    assert depth.infer_dataset_pixel_range(np.array([dark] * 60 + [bright] * 39 + [overexposed])) == (0, 4096)


@given(st.integers(-2000, 65535), st.integers(0, 65535))
def test_a_range_holds_its_levels(darkest, span):
    black, white = depth.infer_pixel_range(darkest, darkest + span)
    assert black <= darkest <= darkest + span < white


@pytest.mark.parametrize('orientation', range(1, 9))
def test_pixels_are_pillows_also_in_strips(tmp_path, orientation, monkeypatch):
    monkeypatch.setattr(images, 'STRIP_PIXELS', 300)
    Image.effect_noise((40, 31), 60).convert('RGB').save(path := tmp_path / 'a.jpg', exif=make_exif(orientation))
    assert np.array_equal(read_image(path)[..., ::-1], ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize('progressive', [False, True])
def test_a_jpeg_without_its_last_bytes_is_used(tmp_path, progressive):
    Image.effect_noise((320, 240), 30).convert('RGB').save(path := tmp_path / 'a.jpg', progressive=progressive)
    whole = read_image(path)
    os.truncate(path, path.stat().st_size - 20)
    assert probe_image(path)[:2] == (320, 240)
    assert np.array_equal(read_image(path)[:200], whole[:200])


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'tif', 'webp', 'bmp'])
def test_what_passes_the_probe_can_be_read(tmp_path, suffix):
    Image.effect_noise((96, 160), 30).convert('RGB').save(path := tmp_path / f'a.{suffix}')
    whole, random = path.read_bytes(), np.random.default_rng(0)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UnreadableImageError, match='unreadable'):
        probe_image(path)
    for start in random.integers(0, len(whole), 40):
        path.write_bytes(whole[:start] + random.bytes(30) + whole[start + 30 :] * bool(start % 3))
        try:
            size = probe_image(path)[:2]
        except UnreadableImageError:
            continue
        assert read_image(path).shape[1::-1] == size


def test_heic_is_read_and_a_raw_files_thumbnail_is_not(tmp_path):
    pixels = read_image(os.path.join(os.path.dirname(__file__), 'red.heic'))
    assert pixels.shape == (64, 96, 3)
    assert pixels.mean((0, 1)) == pytest.approx([0, 0, 255], abs=8)
    Image.new('RGB', (8, 8)).save(tmp_path / 'a.dng', 'TIFF')
    with pytest.raises(UnreadableImageError, match='not supported'):
        read_image(tmp_path / 'a.dng')


def test_captions_in_any_script_are_legible_and_one_line():
    def drawn(caption):
        return np.asarray(draw_boxes(np.zeros((90, 200, 3), np.uint8), np.array([[5, 40, 190, 80]]), [0], [caption]))

    assert not np.array_equal(drawn('红细胞'), drawn('白细胞'))  # Missing letters would all be the same box.
    assert np.array_equal(drawn('two\nlines'), drawn('two lines'))
