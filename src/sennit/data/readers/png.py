"""PNG files, through libpng: Pillow cuts their 16-bit colour to 8 bits, and misses transparency below 8 bits."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from sennit.data.pixels import over_background, require_size, scaled, upright

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_END = b"\0\0\0\0IEND\xaeB`\x82"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_TEXTS_WITH_ORIENTATION = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


class _Chunk(NamedTuple):
    """`whole` is the length, the kind, the body and a checksum of the last two."""

    kind: bytes
    whole: memoryview

    @property
    def body(self) -> memoryview:
        return self.whole[8:-4]

    @property
    def is_sound(self) -> bool:
        return zlib.crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:])


def read_png(path: Path) -> np.ndarray:
    """Upright, opaque float32 pixels. An animation gives its first frame."""
    chunks = list(_chunks(path.read_bytes()))
    # Text and colour profiles never reach the decoder, so neither their size nor their damage matters.
    essential = [chunk for chunk in chunks if chunk.kind in _PIXEL_CHUNKS]
    if not essential or essential[0].kind != b"IHDR" or not all(chunk.is_sound for chunk in essential):
        raise ValueError("its pixels do not match their checksums")
    header = essential[0]
    width, height = struct.unpack_from(">II", header.body)
    require_size(path, height, width)
    samples = imagecodecs.png_decode(_file_of(essential))
    pixels = scaled(path, np.atleast_3d(samples), np.iinfo(samples.dtype).max)
    return upright(over_background(path, pixels), _orientation(header, chunks))


def _chunks(data: bytes) -> Iterator[_Chunk]:
    start = len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            return
        end = start + length + 12
        yield _Chunk(kind, memoryview(data)[start:end])
        start = end


def _file_of(chunks: list[_Chunk]) -> bytes:
    return b"".join([SIGNATURE, *(chunk.whole for chunk in chunks), _END])


def _orientation(header: _Chunk, chunks: list[_Chunk]) -> int | None:
    """From the first chunk in which Pillow finds one."""
    for chunk in chunks:
        if chunk.kind == b"eXIf" or bytes(chunk.body[:32]).startswith(_TEXTS_WITH_ORIENTATION):
            with contextlib.suppress(Exception), Image.open(io.BytesIO(_file_of([header, chunk]))) as image:
                # The PNG plug-in's own method would first look for pixels.
                if orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation):
                    return orientation
    return None
