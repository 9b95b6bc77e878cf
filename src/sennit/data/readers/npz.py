"""NumPy's `.npz` files, which are zip archives of `.npy` files, and SciPy's sparse matrices in them."""

import struct
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse

from sennit.data.errors import DataError
from sennit.data.readers.npy import read_header
from sennit.data.stored import WINDOW_BYTES, Scratch, StoredArray, choose_member

# A zip entry starts with this many bytes, of which the last four give the lengths of two more fields.
_FIXED_BYTES = 30


class SparseRows:
    """A `RowSource` over a CSR matrix on disk."""

    def __init__(self, shape: tuple[int, ...], values: StoredArray, columns: StoredArray, starts: StoredArray) -> None:
        self.shape = shape
        self.dtype = values.dtype
        self._values = values
        self._columns = columns
        self._starts = starts

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        starts = self._starts[index]
        lengths = self._starts[index + 1] - starts
        bounds = np.append(0, np.cumsum(lengths))
        places = np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])
        parts = (self._values[places], self._columns[places], bounds)
        rows = scipy.sparse.csr_array(parts, shape=(len(index), self.shape[1]))
        rows.check_format()
        return rows.toarray()


def open_npz(path: Path, member: str | None = None) -> StoredArray | SparseRows:
    """Find one array in the archive. A compressed one is unpacked into a temporary file."""
    with zipfile.ZipFile(path) as archive:
        shapes = _shapes(archive)
        if member is None and {"format", "shape", "data"} <= shapes.keys() and len(shapes["data"]) == 1:
            return _open_sparse(path, archive)
        return _open_member(path, archive, choose_member(path, shapes, member))


def _shapes(archive: zipfile.ZipFile) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as stream:
                shapes[name.removesuffix(".npy")] = read_header(stream).shape
    return shapes


def _open_sparse(path: Path, archive: zipfile.ZipFile) -> SparseRows:
    with np.load(path) as small:
        layout, shape = small["format"].astype(str).item(), tuple(small["shape"].tolist())
    if layout != "csr":
        raise DataError(f"{path} holds a sparse matrix in the format {layout}. Save its .tocsr() instead.")
    return SparseRows(shape, *(_open_member(path, archive, name) for name in ("data", "indices", "indptr")))


def _open_member(path: Path, archive: zipfile.ZipFile, name: str) -> StoredArray:
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as stream:
        header = read_header(stream)
        header_bytes = stream.tell()
        header.require_room(path, entry.file_size - header_bytes)
        if entry.compress_type == zipfile.ZIP_STORED:
            return StoredArray(path, _start_of(path, entry) + header_bytes, *header)
        scratch = Scratch.shared()
        start, _ = scratch.append(iter(lambda: stream.read(WINDOW_BYTES), b""))
        return StoredArray(scratch, start, *header)


def _start_of(path: Path, entry: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(entry.header_offset + _FIXED_BYTES - 4)
        name_bytes, extra_bytes = struct.unpack("<HH", file.read(4))
    return entry.header_offset + _FIXED_BYTES + name_bytes + extra_bytes
