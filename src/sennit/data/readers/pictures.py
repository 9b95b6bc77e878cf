"""Files of one picture: JPEG, WebP, BMP, GIF and Netpbm through Pillow, and PNG."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sennit.data.errors import DataError
from sennit.data.pixels import from_inks, over_background, require_size, scaled, too_large, upright
from sennit.data.readers import png
from sennit.data.readers.logs import decoder_logs

_PILLOW_FORMATS = ("JPEG", "WEBP", "BMP", "GIF", "PPM")


class Picture:
    """An `ImageSource` of one picture. Its first bytes choose the decoder, since downloads are often misnamed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __len__(self) -> int:
        return 1

    def name(self, index: int) -> str:
        return str(self._path)

    def read(self, index: int) -> np.ndarray:
        with self._path.open("rb") as file:
            is_png = file.read(len(png.SIGNATURE)) == png.SIGNATURE
        with decoder_logs():
            return png.read_png(self._path) if is_png else _read_with_pillow(self._path)


def _read_with_pillow(path: Path) -> np.ndarray:
    with _open(path) as image:
        require_size(path, image.height, image.width)
        pixels = _pixels(path, image)
        with contextlib.suppress(Exception):  # A damaged EXIF block does not harm the pixels.
            pixels = upright(pixels, image.getexif().get(ExifTags.Base.Orientation))
    return pixels


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is damaged, or is not the kind of image that its name says.") from None


def _pixels(path: Path, image: Image.Image) -> np.ndarray:
    image.load()
    if image.mode == "CMYK":
        return from_inks(path, np.asarray(image), 255)
    if image.mode == "F":
        white = 1
    elif image.mode.startswith("I"):
        white = 65535
    else:
        white = 255
        image = image.convert(_plain_mode(image))
    return over_background(path, scaled(path, np.atleast_3d(np.asarray(image)), white))


def _plain_mode(image: Image.Image) -> str:
    if image.has_transparency_data:
        return "RGBA"
    return "L" if image.mode in ("1", "L") else "RGB"
