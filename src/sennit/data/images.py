"""Image files as float32 arrays."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from sennit.data.errors import DataError, reading
from sennit.data.pixels import from_inks, over_background, require_size, scaled, too_large, upright, with_channels
from sennit.data.tiff import TIFF_SUFFIXES, read_tiff, tiff_pages

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", *TIFF_SUFFIXES, ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".pbm")

_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM")


def read_image(path: str | Path, *, color: bool, page: int = 0) -> np.ndarray:
    """An upright float32 array `(h, w, 3)` if `color`, else `(h, w, 1)`.

    Integer pixels are scaled to 0..1, and transparent ones are laid over mid-grey. `page` picks a page of a
    TIFF file; an animation gives its first frame. A file that cannot be used raises a `DataError`.
    """
    path = Path(path)
    if page and not _is_tiff(path):
        raise ValueError(f"{path} has no page {page}: only TIFF files have several.")
    return with_channels(read_tiff(path, page) if _is_tiff(path) else _read_with_pillow(path), color=color)


def image_pages(path: Path) -> list[int]:
    """The values of `page` that `read_image` has a picture for."""
    return tiff_pages(path) if _is_tiff(path) else [0]


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in TIFF_SUFFIXES


def _read_with_pillow(path: Path) -> np.ndarray:
    with reading(path):
        with _open(path) as image:
            require_size(path, image.height, image.width)
            image.verify()  # Decoding alone skips a PNG's checksums.
        with _open(path) as image:
            return upright(_pixels(path, image), image.getexif().get(ExifTags.Base.Orientation))


def _open(path: Path) -> ImageFile.ImageFile:
    try:
        return Image.open(path, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is damaged, or is not the kind of image that its name says.") from None


def _pixels(path: Path, image: ImageFile.ImageFile) -> np.ndarray:
    is_deep_png = image.format == "PNG" and ";16" in str(image.tile[0].args)
    image.load()
    if is_deep_png:  # Pillow keeps only the high byte of 16-bit colour and alpha.
        samples, white = imagecodecs.png_decode(path.read_bytes()), 65535
    elif image.mode == "CMYK":
        return from_inks(path, np.asarray(image), 255)
    elif image.mode.startswith(("I", "F")):
        samples, white = np.asarray(image), 1 if image.mode == "F" else 65535
    else:
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        samples, white = np.asarray(image.convert(mode)), 255
    return over_background(path, scaled(path, np.atleast_3d(samples), white))
