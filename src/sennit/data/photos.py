"""Reading and writing one picture with its own bit depth, alpha and colour profile, for commands that edit it."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile

from sennit.data.errors import DataError, reading
from sennit.data.images import Images
from sennit.data.pixels import require_size, upright
from sennit.data.readers import png
from sennit.data.readers.logs import decoder_logs
from sennit.data.readers.tiff import TiffPages
from sennit.files.writing import replacing

_END_OF_PNG_HEADER = 33
_PLAIN_TIFF_COLORS: dict[int, int] = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.RGB: 3}


class Photo(NamedTuple):
    """Upright pixels, `(h, w)` or `(h, w, c)`, in the file's own type, and its ICC profile if it has one."""

    pixels: np.ndarray
    profile: bytes | None = None


def read_photo(path: Path) -> Photo:
    """The one picture in an image file or a `.npy` file."""
    with reading(path), decoder_logs():
        if path.suffix.lower() == ".npy":
            return Photo(np.load(path))
        if path.suffix.lower() in (".tif", ".tiff"):
            return _read_tiff(path)
        with path.open("rb") as file:
            start = file.read(_END_OF_PNG_HEADER)
        _require_still(path)
        return _read_png(path, start) if start.startswith(png.SIGNATURE) else _read_with_pillow(path)


def require_format_for(path: Path, pixels: np.ndarray) -> None:
    """Refuse a format that would lose the bit depth or the alpha of these pixels."""
    if path.suffix.lower() not in WRITERS:
        raise DataError(f"{path} must end in one of {' '.join(WRITERS)}.")
    _, dtypes, channel_counts = WRITERS[path.suffix.lower()]
    channels = np.atleast_3d(pixels).shape[2]
    if channels not in channel_counts or (dtypes and pixels.dtype.name not in dtypes):
        raise DataError(f"{path} cannot hold {channels} channel(s) of {pixels.dtype.name}. Write a .tif file.")


def write_photo(path: Path, photo: Photo) -> None:
    """Write a picture in the format that the extension names. An earlier file stands until the new one is whole."""
    require_format_for(path, photo.pixels)
    with replacing(path) as temporary:
        WRITERS[path.suffix.lower()].write(temporary, photo)


def _require_still(path: Path) -> None:
    is_animated = False
    with contextlib.suppress(Exception), Image.open(path) as image:  # The decoder will say what is wrong.
        is_animated = image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
    if is_animated:
        raise DataError(f"{path} is an animation. Save each frame as a file of its own.")


def _read_png(path: Path, header: bytes) -> Photo:
    """Through libpng, since Pillow cuts 16-bit colour to 8 bits."""
    width, height = struct.unpack_from(">II", header, 16)
    require_size(path, height, width)
    pixels = imagecodecs.png_decode(path.read_bytes())
    with contextlib.suppress(Exception), Image.open(path) as image:  # Damaged notes do not harm the pixels.
        return _with_notes_of(image, pixels)
    return Photo(pixels)


def _read_with_pillow(path: Path) -> Photo:
    with Image.open(path, formats=["JPEG", "WEBP", "BMP", "GIF", "PPM"]) as image:
        require_size(path, image.height, image.width)
        if image.format == "PPM" and image.mode == "RGB" and (deep := _deep_ppm(path, image)) is not None:
            pixels = deep
        elif image.mode in ("L", "F", "RGBA"):
            pixels = np.asarray(image)
        elif image.mode == "1":
            pixels = np.asarray(image.convert("L"))
        elif image.mode.startswith("I"):
            pixels = np.asarray(image).astype(np.uint16)
        else:
            pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        return _with_notes_of(image, pixels)


def _deep_ppm(path: Path, image: ImageFile.ImageFile) -> np.ndarray | None:
    """The pixels of a binary file with more than 8 bits, which Pillow would cut to 8."""
    codec, _, offset, arguments = image.tile[0]
    if codec != "ppm" or not isinstance(arguments, tuple) or (white := arguments[-1]) < 256:
        return None
    values = np.fromfile(path, ">u2", 3 * image.height * image.width, offset=offset).clip(max=white)
    return (values.astype(np.uint32) * 65535 // white).astype(np.uint16).reshape(image.height, image.width, 3)


def _with_notes_of(image: Image.Image, pixels: np.ndarray) -> Photo:
    with contextlib.suppress(Exception):
        pixels = upright(pixels, image.getexif().get(ExifTags.Base.Orientation))
    # A profile for inks does not describe the colours that were made from them.
    return Photo(pixels, None if image.mode == "CMYK" else image.info.get("icc_profile"))


def _read_tiff(path: Path) -> Photo:
    if len(TiffPages(path)) > 1:
        raise DataError(f"{path} has several pages. Save each as a file of its own.")
    with tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        page = next((page for page in pages if not (page.is_reduced or page.is_mask)), pages[0])
        require_size(path, page.imagelength, page.imagewidth)
        if "GDAL_NODATA" in page.tags or tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            raise DataError(f"{path} has a no-data value or premultiplied alpha, which would be lost. Convert it.")
        colors = _PLAIN_TIFF_COLORS.get(page.photometric)
        is_plain = colors and page.samplesperpixel - colors in (0, 1) and page.bitspersample in (8, 16, 32, 64)
        if is_plain and page.imagedepth == 1:
            samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
            pixels = samples.reshape(page.imagelength, page.imagewidth, -1)
            return Photo(upright(pixels, page.tags.valueof("Orientation")), page.iccprofile)
        if page.extrasamples:
            raise DataError(f"{path} has extra channels beside an unusual colour model. Convert it to grey or RGB.")
        if page.sampleformat != tifffile.SAMPLEFORMAT.UINT:
            raise DataError(f"{path} has signed or float values in an unusual colour model. Convert it to grey or RGB.")
        dtype = np.uint8 if page.bitspersample in range(9) else np.uint16
    # Palettes, inks and odd depths become plain grey or RGB.
    return Photo(np.rint(Images([path]).read(0) * np.iinfo(dtype).max).astype(dtype))


def _without_lone_channel(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))


def _write_png(path: Path, photo: Photo) -> None:
    data = bytes(imagecodecs.png_encode(_without_lone_channel(photo.pixels)))
    if photo.profile:
        chunk = b"iCCP" + b"ICC profile\0\0" + zlib.compress(photo.profile)
        whole_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        data = data[:_END_OF_PNG_HEADER] + whole_chunk + data[_END_OF_PNG_HEADER:]
    path.write_bytes(data)


def _write_tiff(path: Path, photo: Photo) -> None:
    channels = np.atleast_3d(photo.pixels).shape[2]
    tifffile.imwrite(
        path,
        _without_lone_channel(photo.pixels),
        photometric="rgb" if channels >= 3 else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if channels in (2, 4) else None,
        compression="zlib",
        iccprofile=photo.profile,
    )


def _write_with_pillow(path: Path, photo: Photo, *, kind: str, **options: object) -> None:
    Image.fromarray(_without_lone_channel(photo.pixels)).save(path, kind, icc_profile=photo.profile, **options)


def _write_npy(path: Path, photo: Photo) -> None:
    with path.open("wb") as file:
        np.save(file, photo.pixels)


class _Writer(NamedTuple):
    write: Callable[[Path, Photo], None]
    dtypes: tuple[str, ...] = ()  # Any, if this is empty.
    channel_counts: tuple[int, ...] = (1, 2, 3, 4)


_JPEG = _Writer(functools.partial(_write_with_pillow, kind="JPEG", quality=95, subsampling=0), ("uint8",), (1, 3))
WRITERS = {
    ".png": _Writer(_write_png, ("uint8", "uint16")),
    ".tif": _Writer(_write_tiff),
    ".tiff": _Writer(_write_tiff),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": _Writer(functools.partial(_write_with_pillow, kind="WEBP", lossless=True, exact=True), ("uint8",), (3, 4)),
    ".bmp": _Writer(functools.partial(_write_with_pillow, kind="BMP"), ("uint8",), (1, 3)),
    ".npy": _Writer(_write_npy),
}
