"""`Rows`: the matrices in several files as one."""

import copy
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from sennit.data.errors import MISSING_HINT, DataError, reading
from sennit.data.formats import open_file
from sennit.data.sequences import SequenceMap, Sequences
from sennit.data.sources import ImageSource, Opened, RowSource
from sennit.data.stored import stretches
from sennit.data.tables.columns import Chosen, choose_columns
from sennit.data.tables.records import Table

Missing: TypeAlias = Literal["error", "skip", "keep"]
"""What to do with a row that has an empty cell or NaN."""


class Rows:
    """A float32 matrix that is read on demand from files, joined in order. Nothing is kept in memory.

    `rows[index]` reads a slice, or a 1-D array of integers in any order, into a new array. A value that is not
    finite raises a `DataError` when its row is read. `DataLoader`, `pca` and `kmeans` take it as they take an array.

    Args:
        files: Files that each hold a matrix of the same width. `open_data` takes folders too.
        columns: The columns to take, in this order: by name, or by number from 0 in a file with no header. By
            default, all that hold numbers, but for identifiers, labels and dates.
        exclude: Columns to leave out.
        missing: What becomes of a row with an empty cell or NaN. `"error"` refuses it, `"skip"` leaves it out with
            a warning, and `"keep"` gives it with NaN in those places.

    Attributes:
        shape: `(samples, features)`.
        names: The name of each file.
        columns: The name of each feature, or None if they have none.
        files: Each file's name and `RowSource`.
        file_lengths: The number of rows from each file.
        is_table: Whether the rows are a table's, as from CSV, Excel, Parquet or a data frame, and not an array's.
        has_gaps: Whether a table's rows hold NaN for empty cells. It is False for arrays, which are not read ahead.
        sequence_length: The rows in one sequence, if every file holds sequences of that length, or else 1.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        files: Iterable[str | os.PathLike[str] | Opened],
        *,
        columns: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        missing: Missing = "error",
    ) -> None:
        if missing not in get_args(Missing):
            raise ValueError(f"missing must be 'error', 'skip' or 'keep', not {missing!r}.")
        matrices = [_matrix(file) for file in files]
        if not matrices:
            raise ValueError("Rows needs at least one file.")
        self.files, self.columns = choose_columns(matrices, columns, exclude, allow_gaps=missing != "error")
        self._keeps_nan = missing == "keep"
        self.is_table = any(isinstance(file.source, Table) for file in matrices)
        self.has_gaps = self._keeps_nan and any(isinstance(f.source, Chosen) and f.source.has_gaps for f in self.files)
        if missing == "skip":
            self.files = list(map(_complete_rows, self.files))
        self.file_lengths = tuple(file.source.shape[0] for file in self.files)
        self._starts = np.cumsum([0, *self.file_lengths])
        self.names = tuple(file.name for file in self.files)
        self.shape = (int(self._starts[-1]), _common_width(self.files))
        lengths = {file.source.length if isinstance(file.source, Sequences) else 1 for file in matrices}
        is_whole = len(self) == sum(file.source.shape[0] for file in matrices)
        self.sequence_length = lengths.pop() if len(lengths) == 1 and is_whole else 1
        sources = [file.source for file in matrices if file.source.shape[0]]
        arrays = [source for source in sources if isinstance(source, Sequences)]
        has_sequences = is_whole and len(arrays) == len(sources) and any(array.length > 1 for array in arrays)
        self._sequences = SequenceMap(arrays) if has_sequences else None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> np.ndarray:
        return self._gather(index, np.float32)

    def precise(self, index: slice | Sequence[int] | np.ndarray) -> np.ndarray:
        """The same rows as `rows[index]`, with the digits that float32 drops.

        Args:
            index: A slice, or a 1-D array of integers.

        Returns:
            Float64 rows `(n, features)`.
        """
        return self._gather(index, np.float64)

    def refusing_nan(self) -> "Rows":
        """The same rows, of which one that holds NaN raises a `DataError` when it is read.

        Returns:
            A copy that shares the files.
        """
        strict = copy.copy(self)
        strict._keeps_nan = False
        return strict

    def _gather(self, index: slice | Sequence[int] | np.ndarray, dtype: type) -> np.ndarray:
        ascending, places = np.unique(row_numbers(index, len(self)), return_inverse=True)
        if not len(ascending):
            return np.empty((0, self.shape[1]), dtype)
        bounds = np.searchsorted(ascending, self._starts)
        read = functools.partial(_read, allow_nan=self._keeps_nan, dtype=dtype)
        blocks = [
            read(self.files[file], ascending[bounds[file] : bounds[file + 1]] - self._starts[file])
            for file in np.flatnonzero(np.diff(bounds))
        ]
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return rows.take(places, axis=0)


def row_numbers(index: slice | Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    """The rows, from 0, that an index picks among `count`."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    numbers = np.asarray(index)
    holds_integers = numbers.dtype.kind in "iu" or not numbers.size
    if isinstance(index, tuple) or numbers.ndim != 1 or not holds_integers:
        raise TypeError("Rows takes a slice or a 1-D array of integers as its index.")
    numbers = numbers.astype(np.int64)
    is_outside = (numbers < -count) | (numbers >= count)
    if is_outside.any():
        raise IndexError(f"There is no row {numbers[is_outside][0]} among {count}.")
    return numbers % count


def _matrix(file: str | os.PathLike[str] | Opened) -> Opened[RowSource]:
    name, source = file if isinstance(file, Opened) else open_file(file)
    if isinstance(source, ImageSource):
        raise DataError(f"{name} holds images, not a matrix.")
    if len(source.shape) != 2:
        raise DataError(f"{name} has shape {source.shape}, but a matrix has two axes.")
    return Opened(name, source)


def _common_width(files: Sequence[Opened[RowSource]]) -> int:
    width = files[0].source.shape[1]
    for name, source in files:
        if source.shape[1] != width:
            raise DataError(f"{name} has {source.shape[1]} columns, but {files[0].name} has {width}.")
    return width


class SomeRows:
    """A `RowSource` of some rows of another."""

    def __init__(self, source: RowSource, numbers: np.ndarray) -> None:
        self.whole = source
        self.numbers = numbers
        self.shape = (len(numbers), *source.shape[1:])
        self.dtype = source.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self.whole[self.numbers[index]]


def _complete_rows(file: Opened[RowSource]) -> Opened[RowSource]:
    """The file without its rows that hold NaN."""
    count = file.source.shape[0]
    blocks = (_read(file, row_numbers(rows, count), allow_nan=True) for rows in stretches(file.source.shape))
    is_complete = np.concatenate([~np.isnan(block).any(axis=1) for block in blocks])
    if is_complete.all():
        return file
    if not is_complete.any():
        raise DataError(f"Every row of {file.name} has a missing value. Leave the worst columns out with `exclude=`.")
    logging.getLogger("sennit").warning(
        f"{count - is_complete.sum():,} of the {count:,} rows of {file.name} have missing values, and are left out."
    )
    return Opened(file.name, SomeRows(file.source, np.flatnonzero(is_complete)))


def _read(file: Opened[RowSource], index: np.ndarray, allow_nan: bool, dtype: type = np.float32) -> np.ndarray:
    with reading(file.name):
        stored = file.source[index]
    if np.ma.is_masked(stored):
        stored = np.ma.filled(stored.astype(float), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = np.asarray(stored, np.float32)
    is_sound = ~np.isinf(rows) if allow_nan else np.isfinite(rows)
    if not is_sound.all():
        row, column = np.argwhere(~is_sound)[0]
        hint = MISSING_HINT if np.isnan(rows[row, column]) else ""
        cause = _why_not_finite(float(stored[row, column]))
        raise DataError(
            f"{file.name} holds {cause} in row {index[row]}, column {column} (counting from 0). {hint}".strip()
        )
    return rows if dtype is np.float32 else np.asarray(stored, dtype)


def _why_not_finite(value: float) -> str:
    if np.isnan(value):
        return "NaN"
    if np.isinf(value):
        return "infinity"
    return f"{value}, too large for float32,"
