"""Reads image files. The check, training and prediction all go through here, so they see the same pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from dsanet_mmdet.data.depth import PixelRange, convert_to_uint8, measure_value_range
from dsanet_mmdet.data.listing import HEIF_SUFFIXES, UNSUPPORTED_SUFFIXES
from dsanet_mmdet.errors import UserError

QUARTER_TURNS = (5, 6, 7, 8)
FORMATS = ('JPEG', 'PNG', 'BMP', 'WEBP', 'TIFF', 'GIF', 'PPM', 'JPEG2000', 'AVIF', 'HEIF')
JPEGS = ('JPEG', 'MPO')
END_OF_JPEG, MIN_DECODED_FRACTION = b'\xff\xd9', 0.97
STRIP_PIXELS = 2**22  # A huge image is converted this many at a time, to save copies of it.


class UnreadableImageError(UserError):
    pass


class Probe(NamedTuple):
    """The size is that of the picture as viewers show it, after its EXIF orientation (1 to 8) is applied."""

    width: int
    height: int
    orientation: int
    darkest: int = 0
    brightest: int = -1  # Unless it has more than 8 bits


def probe_image(path: str | Path) -> Probe:
    """Return the size and depth of the image `path`, after reading enough to know that `read_image` succeeds."""
    with _open_image(path) as image:
        orientation = _get_orientation(image)
        width, height = image.size[::-1] if orientation in QUARTER_TURNS else image.size
        if _is_deep(image):
            return Probe(width, height, orientation, *measure_value_range(_decode_image(image, path)))
        try:
            image.draft(None, (1, 1))  # A JPEG at an eighth of its size
            image.verify() if image.format == 'PNG' else image.load()
        except (OSError, SyntaxError):
            read_pixels(path)
        return Probe(width, height, orientation)


def read_image(path: str | Path, upright: bool = True, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return `path` as 8-bit BGR (H, W, 3). `upright` applies EXIF rotation, and `pixel_range` scales deep images."""
    return convert_to_bgr(read_pixels(path, upright), pixel_range)


def read_pixels(path: str | Path | bytes, upright: bool = True, page: int = 0) -> np.ndarray:
    """Return `page` of the file or content `path` as BGR (H, W, 3) or grey (H, W), at its own bit depth.

    `upright` applies EXIF rotation.
    """
    with _open_image(path) as image:
        if page:
            image.seek(page)
        return _apply_orientation(_decode_image(image, path), _get_orientation(image) if upright else 1)


def decode_pixels(image: Image.Image) -> np.ndarray:
    """Return the result of `read_pixels` for the open Pillow `image`."""
    _refuse_floats(image)
    return _apply_orientation(_convert_mode(image), _get_orientation(image))


def is_image(path: Path) -> bool:
    """Return whether the content of `path` is a supported image, whatever its name."""
    with suppress(UnreadableImageError), _open_image(path) if path.is_file() else nullcontext() as image:
        return image is not None
    return False


def count_pages(path: str | Path) -> int:
    """Return the number of frames in the image `path`. A photo's previews and depth maps do not count."""
    with _open_image(path) as image:
        return 1 if image.format in (*JPEGS, 'HEIF') else getattr(image, 'n_frames', 1)


def convert_to_bgr(pixels: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return `pixels` as 8-bit BGR (H, W, 3). `pixel_range` scales deeper ones."""
    pixels = pixels if pixels.dtype == np.uint8 else convert_to_uint8(pixels, pixel_range)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def _decode_image(image: Image.Image, path: str | Path | bytes) -> np.ndarray:
    if _is_deep(image) and not image.mode.startswith('I'):  # Pillow would keep only the top 8 bits of colour.
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        is_read, pages = cv2.imdecodemulti(
            np.frombuffer(_read_bytes(path), np.uint8), flags, range=(image.tell(), image.tell() + 1)
        )
        if not is_read:
            raise ValueError('its 16-bit data is damaged')
        return pages[0]
    try:
        return _convert_mode(image)
    except OSError as error:
        if image.format not in JPEGS or 'truncated' not in str(error):
            raise
    # As viewers do. What is missing comes out grey.
    pixels = _convert_mode(Image.open(io.BytesIO(_read_bytes(path) + END_OF_JPEG)))
    rows_left = len(pixels) - int((pixels[::-1] != 128).any((1, 2)).argmax())
    if rows_left + 16 < MIN_DECODED_FRACTION * len(pixels) or (pixels == 128).all():
        raise ValueError('it is cut short, and a part of the picture is missing')
    return pixels


def _read_bytes(path: str | Path | bytes) -> bytes:
    return path if isinstance(path, bytes) else Path(path).read_bytes()


def _convert_mode(image: Image.Image) -> np.ndarray:
    """Return `image` as a BGR or grey array. Transparency is dropped, as in OpenCV."""
    image.load()
    if image.mode.startswith('I'):
        return np.asarray(image).astype(np.int32 if image.mode == 'I' else np.uint16, copy=False)
    pixels, rows = np.empty((image.height, image.width, 3), np.uint8), max(STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        strip = image if rows >= image.height else image.crop((0, top, image.width, min(top + rows, image.height)))
        strip = strip if strip.mode == 'RGB' else strip.convert('RGBA' if strip.mode == 'P' else 'RGB')
        cv2.cvtColor(np.asarray(strip), cv2.COLOR_RGB2BGR, pixels[top : top + rows])
    return pixels


def _is_deep(image: Image.Image) -> bool:
    is_wide = image.format in ('PNG', 'TIFF') and ';16' in str(getattr(image, 'tile', [()])[:1])
    return image.mode.startswith('I') or is_wide


def _get_orientation(image: Image.Image) -> int:
    # Pillow turns TIFFs upright itself, and would decode a whole PNG in search of a tag that is not there.
    if image.format == 'TIFF' or 'exif' not in image.info:
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in QUARTER_TURNS else pixels
    rows, columns = (-1 if orientation in mirrored else 1 for mirrored in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(pixels[::rows, ::columns])


def _refuse_floats(image: Image.Image) -> None:
    if image.mode == 'F':
        raise UnreadableImageError('its pixels are floats of unknown range; save it with 8 or 16 bits')


@contextmanager
def _open_image(source: str | Path | bytes) -> Iterator[Image.Image]:
    Image.init()
    path, file = ('The image', io.BytesIO(source)) if isinstance(source, bytes) else (source, source)
    suffix = Path(path).suffix.lower()
    is_heif = suffix in HEIF_SUFFIXES or (isinstance(source, bytes) and source[4:8] == b'ftyp')
    if is_heif and 'HEIF' not in Image.OPEN:
        import pillow_heif  # Only when it is needed, since its wheels are under the GPL: see docs/installing.md.

        pillow_heif.register_heif_opener()
    try:
        if suffix in UNSUPPORTED_SUFFIXES:  # Pillow would open some of them, and give their thumbnail.
            raise ValueError(f'{suffix} files are not supported; convert it to JPEG, PNG or TIFF')
        with warnings.catch_warnings():
            for category in (UserWarning, Image.DecompressionBombWarning):  # Malformed EXIF data; half the size limit
                warnings.simplefilter('ignore', category)
            with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
                _refuse_floats(image)
                yield image
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f'{path} is unreadable: it is not a JPEG, PNG, TIFF or similar image') from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, cv2.error, Image.DecompressionBombError) as error:
        cause = str(error).removeprefix(f'{path} is unreadable: ')
        raise UnreadableImageError(f'{path} is unreadable: {cause}') from error
