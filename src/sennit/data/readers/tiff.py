"""TIFF files, through tifffile: Pillow cuts their 16-bit colour to 8 bits and cannot read float colour."""

import contextlib
import math
import re
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from sennit.data.errors import DataError
from sennit.data.pixels import from_inks, over_background, require_size, scaled, upright, white_level
from sennit.data.readers.logs import decoder_logs

_COLOR_CHANNELS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_GDAL_NODATA = 42113
# The tags that say where the samples lie and what they mean.
_LAYOUT_TAGS = {256, 257, 273, 274, 277, 278, 279, 284, 322, 323, 324, 325}
_SAMPLE_TAGS = {258, 259, 262, 266, 317, 320, 338, 339, 347, 530, _GDAL_NODATA}


class TiffPages:
    """An `ImageSource` of the pages that are pictures, and not thumbnails or masks of another page."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with decoder_logs(_harms_pixels), TiffFile(path) as file:
            pages = [page.aspage() for page in file.pages]
        if not pages:
            raise ValueError("it has no pages")
        if len(pages) == 1 and _hides_a_stack(path):
            raise DataError(f"{path} is a stack under one page header. Save it as a plain TIFF, BigTIFF or .npy.")
        self._numbers = [number for number, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]

    def __len__(self) -> int:
        return len(self._numbers)

    def name(self, index: int) -> str:
        return str(self._path) if len(self) == 1 else f"{self._path} (page {self._numbers[index] + 1})"

    def read(self, index: int) -> np.ndarray:
        name = self.name(index)
        with decoder_logs(_harms_pixels), TiffFile(self._path) as file:
            page = file.pages[self._numbers[index]].aspage()
            _require_readable(name, page, file.filehandle.size)
            # Samples are stored in planes or side by side; either way they go last.
            samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
            samples = samples.reshape(page.imagelength, page.imagewidth, -1)
            holes = _holes(page, samples)
            samples[holes] = 0
            pixels = _pixels(name, page, samples)
            pixels[holes] = np.nan
            return upright(pixels, page.tags.valueof("Orientation"))


def _harms_pixels(logged_error: str) -> bool:
    """Everything does, except a fault in a tag such as a caption or a camera's notes."""
    tag = re.search(r"TiffTag (\d+)", logged_error)
    return tag is None or int(tag[1]) in _LAYOUT_TAGS | _SAMPLE_TAGS


def _hides_a_stack(path: Path) -> bool:
    """Only the description says so, and one that makes no sense is no reason to refuse the page."""
    with contextlib.suppress(Exception), decoder_logs(), TiffFile(path) as file:
        return file.series[0].is_truncated
    return False


def _color_model(page: TiffPage) -> int:
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        return PHOTOMETRIC.RGB  # The JPEG decoder converts it.
    return page.photometric


def _require_readable(name: str, page: TiffPage, file_bytes: int) -> None:
    require_size(name, page.imagelength, page.imagewidth)
    model = _color_model(page)
    model_name = getattr(model, "name", model)
    if model not in _COLOR_CHANNELS:
        raise DataError(f"{name} has the colour model {model_name}. Convert it to grey or RGB.")
    if page.samplesperpixel - _COLOR_CHANNELS[model] not in (0, 1):
        raise DataError(f"{name} has {page.samplesperpixel} bands of kind {model_name}. Convert it to grey or RGB.")
    if page.compression not in TIFF.DECOMPRESSORS:
        compression = getattr(page.compression, "name", page.compression)
        raise DataError(f"{name} has the compression {compression}, for which there is no decoder. Save it with LZW.")
    if page.dtype is None or (page.dtype.kind in "iu" and page.bitspersample in range(17, 32)):
        raise DataError(f"{name} has samples of {page.bitspersample} bits. Convert it to 16 bits, or to floats.")
    if page.imagedepth != 1 or page.dtype.kind == "c":
        raise DataError(f"{name} is no flat picture of real numbers: it is {page.dtype} of shape {page.shape}.")
    if max(offset + count for offset, count in zip(page.dataoffsets, page.databytecounts)) > file_bytes:
        raise DataError(f"{name} is truncated: its pixels run past the end of the file.")


def _holes(page: TiffPage, samples: np.ndarray) -> np.ndarray:
    """Which pixels `(h, w)` hold the value that the file sets aside for "no data"."""
    colors = samples[..., : _COLOR_CHANNELS[_color_model(page)]]
    try:
        marker = float(str(page.tags.valueof(_GDAL_NODATA)).replace(",", "."))
    except ValueError:
        return np.zeros(samples.shape[:2], bool)
    if math.isnan(marker):
        is_marked = np.isnan(colors)
    elif abs(marker) > 1e38:  # The largest float is a usual marker, and writers round its digits.
        is_marked = np.sign(marker) * colors > 1e38
    else:
        is_marked = colors == marker
    # With unsigned samples the marker is black or white, which one channel of a real colour may be too.
    return is_marked.all(-1) if colors.dtype.kind == "u" else is_marked.any(-1)


def _pixels(name: str, page: TiffPage, samples: np.ndarray) -> np.ndarray:
    model = _color_model(page)
    white = _white(page, samples)
    colors, extra = np.split(samples, [_COLOR_CHANNELS[model]], axis=-1)
    if model == PHOTOMETRIC.PALETTE:
        pixels = scaled(name, _palette(page)[colors[..., 0].astype(np.uint16)], 255)
    elif model == PHOTOMETRIC.SEPARATED:
        pixels = from_inks(name, colors, white)
    elif model == PHOTOMETRIC.MINISWHITE:
        pixels = scaled(name, white - colors, white)
    else:
        pixels = scaled(name, colors, white)
    has_alpha = extra.size and any(page.extrasamples)
    if not has_alpha:
        return pixels
    pixels = np.concatenate([pixels, scaled(name, extra, white)], axis=-1)
    return over_background(name, pixels, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)


def _white(page: TiffPage, samples: np.ndarray) -> int:
    if samples.dtype.kind == "u" and page.bitspersample in range(16):
        return 2**page.bitspersample - 1
    return white_level(samples.dtype, samples.max)


def _palette(page: TiffPage) -> np.ndarray:
    """`(entries, 3)` in 0..255. Writers widen 8 bits by 256 or by 257, which give one high byte, or not at all."""
    palette = np.asarray(page.colormap).T
    return palette >> 8 if palette.max() > 255 else palette
