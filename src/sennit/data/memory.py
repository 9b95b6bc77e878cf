"""Data that is already in memory, opened as its file would be."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from sennit.data.errors import DataError
from sennit.data.formats import checked
from sennit.data.sources import ImageSource, Opened, RowSource
from sennit.data.tables.parsing import parse_columns
from sennit.data.tables.records import Record, Table

_ROWS_AT_ONCE = 1 << 12


class _Sparse:
    """A `RowSource` that makes dense only the rows that are asked for."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = scipy.sparse.csr_array(matrix)
        self.shape = self._matrix.shape
        self.dtype = self._matrix.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._matrix[index].toarray()


def is_frame(data: object) -> bool:
    """Whether this is a data frame of pandas or Polars."""
    return all(hasattr(type(data), name) for name in ("columns", "dtypes", "to_numpy"))


def open_object(data: Any) -> Opened:
    """An array, a sparse matrix, a data frame or a source."""
    if is_frame(data):
        return checked("The data frame", _table(data))
    if scipy.sparse.issparse(data):
        return checked("The matrix", _Sparse(data))
    is_source = isinstance(data, ImageSource) or (isinstance(data, RowSource) and isinstance(data.dtype, np.dtype))
    if is_source and not (isinstance(data, jax.Array | np.matrix) or hasattr(data, "to_numpy")):
        return checked("The array", data)
    if not (isinstance(data, list | tuple) or hasattr(data, "__array__")):
        raise TypeError(f"`data=` must be paths, an array, a sparse matrix or a data frame, not {type(data).__name__}.")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise DataError(f"The rows are not all of one length ({error}).") from None
    return checked("The array", array)


def _table(frame: Any) -> Table:
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    is_pandas = hasattr(frame, "iloc")
    series = [frame.iloc[:, place] for place in range(len(names))] if is_pandas else frame.get_columns()
    if is_pandas and frame.index.dtype.kind == "O":  # It may name a row of totals.
        names, series = ["", *names], [frame.index.to_series(), *series]

    def records() -> Iterator[Record]:
        for first in range(0, len(frame), _ROWS_AT_ONCE):
            blocks = ((column.iloc if is_pandas else column)[first : first + _ROWS_AT_ONCE] for column in series)
            for number, cells in enumerate(zip(*(block.to_list() for block in blocks)), first):
                yield Record(number, number, cells)

    return parse_columns("The data frame", names, records)
