"""Writing rows as they come, in constant memory. An earlier file stands until the new one is whole."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from sennit.files.writing import replacing

Append: TypeAlias = Callable[[np.ndarray], None]
"""Adds rows `(n, ...)` to a file."""


@contextlib.contextmanager
def growing_csr(path: Path, row_shape: tuple[int, ...]) -> Iterator[Append]:
    """A float32 matrix for `scipy.sparse.load_npz`, with each row flattened."""
    width = math.prod(row_shape)
    with replacing(path) as temporary, contextlib.ExitStack() as stack:
        # An archive takes one member at a time, so each first grows in a file of its own, on the same disk.
        values, columns, row_ends = (
            _Vector(stack.enter_context(tempfile.TemporaryFile(dir=temporary.parent)), dtype)
            for dtype in ("<f4", "<i4", "<i8")
        )

        def append(rows: np.ndarray) -> None:
            places = np.flatnonzero(rows != 0)
            row_ends.extend(values.length + np.searchsorted(places, width * np.arange(1, len(rows) + 1)))
            columns.extend(places % width)
            values.extend(rows.ravel()[places])

        row_ends.extend(np.zeros(1))
        yield append
        with temporary.open("wb") as file:
            np.savez(file, format=b"csr", shape=(row_ends.length - 1, width))
        with zipfile.ZipFile(temporary, "a") as archive:
            values.move_to(archive, "data.npy")
            columns.move_to(archive, "indices.npy")
            row_ends.move_to(archive, "indptr.npy")


class _Vector:
    def __init__(self, file: IO[bytes], dtype: str) -> None:
        self._file = file
        self._dtype = dtype
        self.length = 0

    def extend(self, values: np.ndarray) -> None:
        self._file.write(values.astype(self._dtype).tobytes())
        self.length += len(values)

    def move_to(self, archive: zipfile.ZipFile, name: str) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.length,)}
        with self._file, archive.open(name, "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            self._file.seek(0)
            shutil.copyfileobj(self._file, member)
