"""JPEG, WebP, BMP, GIF and Netpbm files, through Pillow."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from sennit.data.errors import DataError
from sennit.data.pictures.metadata import Metadata
from sennit.data.pictures.stacks import PictureFile, photo
from sennit.data.pixels import Encoding, plain_encoding, require_size, too_large

_OPTIONS: dict[str, dict[str, object]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}
_JPEG_TEXTS = {"APP13": b"\xff\xed", "COM": b"\xff\xfe"}  # IPTC captions, and comments.


def read_photo(path: Path) -> PictureFile:
    """A palette becomes its colours, one bit becomes eight, and a transparent value becomes alpha."""
    with _open(path) as image:
        require_size(path, image.height, image.width)
        format = "JPEG" if image.format == "MPO" else str(image.format)
        if format == "PPM" and image.mode in ("L", "I", "RGB"):
            samples, encoding = _netpbm(path, image)
        elif image.mode == "CMYK":
            samples, encoding = np.asarray(image), Encoding("inks")
        else:
            mode = _plain_mode(image)
            samples = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
            encoding = plain_encoding(samples.shape[2])
        texts = tuple(
            _JPEG_TEXTS[kind] + (len(body) + 2).to_bytes(2) + body
            for kind, body in getattr(image, "applist", ())
            if kind in _JPEG_TEXTS
        )
        # A JPEG's further frames are previews, and its default of 72 dots an inch is Pillow's own.
        is_animated = format != "JPEG" and getattr(image, "is_animated", False)
        if format == "JPEG" and image.info.get("jfif_unit") not in (1, 2) and image.info.get("dpi") == (72, 72):
            del image.info["dpi"]
        return photo(path, format, samples, encoding, Metadata.of(image.info, texts), is_animated)


def write_photo(path: Path, format: str, pixels: np.ndarray, encoding: Encoding, metadata: Metadata) -> None:
    """Write a JPEG, WebP, BMP or Netpbm file."""
    height, width = pixels.shape[:2]
    if format == "PPM":
        white = encoding.white or np.iinfo(pixels.dtype).max
        header = f"P{5 if pixels.ndim == 2 else 6}\n{width} {height}\n{white}\n"
        path.write_bytes(header.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes())
        return
    image = (
        Image.fromarray(pixels) if encoding.colors != "inks" else Image.frombytes("CMYK", (width, height), pixels.data)
    )
    fields = {field: value for field, value in metadata._asdict().items() if value}
    image.save(path, format, extra=b"".join(fields.pop("others", ())), **fields, **_OPTIONS.get(format, {}))


def _open(path: Path) -> ImageFile.ImageFile:
    try:
        return Image.open(path, formats=["JPEG", "WEBP", "BMP", "GIF", "PPM"])
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is damaged, or is not the kind of image that its name says.") from None


def _plain_mode(image: Image.Image) -> str:
    if image.mode == "F":
        return "F"
    colors = "L" if image.mode in ("1", "L") else "RGB"
    return f"{colors}A" if image.has_transparency_data else colors


def _netpbm(path: Path, image: ImageFile.ImageFile) -> tuple[np.ndarray, Encoding]:
    """The values after the header. Pillow would stretch them to 8 or 16 bits, and cut colour to 8."""
    codec, _, offset, arguments = image.tile[0]
    white = arguments[-1] if isinstance(arguments, tuple) else 65535 if image.mode == "I" else 255
    dtype = np.dtype(np.uint8 if white < 256 else np.uint16)
    shape = (image.height, image.width, 3 if image.mode == "RGB" else 1)
    raster = path.read_bytes()[offset:]
    if codec == "ppm_plain":
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", raster), np.int32, sep=" ")[: np.prod(shape)]
    else:
        values = np.frombuffer(raster, dtype.newbyteorder(">"), np.prod(shape))
    if values.min() < 0 or values.max() > white:
        raise ValueError(f"it has values outside 0..{white}")
    return values.astype(dtype).reshape(shape), plain_encoding(shape[2])._replace(white=white)
