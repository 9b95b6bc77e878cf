"""Writing TIFF files. From a TIFF, each page keeps its place, its layout and its tags."""

import contextlib
import io
import itertools
import math
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast
from xml.sax.saxutils import quoteattr

import numpy as np
from tifffile import (
    COMPRESSION,
    DATATYPE,
    PHOTOMETRIC,
    PLANARCONFIG,
    RESUNIT,
    TIFF,
    TiffFile,
    TiffPage,
    TiffTag,
    TiffWriter,
)

from sennit.data.pictures.metadata import CAPTION_TAGS, EXIF_DIRECTORIES, EXIF_START, as_stored, copy_directories
from sennit.data.pictures.stacks import Pages, PictureFile, Stack, in_order
from sennit.data.pictures.tiff import decoder_logs, describes_stack, directory_places, open_alone, opened
from sennit.data.pixels import upright

_PHOTOMETRICS = {"grey": "minisblack", "white-is-zero": "miniswhite", "rgb": "rgb", "inks": "separated"}
_LOSSLESS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD)
_COMPRESSION_TAGS = {292, 293, 347, *range(512, 522), *range(529, 533)}
# The layout, the kind of page, the resolution and the list of free space.
_WRITTEN_ANEW = TIFF.TAG_FILTERED | _COMPRESSION_TAGS | {254, 255, 282, 283, 296, 288, 289}
# These hold offsets into the old file.
_IMMOVABLE = {33471: "Olympus", 33560: "Olympus", 34412: "Zeiss LSM", **dict.fromkeys(range(33628, 33632), "MetaMorph")}
# With room for the headers, and for noise that compression makes larger.
_CLASSIC_BYTES = 2**32 * 2 // 3


def write_tiff(path: Path, name: str, source: PictureFile, pages: Pages) -> None:
    """Write to `path`, which will be called `name`."""
    is_big = sum(math.prod(s.page_shape) * s.numbers.size * s.dtype.itemsize for s in source.stacks) > _CLASSIC_BYTES
    if source.format != "TIFF":
        order = source.metadata.exif_tags().endian  # Some of EXIF's bytes are text in that order.
        with TiffWriter(path, bigtiff=is_big, byteorder=">" if order == ">" else "<", ome=False) as writer:
            _write_new(writer, source, in_order(pages, source.stacks[0].numbers.flat, path.parent))
        return
    stacks = [stack.rows or stack for stack in source.stacks]
    stack_of = {number: stack for stack in stacks for number in stack.numbers.ravel().tolist()}
    ordered = in_order(_cut_into_rows(pages, source), sorted(stack_of), path.parent)
    with decoder_logs(), open_alone(source.path) as old:
        # Uncompressed pages take no more room than they did, and ImageJ itself reads no BigTIFF.
        is_big = old.is_bigtiff or (is_big and not old.pages.first.is_final)
        with TiffWriter(path, bigtiff=is_big, byteorder=old.byteorder, ome=False) as writer:
            if _is_one_block(old, stacks):
                _write_block(writer, old, stacks[0], ordered, name)
            else:
                _write_each(writer, old, stack_of, ordered, name)


def immovable_tags(path: Path) -> str | None:
    """The maker whose tags in this TIFF cannot be carried over to another file, if there is one."""
    with opened(path) as file:
        return next((maker for code, maker in _IMMOVABLE.items() if code in file.pages.first.tags), None)


def _cut_into_rows(pages: Pages, source: PictureFile) -> Pages:
    """Where the file's own pages are rows."""
    firsts = {number for stack in source.stacks if stack.rows for number in stack.numbers.flat}
    for number, page in pages:
        yield from enumerate(page[..., None] if number in firsts else [page], number)


def _write_block(writer: TiffWriter, old: TiffFile, stack: Stack, pages: Iterator[np.ndarray], name: str) -> None:
    first = old.pages.first
    writer.write(
        (_turned_back(page, first) for page in pages),
        shape=(stack.numbers.size, *_turned_back(np.empty(stack.page_shape, "V0"), first).shape),
        dtype=stack.dtype,
        truncate=len(old.pages) == 1,
        **_like(writer, first, stack, name),
    )


def _write_each(
    writer: TiffWriter, old: TiffFile, stack_of: Mapping[int, Stack], pages: Iterator[np.ndarray], name: str
) -> None:
    for number in range(len(old.pages)):
        page = old.pages[number].aspage()
        if number in stack_of:
            writer.write(_turned_back(next(pages), page), **_like(writer, page, stack_of[number], name))
        elif not page.is_reduced or old.is_ome:  # A thumbnail would be stale, but OME-XML counts the pages.
            kind = "mask" if page.is_mask else page.photometric
            writer.write(page.asarray(), photometric=kind, subfiletype=page.subfiletype, metadata=None)


def _is_one_block(old: TiffFile, stacks: list[Stack]) -> bool:
    """Whether the pages lie end to end under the first one's description. ImageJ relies on that."""
    [stack, *others] = stacks
    if others or stack.numbers.size == 1 or not old.pages.first.is_final or stack.numbers.size < len(old.pages):
        return False
    if len(old.pages) == 1:
        return True
    first, last = old.pages.first, old.pages[-1]
    return describes_stack(old) and last.dataoffsets[0] == first.dataoffsets[0] + (len(old.pages) - 1) * first.nbytes


def _turned_back(samples: np.ndarray, old: TiffPage) -> np.ndarray:
    """An upright page with the axes that `old` has."""
    orientation = old.tags.valueof("Orientation")
    samples = upright(samples, {6: 8, 8: 6}.get(orientation, orientation))
    if samples.shape[2] == 1:
        return samples[..., 0]
    return np.moveaxis(samples, -1, 0) if old.planarconfig == PLANARCONFIG.SEPARATE else samples


def _layout(stack: Stack) -> dict[str, Any]:
    encoding, samples = stack.encoding, stack.page_shape[2]
    extras = range(len(encoding.views(1)[0]), samples)
    alpha = "assocalpha" if encoding.premultiplied else "unassalpha"
    return {
        "photometric": _PHOTOMETRICS[encoding.colors],
        "planarconfig": "contig" if samples > 1 else None,
        "extrasamples": [alpha if sample in encoding.alphas else "unspecified" for sample in extras] or None,
        "compression": "zlib",
        "software": False,
        "metadata": None,
    }


def _write_new(writer: TiffWriter, source: PictureFile, pages: Iterator[np.ndarray]) -> None:
    [stack], metadata = source.stacks, source.metadata
    exif = metadata.exif_tags()
    tags = _copied_directories(writer, io.BytesIO((metadata.exif or b"").removeprefix(EXIF_START)), exif)
    tags += [(code, "s", 0, as_stored(exif[code]), True) for code in CAPTION_TAGS if isinstance(exif.get(code), str)]
    tags += [(700, "B", 0, metadata.xmp, True)] if metadata.xmp else []
    has_samples = stack.page_shape[2] > 1
    page_shape = stack.page_shape[: 2 + has_samples]
    options = _layout(stack)
    if stack.axes:
        options["metadata"] = {"axes": stack.axes + "YX" + "S" * has_samples}
    writer.write(
        (page.reshape(page_shape) for page in pages),
        shape=(*stack.numbers.shape, *page_shape),
        dtype=stack.dtype,
        iccprofile=metadata.icc_profile,
        resolution=metadata.dpi,
        extratags=tags,
        **options,
    )


def _like(writer: TiffWriter, old: TiffPage, stack: Stack, name: str) -> dict[str, Any]:
    """The arguments with which tifffile writes a page like `old`. Lossy compression becomes lossless."""
    options, left_out = _layout(stack), {*_WRITTEN_ANEW, *_IMMOVABLE}
    if old.planarconfig == PLANARCONFIG.SEPARATE and stack.page_shape[2] > 1:
        options["planarconfig"] = "separate"
    if stack.encoding.white:
        options.update(bitspersample=old.bitspersample, compression=None)
    elif old.compression in _LOSSLESS:
        options["compression"] = old.compression
    if options["compression"] not in (None, COMPRESSION.NONE):
        options["predictor"] = old.predictor != 1 and stack.dtype.itemsize + (stack.dtype.kind != "f") <= 8
    if old.is_tiled and old.tilelength % 16 == old.tilewidth % 16 == 0:
        options["tile"] = (old.tilelength, old.tilewidth)
    if old.photometric == PHOTOMETRIC.PALETTE:
        left_out.add(320)
        if stack.encoding.colors == "grey":
            options.update(photometric="palette", colormap=old.colormap)
        elif old.parent.is_shaped:
            left_out.add(270)
    with contextlib.suppress(Exception):
        if all(itertools.chain(*(resolution := [old.tags[code].value for code in (282, 283)]))):
            options.update(resolution=resolution, resolutionunit=RESUNIT(old.resolutionunit))
    tags = [_copy(tag, name) for tag in old.tags.values() if tag.code not in left_out and _is_plain(tag)]
    tags += _copied_directories(writer, cast(IO[bytes], old.parent.filehandle), directory_places(old))
    return options | {"extratags": tags, "subfiletype": old.subfiletype & 2 if 254 in old.tags else None}


def _is_plain(tag: TiffTag) -> bool:
    return tag.count > 0 and tag.dtype not in (DATATYPE.IFD, DATATYPE.IFD8)


def _copy(tag: TiffTag, name: str) -> tuple[int, int, int, Any, bool]:
    """A tag with the bytes that it has."""
    file = tag.parent
    file.filehandle.seek(tag.valueoffset)
    value: Any = file.filehandle.read(tag.valuebytecount)
    if tag.dtype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        value = np.frombuffer(value, file.tiff.byteorder + TIFF.DATA_FORMATS[tag.dtype][-1]).tolist()
    elif tag.code == 270 and b"OME" in value:
        value = _renamed(value, file.filehandle.name, name)
    return tag.code, tag.dtype, tag.count, value, True


def _renamed(xml: bytes, old: str, new: str) -> bytes:
    """OME-XML names the file that holds each plane, and readers would go there for the old pixels."""
    pattern = rb"(<(?:\w+:)?UUID\s[^>]*?FileName=)(\"[^\"]*\"|'[^']*')"
    names = {found[1][1:-1] for found in re.findall(pattern, xml)}
    own = names if len(names) == 1 else {quoteattr(old)[1:-1].encode(errors="replace")}
    quoted = quoteattr(new).encode(errors="replace")
    return re.sub(pattern, lambda found: found[1] + quoted if found[2][1:-1] in own else found[0], xml)


def _copied_directories(writer: TiffWriter, old: IO[bytes], places: Mapping[int, int]) -> list[tuple[Any, ...]]:
    """Write the EXIF and GPS directories, which tifffile cannot, and return the tags that point to them."""
    form = writer.tiff
    header = (b"II" if form.byteorder == "<" else b"MM") + struct.pack(f"{form.byteorder}H", form.version)
    header += bytes(12 if form.is_bigtiff else 4)
    places = copy_directories(old, places, cast(IO[bytes], writer.filehandle), header)
    return [(EXIF_DIRECTORIES[code], form.offsetformat[-1], 1, place, True) for code, place in places.items()]
