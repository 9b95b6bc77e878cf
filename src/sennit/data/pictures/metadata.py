"""The metadata that pass from one picture format to another."""

import contextlib
import os
import re
import struct
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

# The tags that TIFF shares with EXIF: the description, make, model, software, date, artist and copyright.
CAPTION_TAGS = (270, 271, 272, 305, 306, 315, 33432)
EXIF_DIRECTORIES: dict[int, str] = {ExifTags.IFD.Exif: "ExifTag", ExifTags.IFD.GPSInfo: "GPSTag"}
EXIF_START = b"Exif\0\0"
_XMP_ORIENTATION = re.compile(rb"(tiff:Orientation(?:=[\"']|>))([1-8])")


class Metadata(NamedTuple):
    """The fields but the last have the names of Pillow's arguments."""

    icc_profile: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    others: tuple[bytes, ...] = ()  # Whole PNG chunks or JPEG segments, which only the same format can hold.

    @classmethod
    def of(cls, info: dict[Any, Any], others: tuple[bytes, ...] = ()) -> "Metadata":
        """From the `info` of a Pillow image."""
        exif = info.get("exif") and EXIF_START + info["exif"].removeprefix(EXIF_START)
        dpi = info.get("dpi") if all(0 < dots < 65535 for dots in info.get("dpi", ())) else None
        return cls(info.get("icc_profile"), exif, info.get("xmp"), dpi and (float(dpi[0]), float(dpi[1])), others)

    def exif_tags(self) -> Image.Exif:
        """The EXIF block's first directory. A damaged one is empty, since it does not harm the pixels."""
        with contextlib.suppress(Exception):
            tags = Image.Exif()
            tags.load(self.exif or b"")
            dict(tags)  # Each value is parsed at its first use.
            return tags
        return Image.Exif()

    def orientation(self) -> int:
        """How the stored pixels are turned, by EXIF's numbers."""
        found = _XMP_ORIENTATION.search(self.xmp or b"")
        return self.exif_tags().get(ExifTags.Base.Orientation, int(found[2]) if found else 1)

    def upright(self, orientation: int) -> "Metadata":
        """For new pixels that have been turned upright from `orientation`."""
        return self._replace(
            exif=self.exif and _for_new_pixels(self.exif),
            xmp=self.xmp and _XMP_ORIENTATION.sub(rb"\g<1>1", self.xmp),
            dpi=self.dpi[::-1] if self.dpi and orientation in (5, 6, 7, 8) else self.dpi,
        )


def copy_directories(old: IO[bytes], places: Mapping[int, int], new: IO[bytes], header: bytes) -> dict[int, int]:
    """Append the EXIF and GPS directories at `places` to a TIFF with this `header`, and return their new places."""
    new_places = {}
    for code in places.keys() & EXIF_DIRECTORIES.keys():
        with contextlib.suppress(Exception):  # A damaged one is left out.
            old.seek(0)
            start = old.read(16)
            stored = ImageFileDirectory_v2(start if b"+" in start[2:4] else start[:8], group=code)
            old.seek(places[code])
            stored.load(old)
            copy = ImageFileDirectory_v2(header, group=code)
            for tag in stored.keys() - {ExifTags.IFD.Interop}:
                copy.tagtype[tag] = stored.tagtype[tag]
                copy[tag] = as_stored(stored[tag])
            new.write(bytes(new.seek(0, os.SEEK_END) % 2))
            place = new.tell()
            new.write(copy.tobytes(place))
            new_places[code] = place
    return new_places


def as_stored(value: object) -> object:
    """Pillow reads a tag's text as Latin-1, whatever it is, and would write only the ASCII."""
    return value.encode("latin-1") if isinstance(value, str) else value


def _for_new_pixels(exif: bytes) -> bytes:
    """With no rotation, and no thumbnail of the old pixels. No byte moves, since makers' notes hold offsets."""
    block = bytearray(exif.removeprefix(EXIF_START))
    with contextlib.suppress(Exception):
        tags = Image.Exif()
        tags.load(exif)
        [first] = struct.unpack_from(f"{tags.endian}I", block, 4)
        [count] = struct.unpack_from(f"{tags.endian}H", block, first)
        end = first + 2 + 12 * count
        for entry in range(first + 2, end, 12):
            if struct.unpack_from(f"{tags.endian}H", block, entry) == (ExifTags.Base.Orientation,):
                struct.pack_into(f"{tags.endian}HIHH", block, entry + 2, 3, 1, 1, 0)
        struct.pack_into("I", block, end, 0)
        thumbnail = tags.get_ifd(ExifTags.IFD.IFD1)
        start = thumbnail[ExifTags.Base.JpegIFOffset]
        place = slice(start, start + thumbnail[ExifTags.Base.JpegIFByteCount])
        block[place] = bytes(len(block[place]))
    return EXIF_START + block
