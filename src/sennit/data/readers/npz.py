"""NumPy's `.npz` files: zip archives of `.npy` files."""

import struct
import zipfile
from pathlib import Path

from sennit.data.readers.npy import read_header
from sennit.data.stored import WINDOW_BYTES, Scratch, StoredArray, choose_member

# A zip entry starts with this many bytes, of which the last four give the lengths of two more fields.
_FIXED_BYTES = 30


def open_npz(path: Path, member: str | None = None) -> StoredArray:
    """Find one array in the archive. A compressed one is unpacked into a temporary file."""
    with zipfile.ZipFile(path) as archive:
        entry = _chosen_entry(path, archive, member)
        with archive.open(entry) as stream:
            header = read_header(stream)
            header_bytes = stream.tell()
            header.require_room(path, entry.file_size - header_bytes)
            if entry.compress_type == zipfile.ZIP_STORED:
                return StoredArray(path, _start_of(path, entry) + header_bytes, *header)
            scratch = Scratch.shared()
            start = scratch.append(iter(lambda: stream.read(WINDOW_BYTES), b""))
            return StoredArray(scratch, start, *header)


def _chosen_entry(path: Path, archive: zipfile.ZipFile, member: str | None) -> zipfile.ZipInfo:
    shapes = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as stream:
                shapes[name.removesuffix(".npy")] = read_header(stream).shape
    return archive.getinfo(choose_member(path, shapes, member) + ".npy")


def _start_of(path: Path, entry: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(entry.header_offset + _FIXED_BYTES - 4)
        name_bytes, extra_bytes = struct.unpack("<HH", file.read(4))
    return entry.header_offset + _FIXED_BYTES + name_bytes + extra_bytes
