"""Writing rows as they come, in constant memory. An earlier file stands until the new one is whole."""

import contextlib
import csv
import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from sennit.data.readers import parquet
from sennit.files.writing import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")

Append: TypeAlias = Callable[[np.ndarray], None]
"""Adds rows `(n, ...)` to a file."""


@contextlib.contextmanager
def growing_csr(path: Path, row_shape: tuple[int, ...]) -> Iterator[Append]:
    """A float32 matrix for `scipy.sparse.load_npz`, with each row flattened. It takes rows as a `csr_array` too."""
    width = math.prod(row_shape)
    with replacing(path) as temporary, contextlib.ExitStack() as stack:
        # An archive takes one member at a time, so each first grows in a file of its own, on the same disk.
        values, columns, row_ends = (
            _Vector(stack.enter_context(tempfile.TemporaryFile(dir=temporary.parent)), dtype)
            for dtype in ("<f4", "<i4", "<i8")
        )

        def append(rows: np.ndarray | csr_array) -> None:
            if isinstance(rows, csr_array):
                row_ends.extend(values.length + rows.indptr[1:].astype(np.int64))
                columns.extend(rows.indices)
                values.extend(rows.data)
                return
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


@contextlib.contextmanager
def growing_csv(path: Path, names: Sequence[str], separator: str) -> Iterator[Append]:
    """A table in UTF-8, with a header in which no name can be taken for a formula."""
    # Excel needs a byte-order mark to read anything but ASCII.
    encoding = "ascii" if all(map(str.isascii, names)) else "utf-8-sig"
    with replacing(path) as temporary, temporary.open("w", encoding=encoding, newline="") as file:
        header = [f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name for name in names]
        # Quoted, since a spreadsheet in another country would cut a name at another separator.
        csv.writer(file, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(header)
        yield functools.partial(_write_lines, file, separator)


@contextlib.contextmanager
def growing_parquet(path: Path, names: Sequence[str]) -> Iterator[Append]:
    """A table of float32 columns. DuckDB pulls its rows, so they first go to a temporary file of text."""
    parquet.require_writable_names(path, names)
    with replacing(path) as temporary, scratch_beside(path) as text:
        with text.open("w", encoding="ascii", newline="") as file:
            yield functools.partial(_write_lines, file, ",")
        parquet.write_parquet(text, dict.fromkeys(names, "FLOAT"), temporary)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden file whose name is fixed, so that the next command clears away one that a crash has left."""
    scratch = path.with_name(f".{path.name[:50]}.rows")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def _write_lines(file: IO[str], separator: str, rows: np.ndarray) -> None:
    # Nine digits give back every float32.
    np.savetxt(file, rows.reshape(len(rows), -1), "%.9g", separator)
