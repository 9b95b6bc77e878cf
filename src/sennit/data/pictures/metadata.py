"""The metadata that pass from one picture format to another."""

import contextlib
import re
import struct
from typing import Any, NamedTuple

from PIL import ExifTags, Image

_EXIF_START = b"Exif\0\0"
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
        exif = info.get("exif") and _EXIF_START + info["exif"].removeprefix(_EXIF_START)
        dpi = info.get("dpi") if all(0 < dots < 65535 for dots in info.get("dpi", ())) else None
        return cls(info.get("icc_profile"), exif, info.get("xmp"), dpi and (float(dpi[0]), float(dpi[1])), others)

    def exif_tags(self) -> Image.Exif:
        """The EXIF block as Pillow reads it. A damaged one is empty, since it does not harm the pixels."""
        with contextlib.suppress(Exception):
            tags = Image.Exif()
            tags.load(self.exif or b"")
            tags.tobytes()
            return tags
        return Image.Exif()

    def orientation(self) -> int:
        """How the stored pixels are turned, by EXIF's numbers."""
        with contextlib.suppress(Exception):
            tags = Image.Exif()
            tags.load(self.exif or b"")
            return int(tags[ExifTags.Base.Orientation])
        found = _XMP_ORIENTATION.search(self.xmp or b"")
        return int(found[2]) if found else 1

    def upright(self, orientation: int) -> "Metadata":
        """For new pixels that have been turned upright from `orientation`."""
        return self._replace(
            exif=self.exif and _for_new_pixels(self.exif),
            xmp=self.xmp and _XMP_ORIENTATION.sub(rb"\g<1>1", self.xmp),
            dpi=self.dpi[::-1] if self.dpi and orientation in (5, 6, 7, 8) else self.dpi,
        )


def _for_new_pixels(exif: bytes) -> bytes:
    """With no rotation, and no thumbnail of the old pixels. No byte moves, since makers' notes hold offsets."""
    block = bytearray(exif.removeprefix(_EXIF_START))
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
    return _EXIF_START + block
