"""TIFF files, through tifffile: Pillow cuts their 16-bit colour to 8 bits and cannot read float colour."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from sennit.data.errors import DataError, reading
from sennit.data.pixels import from_inks, over_background, require_size, scaled, upright, white_level

TIFF_SUFFIXES = (".tif", ".tiff")

_COLOR_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


def tiff_pages(path: Path) -> list[int]:
    """The numbers of the pages that are pictures, and not thumbnails or masks of another page."""
    with reading(path), tifffile.TiffFile(path) as file:
        pages: Any = file.pages
        if not pages:
            raise ValueError("it has no pages")
        if len(pages) == 1 and file.series[0].is_truncated:
            raise DataError(f"{path} is a stack under one page header. Save it as a plain TIFF, BigTIFF or .npy.")
        return [number for number, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]


def read_tiff(path: Path, number: int) -> np.ndarray:
    """One page as upright, opaque float32 pixels."""
    name = f"{path} (page {number + 1})" if number else path
    with reading(name), tifffile.TiffFile(path) as file:
        page: Any = file.pages[number]
        require_size(name, page.imagelength, page.imagewidth)
        kind = _color_model(name, page)
        if max(map(sum, zip(page.dataoffsets, page.databytecounts))) > file.filehandle.size:
            raise DataError(f"{name} is truncated: its pixels run past the end of the file.")
        # Samples are stored in planes or side by side; either way they go last.
        samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
        pixels = _pixels(name, page, kind, samples.reshape(page.imagelength, page.imagewidth, -1))
        return upright(pixels, page.tags.valueof("Orientation"))


def _color_model(name: object, page: Any) -> PHOTOMETRIC:
    kind = page.photometric
    if kind == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        kind = PHOTOMETRIC.RGB  # The JPEG decoder converts it.
    if kind not in _COLOR_CHANNELS:
        raise DataError(f"{name} has the colour model {getattr(kind, 'name', kind)}. Convert it to grey or RGB.")
    if page.samplesperpixel - _COLOR_CHANNELS[kind] not in (0, 1):
        raise DataError(f"{name} has {page.samplesperpixel} bands of kind {kind.name}. Convert it to grey or RGB.")
    if page.imagedepth != 1 or page.dtype.kind == "c":
        raise DataError(f"{name} is no flat picture of real numbers: it is {page.dtype} of shape {page.shape}.")
    return kind


def _pixels(name: object, page: Any, kind: PHOTOMETRIC, samples: np.ndarray) -> np.ndarray:
    packed = samples.dtype.kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 16
    white = 2**page.bitspersample - 1 if packed else white_level(samples.dtype, samples.max)
    colors, extra = np.split(samples, [_COLOR_CHANNELS[kind]], axis=-1)
    if kind == PHOTOMETRIC.PALETTE:
        # Writers widen 8-bit palettes by 256 or by 257; the high byte is the same in both. Some do not widen them.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        pixels = scaled(name, palette[colors[..., 0].astype(np.uint16)], 255)
    elif kind == PHOTOMETRIC.SEPARATED:
        pixels = from_inks(name, colors, white)
    else:
        pixels = scaled(name, white - colors if kind == PHOTOMETRIC.MINISWHITE else colors, white)
    if not extra.size or not any(page.extrasamples):
        return pixels
    pixels = np.concatenate([pixels, scaled(name, extra, white)], axis=-1)
    return over_background(name, pixels, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
