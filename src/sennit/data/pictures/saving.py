"""Storing new values for a picture file, in its own format or in another."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.data.errors import DataError
from sennit.data.pictures.loading import map_array
from sennit.data.pictures.photos import write_photo
from sennit.data.pictures.png import write_png
from sennit.data.pictures.stacks import Pages, PictureFile, Stack, in_order
from sennit.data.pictures.tiff_writing import write_tiff
from sennit.data.pixels import Encoding, plain_encoding
from sennit.files.writing import replacing


class _Format(NamedTuple):
    """What a format for one picture can hold. One with no `dtypes` holds any stack."""

    name: str
    dtypes: tuple[str, ...] = ()
    channels: tuple[int, ...] = ()  # A second or fourth is alpha.
    longest_side: int = 2**31 - 1


_JPEG = _Format("JPEG", ("uint8",), (1, 3), 65500)
WRITABLE = {
    ".png": _Format("PNG", ("uint8", "uint16"), (1, 2, 3, 4), 1_000_000),
    ".tif": _Format("TIFF"),
    ".tiff": _Format("TIFF"),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": _Format("WEBP", ("uint8",), (3, 4), 16383),
    ".bmp": _Format("BMP", ("uint8",), (1, 3)),
    ".pgm": _Format("PPM", ("uint8", "uint16"), (1,)),
    ".ppm": _Format("PPM", ("uint8", "uint16"), (3,)),
    ".npy": _Format("NPY"),
}


def require_format_for(path: Path, source: PictureFile) -> None:
    """Refuse a format that would lose planes, channels, bits or alpha of `source`."""
    if path.suffix.lower() not in WRITABLE:
        raise DataError(f"{path} must end in one of {' '.join(WRITABLE)}.")
    format, stack = WRITABLE[path.suffix.lower()], source.stacks[0]
    encoding, channels, dtype = stack.encoding, stack.channels, stack.dtype
    if format.name == "TIFF" or (format.name == "NPY" and len(source.stacks) == 1):
        return
    if _needs_light(source, format):
        dtype = dtype if encoding.lookup_table is None else encoding.lookup_table.dtype
        is_grey = encoding.lookup_table is None and encoding.colors not in ("rgb", "inks")
        is_whole = channels == len(encoding.views(channels)[0]) + len(stack.alphas)
        channels = (1 if is_grey else 3) + len(stack.alphas)
    else:
        is_whole = stack.alphas == list(plain_encoding(channels).alphas)
    if (planes := sum(map(len, source.stacks))) > 1:
        lost = f"{planes} planes"
    elif encoding.colors == "inks" and not _needs_light(source, format):
        return
    elif channels not in format.channels or dtype.name not in format.dtypes:
        lost = f"{stack.channels} channel(s) of {dtype.name}"
    elif not is_whole:
        lost = f"{stack.channels} channels that are not grey or RGB with alpha"
    elif encoding.no_data is not None:
        lost = "a no-data value"
    elif max(stack.page_shape[:2]) > format.longest_side:
        lost = f"a side of over {format.longest_side:,} pixels"
    else:
        return
    raise DataError(f"{path} cannot hold {lost}, as {source.path} has. Write a .tif file.")


def save_picture(path: Path, source: PictureFile, pages: Pages) -> None:
    """Write new pages for `source`, as they come. An earlier file stands until the new one is whole."""
    require_format_for(path, source)
    format, stack = WRITABLE[path.suffix.lower()], source.stacks[0]
    # Pillow warns of each flaw in a camera's EXIF block.
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        if format.name == "TIFF":
            write_tiff(temporary, path.name, source, pages)
        elif format.name == "NPY":
            _write_array(temporary, source, pages)
        else:
            plane = np.concatenate([*in_order(pages, stack.by_plane[0], temporary.parent)], axis=-1)
            _write_one(temporary, format, source, plane)


def _needs_light(source: PictureFile, format: _Format) -> bool:
    """Whether the stored values would look wrong in this format."""
    encoding = source.stacks[0].encoding
    if encoding.colors == "inks":
        return not source.format == format.name == "JPEG"
    return encoding.colors == "white-is-zero" or encoding.premultiplied or encoding.lookup_table is not None


def _write_one(path: Path, format: _Format, source: PictureFile, plane: np.ndarray) -> None:
    encoding, metadata = source.stacks[0].encoding, source.metadata
    if source.format != format.name:
        metadata = metadata._replace(others=())
    if _needs_light(source, format):
        if encoding.colors == "inks" or encoding.lookup_table is not None:
            metadata = metadata._replace(icc_profile=None)  # It describes the values, and not these colours.
        plane, encoding = _lit(source.path, source.stacks[0], plane), Encoding()
    pixels = np.ascontiguousarray(plane[..., 0] if plane.shape[2] == 1 else plane)
    if format.name == "PNG":
        write_png(path, pixels, metadata)
    else:
        write_photo(path, format.name, pixels, encoding, metadata)


def _lit(name: Path, stack: Stack, plane: np.ndarray) -> np.ndarray:
    top = np.iinfo(stack.dtype).max
    light = stack.encoding.light(name, plane, stack.encoding.white or top)
    light *= top
    return np.rint(light.clip(0, top, out=light), out=light).astype(stack.dtype)


def _write_array(path: Path, source: PictureFile, pages: Pages) -> None:
    [stack] = source.stacks
    if source.format == "NPY":
        shape = map_array(source.path).shape
    else:
        shape = (*stack.numbers.shape, *stack.page_shape[: 2 + (stack.page_shape[2] > 1)])
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": stack.dtype.str, "fortran_order": False, "shape": shape})
        for page in in_order(pages, stack.numbers.flat, path.parent):
            file.write(np.ascontiguousarray(page).data)
