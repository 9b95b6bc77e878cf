"""Gathering rows from an array whose bytes lie in a file as they would in memory."""

import contextlib
import dataclasses
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from sennit.data.errors import DataError

# Mapped pages count as the process's memory, so no more than this much of a file is touched per mapping.
WINDOW_BYTES = 1 << 23
# A mapping costs about as much as this many plain reads.
_READS_PER_MAPPING = 32
_VALUES_AT_ONCE = 1 << 20
_MOST_LISTED = 20
_NOT_NUMBERS = {"c": "complex numbers", "O": "Python objects", "S": "text", "U": "text", "V": "structured records"}


class Header(NamedTuple):
    """How an array's values are laid out."""

    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype

    def require_room(self, name: object, available: int) -> None:
        """Refuse a file that has fewer bytes than its header promises."""
        needed = math.prod(self.shape) * self.dtype.itemsize
        if available < needed and not self.dtype.hasobject:
            raise DataError(
                f"{name} is truncated: shape {self.shape} needs {needed:,} bytes, and it has {available:,}."
            )


class Scratch:
    """A temporary file for unpacked arrays. It has no name, so a killed process leaves nothing behind."""

    _in_use: ClassVar[weakref.WeakSet["Scratch"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    @classmethod
    def shared(cls) -> "Scratch":
        """The one that open arrays are using, if any, since a process may hold only so many files open."""
        scratch = next(iter(cls._in_use), None) or cls()
        cls._in_use.add(scratch)
        return scratch

    def append(self, blocks: Iterable[bytes]) -> tuple[int, int]:
        """Write the blocks end to end, and return where they begin and end."""
        with self.open() as file:
            offset = file.seek(0, os.SEEK_END)
            file.writelines(blocks)
            file.flush()
            return offset, file.tell()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file, for one thread at a time."""
        with self._lock:
            yield self._file


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A `RowSource` that knows only where its array lies. It holds no data, no mapping and no open file."""

    file: Path | Scratch
    offset: int
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), math.prod(self.shape[1:])), self.dtype)
        groups = self._by_window(index)
        is_scattered = len(groups) > 1 and len(index) < _READS_PER_MAPPING * len(groups)
        with self._open() as file:
            if is_scattered and self.order == "C":
                self._read_each(file, index, rows)
            else:
                for group in groups:
                    self._read_mapped(file, index[group], rows[group])
        return rows.reshape((len(index), *self.shape[1:]), order=self.order)

    def _open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.file.open() if isinstance(self.file, Scratch) else self.file.open("rb")

    def _window(self) -> tuple[int, int]:
        """The most rows and columns that lie within `WINDOW_BYTES` of each other."""
        values = WINDOW_BYTES // self.dtype.itemsize
        if self.order == "F":
            return values, max(1, values // self.shape[0])
        return max(1, values // math.prod(self.shape[1:])), values

    def _by_window(self, index: np.ndarray) -> list[slice]:
        """The stretches of an ascending index whose rows share a window."""
        height, _ = self._window()
        starts = np.flatnonzero(np.diff(index // height, prepend=-1))
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], None])]

    def _read_mapped(self, file: IO[bytes], index: np.ndarray, out: np.ndarray) -> None:
        _, width = self._window()
        for first in range(0, out.shape[1], width):
            columns = slice(first, first + width)
            mapped = np.memmap(file, self.dtype, "r", self.offset, (self.shape[0], out.shape[1]), self.order)
            out[:, columns] = mapped[index, columns]

    def _read_each(self, file: IO[bytes], index: np.ndarray, out: np.ndarray) -> None:
        for number, row in zip(index.tolist(), out.view(np.uint8)):
            file.seek(self.offset + number * row.size)
            row.data[:] = file.read(row.size)


def unpacked(blocks: Iterable[np.ndarray], row_shape: tuple[int, ...], dtype: np.dtype) -> StoredArray:
    """The array that these blocks of rows make, in a temporary file."""
    scratch = Scratch.shared()
    start, end = scratch.append(np.asarray(block, dtype).tobytes() for block in blocks)
    count = (end - start) // (math.prod(row_shape) * dtype.itemsize)
    return StoredArray(scratch, start, (count, *row_shape), "C", dtype)


def stretches(shape: tuple[int, ...], chunk_shape: tuple[int, ...] | None = None) -> Iterator[slice]:
    """Slices of an array's rows that are small enough to hold, and cut none of its compressed chunks."""
    chunk = chunk_shape[0] if chunk_shape else 1
    step = chunk * max(1, _VALUES_AT_ONCE // (chunk * math.prod(shape[1:])))
    return (slice(first, first + step) for first in range(0, shape[0], step))


def require_numbers(name: object, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that cannot be samples."""
    if dtype.kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        raise DataError(f"{name} holds {_NOT_NUMBERS.get(dtype.kind, dtype)}, not real numbers.")
    if not shape:
        raise DataError(f"{name} has shape {shape}, but data needs an axis of samples.")
    if min(shape) < 1:
        raise DataError(f"{name} is empty: its shape is {shape}.")


def choose_member(path: Path, shapes: Mapping[str, tuple[int, ...]], member: str | None) -> str:
    """Which of a file's arrays is the data: the one that the user named, or the only one of two or more axes."""
    if not shapes:
        raise DataError(f"{path} holds no arrays.")
    if member is None:
        candidates = [name for name, shape in shapes.items() if len(shape) >= 2 or len(shapes) == 1]
        problem = "has several arrays"
    else:
        candidates = [name for name in shapes if name == member]
        problem = f"has no array named {member!r}"
    if len(candidates) == 1:
        return candidates[0]
    held = listing(f"{name} {shape}" for name, shape in shapes.items())
    raise DataError(f"{path} {problem}: it holds {held}. Pick one as {path}:NAME.")


def listing(items: Iterable[str]) -> str:
    """The first few items, for a message."""
    shown = list(items)
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED:] = ["..."]
    return ", ".join(shown)
