"""Reading TIFF files, with the axes that ImageJ, OME and others describe, through tifffile."""

import contextlib
import io
import itertools
import logging
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile, TiffPage, TiffPageSeries

from sennit.data.errors import DataError, reading
from sennit.data.pictures.metadata import CAPTION_TAGS, EXIF_DIRECTORIES, EXIF_START, Metadata, copy_directories
from sennit.data.pictures.stacks import PictureFile, Stack
from sennit.data.pixels import Encoding, require_size, upright

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ENCODINGS: dict[int, Encoding] = {
    PHOTOMETRIC.MINISBLACK: Encoding("grey"),
    PHOTOMETRIC.PALETTE: Encoding("grey"),
    PHOTOMETRIC.MINISWHITE: Encoding("white-is-zero"),
    PHOTOMETRIC.RGB: Encoding("rgb"),
    PHOTOMETRIC.SEPARATED: Encoding("inks"),
}
_GDAL_NODATA = 42113
# The tags that say where the samples lie and what they mean.
_LAYOUT_TAGS = {256, 257, 273, 274, 277, 278, 279, 284, 322, 323, 324, 325}
_SAMPLE_TAGS = {258, 259, 262, 266, 317, 320, 338, 339, 347, 530, _GDAL_NODATA}
# In a look-up table, the colours of neighbouring values differ by less than this share of the range, on average.
_SMOOTH_STEP = 0.04


class _Place(NamedTuple):
    """Where a page's header lies. In a stack under one header, `skipped` pages lie between that and its samples."""

    header: int
    skipped: int = 0


def read_tiff(path: Path) -> PictureFile:
    """Read the headers only. Thumbnails and masks of another page are in no stack."""
    with opened(path) as file:
        pages = [page.aspage() for page in file.pages]
        if not pages:
            raise ValueError("it has no pages")
        shown = [number for number, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]
        for number in shown:
            _require_readable(path if len(shown) == 1 else f"{path} (page {number + 1})", pages[number])
        places = [_Place(page.offset) for page in pages]
        grids = _described_grids(file, pages)
        if hidden := _pages_under_one_header(path, file, pages):
            places = [_Place(pages[0].offset, skipped) for skipped in range(hidden)]
            pages *= hidden
            grids = [_grid(file.series[0], list(range(hidden)))]
        described = [number for numbers, _ in grids for number in numbers.flat]
        if len(set(described)) < len(described):
            grids, described = [], []
        for _, run in itertools.groupby(sorted({*shown} - {*described}), lambda number: _form(pages[number])):
            numbers = np.array(list(run)).squeeze()
            grids.append((numbers, "I" * numbers.ndim))
        grids.sort(key=lambda grid: grid[0].flat[0])
        stacks = [_stack(path, places, pages[numbers.flat[0]], numbers, axes) for numbers, axes in grids]
        if file.is_shaped:
            stacks = [_from_rows(stack) if _has_rows_as_pages(stack) else stack for stack in stacks]
        return PictureFile(path, "TIFF", stacks, _metadata(file, pages[shown[0]]))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TiffFile]:
    """The file by itself: others that its metadata name are not opened."""
    with reading(path), decoder_logs(), open_alone(path) as file:
        yield file


def open_alone(path: Path) -> TiffFile:
    """With every page as it is stored, and not as tifffile would guess it or find it in other files."""
    return TiffFile(path, _multifile=False, is_scanimage=False, is_mmstack=False, is_ndtiff=False)


@contextlib.contextmanager
def decoder_logs() -> Iterator[None]:
    """Silence the decoders, but raise an error that harms the pixels: tifffile only logs that a file ends early."""

    def judge(record: logging.LogRecord) -> bool:
        if record.name == "tifffile" and record.levelno >= logging.ERROR:
            tag = re.search(r"TiffTag (\d+)", record.getMessage())
            if int(tag[1]) in _LAYOUT_TAGS | _SAMPLE_TAGS if tag else " series " not in record.getMessage():
                raise ValueError(record.getMessage())
        return False

    with contextlib.ExitStack() as stack:
        for log in map(logging.getLogger, ("tifffile", "imagecodecs", "PIL.TiffImagePlugin")):
            log.addFilter(judge)
            stack.callback(log.removeFilter, judge)
        yield


def directory_places(page: TiffPage) -> dict[int, int]:
    """Where a page's EXIF and GPS directories lie."""
    return {code: page.tags[code].valueoffset for code in EXIF_DIRECTORIES if code in page.tags}


def describes_stack(file: TiffFile) -> bool:
    """Whether the first page's description is metadata for the whole file, and no caption."""
    return file.is_imagej or file.is_ome or file.is_shaped


def _series(file: TiffFile) -> list[TiffPageSeries]:
    """Those that the metadata describe. A description that makes no sense is no reason to refuse the pages."""
    with contextlib.suppress(Exception):
        return [series for series in file.series if series.kind not in ("generic", "uniform")]
    return []


def _described_grids(file: TiffFile, pages: list[TiffPage]) -> list[tuple[np.ndarray, str]]:
    number_at = {page.offset: number for number, page in enumerate(pages)}
    grids = []
    for series in _series(file):
        with contextlib.suppress(Exception):
            numbers = [number_at[page.offset] for page in series]  # type: ignore[union-attr]
            is_alike = len({(pages[number].shaped, pages[number].dtype) for number in numbers}) == 1
            # Pages that tifffile wrote one at a time are each a series, and yet they are one stack.
            if is_alike and (len(numbers) > 1 or series.kind == "ome"):
                grids.append(_grid(series, numbers))
    return grids


def _grid(series: TiffPageSeries, numbers: list[int]) -> tuple[np.ndarray, str]:
    """The pages' numbers along the axes that lie outside a page, and the letters of those."""
    count = [math.prod(series.shape[:count]) for count in range(series.ndim + 1)].index(len(numbers))
    return np.reshape(numbers, series.shape[:count]), series.axes[:count]


def _pages_under_one_header(path: Path, file: TiffFile, pages: list[TiffPage]) -> int:
    """How many there are, if the file is stored so, as ImageJ's are beyond 4 GB. Else 0."""
    page = pages[0]
    claimed = max((series.size // page.size for series in _series(file) if series.is_truncated), default=0)
    if len(pages) > 1:
        if claimed:
            raise DataError(f"{path} has a stack under one header among other pages. Save it with a header for each.")
        return 0
    if not claimed and (found := re.search(r"^images=(\d+)$", page.imagej_description or "", re.MULTILINE)):
        claimed = int(found[1])
    room = (file.filehandle.size - page.dataoffsets[0]) // page.nbytes if page.is_final else 0
    if 1 < room < claimed:
        raise DataError(f"{path} is truncated: it has {room} of its {claimed} pages.")
    # With no room for a second page, the description was copied from a stack to one of its pages.
    return claimed if 1 < claimed <= room and _series(file) and file.series[0].is_truncated else 0


def _form(page: TiffPage) -> tuple[object, ...]:
    """What the pages of one stack share."""
    tags = (page.tags.valueof(code) for code in ("Orientation", _GDAL_NODATA))
    table = None if page.colormap is None else page.colormap.tobytes()
    return page.shaped, page.dtype, page.bitspersample, page.photometric, page.extrasamples, table, *tags


def _color_model(page: TiffPage) -> int:
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if page.photometric == PHOTOMETRIC.YCBCR and is_jpeg and page.planarconfig == PLANARCONFIG.CONTIG:
        return PHOTOMETRIC.RGB  # The JPEG decoder converts it.
    return page.photometric


def _require_readable(name: object, page: TiffPage) -> None:
    require_size(name, page.imagelength, page.imagewidth)
    model = _color_model(page)
    model_name = getattr(model, "name", model)
    if model not in _ENCODINGS:
        planes = " in planes" if page.planarconfig == PLANARCONFIG.SEPARATE else ""
        raise DataError(f"{name} has the colour model {model_name}{planes}. Convert it to grey or RGB.")
    if model == PHOTOMETRIC.RGB and page.compression == COMPRESSION.JPEG and page.shaped[0] > 1:
        raise DataError(f"{name} has RGB as JPEG in planes, for which there is no decoder. Save it with LZW.")
    if page.samplesperpixel - len(page.extrasamples) < len(_ENCODINGS[model].views(1)[0]):
        raise DataError(f"{name} has too few samples for its colour model, {model_name}. Convert it to grey or RGB.")
    if page.compression not in TIFF.DECOMPRESSORS:
        compression = getattr(page.compression, "name", page.compression)
        raise DataError(f"{name} has the compression {compression}, for which there is no decoder. Save it with LZW.")
    is_odd = not isinstance(page.bitspersample, int) or page.bitspersample in range(17, 32)
    if page.dtype is None or (page.dtype.kind in "iu" and is_odd):
        raise DataError(f"{name} has samples of {page.bitspersample} bits. Convert it to 16 bits, or to floats.")
    if page.imagedepth != 1 or page.dtype.kind == "c":
        raise DataError(f"{name} is no flat picture of real numbers: it is {page.dtype} of shape {page.shape}.")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts))) > page.parent.filehandle.size:
        raise DataError(f"{name} is truncated: its pixels run past the end of the file.")


def _stack(path: Path, places: list[_Place], first: TiffPage, numbers: np.ndarray, axes: str) -> Stack:
    """Indexed colour becomes RGB, and one bit becomes eight. All else is as it is stored."""
    assert first.dtype is not None
    samples, orientation = first.samplesperpixel, first.tags.valueof("Orientation")
    dtype = np.dtype(np.uint8) if first.dtype.kind == "b" else first.dtype.newbyteorder("=")
    palette = _palette(first) if first.photometric == PHOTOMETRIC.PALETTE else None
    is_indexed = palette is not None and not _is_lookup_table(first, palette)
    encoding = _ENCODINGS[_color_model(first)]
    if is_indexed:
        samples += 2
        encoding = Encoding("rgb")
    else:
        is_packed = dtype.kind == "u" and 1 < first.bitspersample < 8 * dtype.itemsize
        encoding = encoding._replace(white=2**first.bitspersample - 1 if is_packed else None, no_data=_no_data(first))
        # A table is for the first channel only. ImageJ keeps the others in its own tags.
        if "C" not in axes and samples - len(first.extrasamples) == 1:
            encoding = encoding._replace(lookup_table=palette)
    kinds = enumerate(first.extrasamples, samples - len(first.extrasamples))
    encoding = encoding._replace(
        alphas=tuple(sample for sample, kind in kinds if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)),
        premultiplied=EXTRASAMPLE.ASSOCALPHA in first.extrasamples,
    )

    def read(number: int) -> np.ndarray:
        header, skipped = places[number]
        with opened(path) as file:
            file.filehandle.seek(header)
            page = TiffPage(file, int(number))
            page.dataoffsets = tuple(offset + skipped * page.nbytes for offset in page.dataoffsets)
            # Samples are stored in planes or side by side; either way they go last.
            values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
            values = values.reshape(page.imagelength, page.imagewidth, -1)
            if is_indexed:
                values = np.dstack([_palette(page)[values[..., 0].astype(dtype)], values[..., 1:]])
            return upright(values * np.uint8(255) if values.dtype.kind == "b" else values, orientation)

    shape = upright(np.empty((first.imagelength, first.imagewidth, 0)), orientation).shape[:2]
    return Stack(read, (*shape, samples), dtype, encoding, numbers, axes)


def _has_rows_as_pages(stack: Stack) -> bool:
    """Unless it is told otherwise, tifffile stores an array `(h, w, 2)` as `h` pages `(w, 2)`."""
    _, width, samples = stack.page_shape
    is_named = stack.axes.endswith("Y") or (stack.axes.endswith("Q") and width <= 4)
    return is_named and samples == 1 and stack.numbers.shape[-1] > width


def _from_rows(rows: Stack) -> Stack:
    height = rows.numbers.shape[-1]

    def read(first: int) -> np.ndarray:
        return np.stack([rows.read(first + row)[..., 0] for row in range(height)])

    shape = (height, *rows.page_shape[:2])
    return Stack(read, shape, rows.dtype, rows.encoding, rows.numbers[..., 0], rows.axes[:-1], rows)


def _no_data(page: TiffPage) -> float | None:
    with contextlib.suppress(ValueError):
        return float(str(page.tags.valueof(_GDAL_NODATA)).replace(",", "."))
    return None


def _palette(page: TiffPage) -> np.ndarray:
    """`(entries, 3)`. Writers widen 8 bits by 256 or by 257, which give one high byte, or not at all."""
    palette = np.asarray(page.colormap).T
    if page.bitspersample > 8:
        return palette if palette.max() > 255 else palette * np.uint16(257)
    return np.uint8(palette >> 8 if palette.max() > 255 else palette)  # type: ignore[return-value]


def _is_lookup_table(page: TiffPage, palette: np.ndarray) -> bool:
    """Whether the stored values are measurements that the palette only shows, and not the numbers of colours."""
    if page.bitspersample < 8 or len(palette) < 2**page.bitspersample:
        return False
    if page.parent.is_imagej or page.parent.is_ome:
        return True
    # A ramp takes many small steps, and four of them lead about four times as far as one.
    colors = palette / np.iinfo(palette.dtype).max
    near, far = (np.abs(colors[apart:] - colors[:-apart]).mean(axis=1) / apart for apart in (1, 4))
    return bool(near.sum() < _SMOOTH_STEP * np.count_nonzero(near) and far.mean() > 0.9 * near.mean())


def _metadata(file: TiffFile, page: TiffPage) -> Metadata:
    """For other formats, into which the pixels go upright."""
    with contextlib.suppress(Exception):
        info = {"icc_profile": page.iccprofile, "xmp": page.tags.valueof("XMP")}
        info = {field: value for field, value in info.items() if isinstance(value, bytes)}
        if "XResolution" in page.tags and page.resolutionunit in (2, 3):
            info["dpi"] = page.get_resolution("inch")
        metadata = Metadata.of({**info, "exif": _exif(file, page)})
        return metadata.upright(page.tags.valueof("Orientation"))
    return Metadata()


def _exif(file: TiffFile, page: TiffPage) -> bytes | None:
    """A page's captions and directories as an EXIF block."""
    header = (b"II*\0" if file.byteorder == "<" else b"MM\0*") + bytes(4)
    block, first = io.BytesIO(header), ImageFileDirectory_v2(header)
    with Path(file.filehandle.path).open("rb") as stream:
        first.update(copy_directories(stream, directory_places(page), block, header))
    for code in CAPTION_TAGS[describes_stack(file) :]:
        if isinstance(text := page.tags.valueof(code), str):
            first[code] = text.encode()
    body = block.getvalue()[8:] + bytes(len(block.getvalue()) % 2)
    start = header[:4] + struct.pack(f"{file.byteorder}I", 8 + len(body))
    return EXIF_START + start + body + first.tobytes(8 + len(body)) if first else None
