"""Finding an array's bytes in a `.npy`, `.npz` or safetensors file, and gathering rows from them."""

import dataclasses
import functools
import json
import math
import os
import re
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from sennit.data.errors import DataError, reading

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")
# Mapped pages count as the process's memory, so no more than this much of a file is touched per mapping.
WINDOW_BYTES = 2**23

_SAFETENSORS_DTYPES: dict[str, Any] = {
    "BOOL": bool,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IUF" for bits in (8, 16, 32, 64)},
}


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


class _Scratch:
    """One nameless temporary file for all unpacked arrays, so that a killed process leaves nothing behind."""

    @functools.cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, source: IO[bytes]) -> int:
        offset = self.file.seek(0, os.SEEK_END)
        shutil.copyfileobj(source, self.file)
        self.file.flush()
        return offset


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Where an array of two or more axes lies on disk. It holds no data and no mapping."""

    name: str
    source: Path | _Scratch
    offset: int
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    def take(self, index: np.ndarray) -> np.ndarray:
        """`array[index]` in the stored dtype, for ascending indices."""
        count, width = self.shape[0], math.prod(self.shape[1:])
        order: Any = "F" if self.fortran_order else "C"
        row_stride, column_stride = (1, count) if self.fortran_order else (width, 1)
        window = WINDOW_BYTES // self.dtype.itemsize
        rows_at_once, columns_at_once = max(window // row_stride, 1), max(window // column_stride, 1)
        starts = np.flatnonzero(np.diff(index // rows_at_once, prepend=-1))
        file = self.source.file if isinstance(self.source, _Scratch) else self.source
        result = np.empty((len(index), width), self.dtype)
        with reading(self.name):
            for rows in map(slice, starts, [*starts[1:], None]):
                for first in range(0, width, columns_at_once):
                    columns = slice(first, first + columns_at_once)
                    mapped = np.memmap(file, self.dtype, "r", self.offset, (count, width), order)
                    result[rows, columns] = mapped[index[rows], columns]
        return result.reshape((len(index), *self.shape[1:]), order=order)

    def largest(self) -> int:
        count = self.shape[0]
        step = max(WINDOW_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        return max(self.take(np.arange(first, min(first + step, count))).max() for first in range(0, count, step))


def split_member(path: Path) -> tuple[Path, str | None]:
    """The file and the array's name in `FILE.npz:name`."""
    match = re.fullmatch(r"(.+?\.(?:npz|safetensors)):(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match and not path.exists() else (path, None)


def open_arrays(paths: Iterable[str | Path]) -> list[StoredArray]:
    """Check each file's header and size. Only a compressed array is read further."""
    scratch = _Scratch()
    arrays = []
    for path in paths:
        file, member = split_member(Path(path))
        with reading(path):
            match file.suffix.lower():
                case ".npy":
                    arrays.append(_open_npy(file))
                case ".npz":
                    arrays.append(_open_npz(str(path), file, member, scratch))
                case ".safetensors":
                    arrays.append(_open_safetensors(str(path), file, member))
                case _:
                    raise DataError(f"{path} is not an array file ({', '.join(ARRAY_SUFFIXES)}).")
    return arrays


def _open_npy(path: Path) -> StoredArray:
    with path.open("rb") as file:
        header = _read_header(file)
        _check(str(path), header, path.stat().st_size - file.tell())
        return StoredArray(str(path), path, file.tell(), *header)


def _open_npz(name: str, path: Path, member: str | None, scratch: _Scratch) -> StoredArray:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
        shapes = {}
        for key, entry in entries.items():
            with archive.open(entry) as stream:
                shapes[key] = _read_header(stream).shape
        entry = entries[_choose(path, shapes, member)]
        with archive.open(entry) as stream:
            header = _read_header(stream)
            header_bytes = stream.tell()
            _check(name, header, entry.file_size - header_bytes)
            if entry.compress_type != zipfile.ZIP_STORED:
                return StoredArray(name, scratch, scratch.append(stream), *header)
        # A zip entry starts with 30 bytes, of which the last four give the lengths of two more fields.
        file.seek(entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return StoredArray(name, path, start + header_bytes, *header)


def _open_safetensors(name: str, path: Path, member: str | None) -> StoredArray:
    # The library validates the header against the file, but does not tell where a tensor lies.
    with path.open("rb") as file, safe_open(path, "numpy"):
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    entries.pop("__metadata__", None)
    entry = entries[_choose(path, {key: tuple(entry["shape"]) for key, entry in entries.items()}, member)]
    if entry["dtype"] not in _SAFETENSORS_DTYPES:
        raise DataError(f"{name} holds values of type {entry['dtype']}, which cannot be read as real numbers.")
    header = _Header(tuple(entry["shape"]), False, np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]))
    first, end = entry["data_offsets"]
    _check(name, header, end - first)
    return StoredArray(name, path, start + first, *header)


def _read_header(file: IO[bytes]) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    header = _Header(*read(file))
    # NumPy has no name for bfloat16, and saves it as two raw bytes.
    return header._replace(dtype=np.dtype(jnp.bfloat16)) if header.dtype == np.dtype("V2") else header


def _choose(path: Path, shapes: dict[str, tuple[int, ...]], member: str | None) -> str:
    if not shapes:
        raise DataError(f"{path} holds no arrays.")
    if member is None:
        candidates = [key for key, shape in shapes.items() if len(shape) >= 2 or len(shapes) == 1]
    else:
        candidates = [key for key in shapes if key == member]
    if len(candidates) == 1:
        return candidates[0]
    listing = ", ".join(f"{key} {shape}" for key, shape in list(shapes.items())[:20]) + ", ..." * (len(shapes) > 20)
    problem = "has several arrays" if member is None else f"has no array named {member!r}"
    raise DataError(f"{path} {problem}: it holds {listing}. Pick one as {path}:NAME.")


def _check(name: str, header: _Header, available: int) -> None:
    shape, _, dtype = header
    if dtype.kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        kinds = {"c": "complex numbers", "O": "Python objects", "S": "text", "U": "text", "V": "structured records"}
        raise DataError(f"{name} holds {kinds.get(dtype.kind, dtype)}, not real numbers.")
    if len(shape) < 2:
        raise DataError(f"{name} has shape {shape}, but data needs two or more axes, with a sample in each row.")
    if min(shape) < 1:
        raise DataError(f"{name} is empty: its shape is {shape}.")
    if available < (needed := math.prod(shape) * dtype.itemsize):
        raise DataError(f"{name} is truncated: shape {shape} needs {needed:,} bytes, and it has {available:,}.")
