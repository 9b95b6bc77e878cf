"""PNG files, through libpng: Pillow cuts their 16-bit colour to 8 bits, and misses transparency below 8 bits."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from sennit.data.pictures.metadata import Metadata
from sennit.data.pictures.stacks import PictureFile, photo
from sennit.data.pixels import plain_encoding, require_size

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_END = b"\0\0\0\0IEND\xaeB`\x82"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_METADATA_CHUNKS = (b"iCCP", b"eXIf", b"pHYs")
_EXIF_AS_TEXT, _XMP = "Raw profile type exif", b"XML:com.adobe.xmp\0"
# Their names forbid a copy beside other pixels, but they stay true of pixels with the same meaning.
_STILL_TRUE = (b"iCCP", b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"sCAL", b"pCAL", b"tIME")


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


def read_png(path: Path) -> PictureFile:
    """A palette becomes its colours, and a transparent value becomes alpha."""
    chunks = list(_chunks(path.read_bytes()))
    # Text and colour profiles never reach the decoder, so neither their size nor their damage matters.
    essential = [chunk for chunk in chunks if chunk.kind in _PIXEL_CHUNKS]
    if not essential or essential[0].kind != b"IHDR" or not all(chunk.is_sound for chunk in essential):
        raise ValueError("its pixels do not match their checksums")
    header = essential[0]
    width, height = struct.unpack_from(">II", header.body)
    require_size(path, height, width)
    samples = np.atleast_3d(imagecodecs.png_decode(_file_of(essential)))
    is_animated = any(chunk.kind == b"acTL" and int.from_bytes(chunk.body[:4]) > 1 for chunk in chunks)
    return photo(path, "PNG", samples, plain_encoding(samples.shape[2]), _metadata(header, chunks), is_animated)


def write_png(path: Path, pixels: np.ndarray, metadata: Metadata) -> None:
    """Write 8 or 16 bits."""
    header, *rest = _chunks(bytes(imagecodecs.png_encode(pixels)))
    bodies = {
        b"iCCP": metadata.icc_profile and b"ICC profile\0\0" + zlib.compress(metadata.icc_profile),
        b"eXIf": metadata.exif and metadata.exif[6:],
        b"iTXt": metadata.xmp and _XMP + bytes(4) + metadata.xmp,
        b"pHYs": metadata.dpi and struct.pack(">IIB", *(round(dots / 0.0254) for dots in metadata.dpi), 1),
    }
    with path.open("wb") as file:
        file.writelines([SIGNATURE, header.whole, *metadata.others])
        for kind, body in bodies.items():
            if body:
                file.writelines([len(body).to_bytes(4), kind, body, zlib.crc32(kind + body).to_bytes(4)])
        file.writelines([*(chunk.whole for chunk in rest), _END])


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


def _metadata(header: _Chunk, chunks: list[_Chunk]) -> Metadata:
    """What Pillow does not make one of the common fields is kept as it is."""
    info, others = {}, []
    for chunk in chunks:
        if chunk.kind in _PIXEL_CHUNKS or not (chunk.kind[3:].islower() or chunk.kind in _STILL_TRUE):
            continue
        found = _info(header, chunk)
        if Metadata.of(found) != Metadata():
            info.update(found)
        elif chunk.is_sound:
            others.append(bytes(chunk.whole))
    return Metadata.of(info, tuple(others))


def _info(header: _Chunk, chunk: _Chunk) -> dict[Any, Any]:
    if chunk.kind in _METADATA_CHUNKS or bytes(chunk.body[:32]).startswith((_XMP, _EXIF_AS_TEXT.encode())):
        with contextlib.suppress(Exception), Image.open(io.BytesIO(_file_of([header, chunk]))) as image:
            if text := image.info.get(_EXIF_AS_TEXT):
                return {"exif": bytes.fromhex("".join(text.split("\n")[3:]))}
            if text := image.info.get(_XMP[:-1].decode()):
                return {"xmp": text.encode()}
            return image.info
    return {}
