"""Data that is already in memory, opened as its file would be."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from sennit.data.errors import DataError
from sennit.data.formats import checked
from sennit.data.sources import ImageSource, Opened, RowSource
from sennit.data.tables import Column, Table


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
    columns, values = [], np.full(frame.shape, np.nan)
    for place, name in enumerate(frame.columns):
        cells = (frame.iloc[:, place] if hasattr(frame, "iloc") else frame[name]).to_numpy()
        columns.append(Column(str(name), None if cells.dtype.kind in "biuf" else "text"))
        if not columns[-1].unusable:
            values[:, place] = cells
            if (is_gap := np.isnan(values[:, place])).any():
                columns[-1].gap = f"an empty cell in row {is_gap.argmax()} (counting from 0)"
    return Table(values, columns)
