"""Plain arrays: NumPy's `.npy` and `.npz`, SciPy's sparse matrices in those, safetensors and WAV."""

import json
import struct
import zipfile
from pathlib import Path
from typing import IO

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from safetensors import safe_open
from scipy.io import wavfile

from sennit.data.errors import DataError
from sennit.data.stored import WINDOW_BYTES, Header, Scratch, StoredArray, choose_member, stretches, unpacked

# A zip entry starts with this many bytes, of which the last four give the lengths of two more fields.
_FIXED_BYTES = 30

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
"""The real types, by the names that safetensors gives them."""


def open_npy(path: Path) -> StoredArray:
    """Find the array from the file's header. Nothing is unpickled."""
    with path.open("rb") as file:
        header = _read_header(file)
        start = file.tell()
    header.require_room(path, path.stat().st_size - start)
    return StoredArray(path, start, *header)


def _read_header(file: IO[bytes]) -> Header:
    """Read up to the first value."""
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype == np.dtype("V2"):  # NumPy has no name for bfloat16, and saves it as two raw bytes.
        dtype = np.dtype(jnp.bfloat16)
    return Header(shape, "F" if is_fortran else "C", dtype)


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
                shapes[name.removesuffix(".npy")] = _read_header(stream).shape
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
        header = _read_header(stream)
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


def open_safetensors(path: Path, member: str | None = None) -> StoredArray:
    """Find one tensor from the file's header."""
    # The library checks the header against the file, but does not tell where a tensor lies.
    with path.open("rb") as file, safe_open(path, "numpy"):
        header_bytes = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(header_bytes))
        start = file.tell()
    entries.pop("__metadata__", None)
    shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
    name = choose_member(path, shapes, member)
    entry = entries[name]
    if entry["dtype"] not in DTYPES:
        raise DataError(f"{path} holds values of type {entry['dtype']}, which cannot be read as real numbers.")
    return StoredArray(path, start + entry["data_offsets"][0], shapes[name], "C", DTYPES[entry["dtype"]])


def open_wav(path: Path) -> StoredArray:
    """The samples `(time, channels)`, with integers scaled so that full scale is -1 to 1."""
    _, samples = wavfile.read(path)
    if not samples.size:
        raise DataError(f"{path} holds no samples.")
    samples = samples.reshape(len(samples), -1)
    full_scale = 1.0 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.dtype.itemsize - 1)
    silence = full_scale if samples.dtype.kind == "u" else 0.0
    blocks = ((samples[rows] - silence) / full_scale for rows in stretches(samples.shape))
    return unpacked(blocks, samples.shape[1:], np.result_type(samples.dtype, np.float32))
