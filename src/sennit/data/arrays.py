"""`Rows`: array files as one matrix that is read on demand."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sennit.data.errors import DataError
from sennit.data.stored import StoredArray, open_arrays


class Rows:
    """A lazy float32 matrix over `.npy`, `.npz` and safetensors files, joined in order.

    `rows[index]` reads a slice, or a 1-D integer array in any order, into a new array; nothing else is kept in
    memory. A value that is not finite raises a `DataError` when its row is read.
    """

    def __init__(self, files: Iterable[str | Path | StoredArray]) -> None:
        files = list(files)
        if not files:
            raise ValueError("Rows needs at least one file.")
        opened = iter(open_arrays(file for file in files if not isinstance(file, StoredArray)))
        self._arrays = [file if isinstance(file, StoredArray) else next(opened) for file in files]
        first = self._arrays[0]
        for array in self._arrays:
            if len(array.shape) != 2:
                raise DataError(f"{array.name} has shape {array.shape}, but a matrix has two axes.")
            if array.shape[1] != first.shape[1]:
                raise DataError(f"{array.name} has {array.shape[1]} columns, but {first.name} has {first.shape[1]}.")
        self._starts = np.cumsum([0, *(array.shape[0] for array in self._arrays)])
        self.names = tuple(array.name for array in self._arrays)
        self.shape = (int(self._starts[-1]), first.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = self._positions(index)
        order = np.argsort(index, kind="stable")
        bounds = np.searchsorted(index[order], self._starts)
        result = np.empty((len(index), self.shape[1]), np.float32)
        for file in np.flatnonzero(np.diff(bounds)):
            places = order[bounds[file] : bounds[file + 1]]
            result[places] = _finite_rows(self._arrays[file], index[places] - self._starts[file])
        return result

    def _positions(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        if isinstance(index, tuple) or np.ndim(index) != 1 or (len(index) and np.asarray(index).dtype.kind not in "iu"):
            raise TypeError("Rows takes a slice or a 1-D array of integers as its index.")
        index = np.asarray(index, np.int64)
        if (outside := (index < -len(self)) | (index >= len(self))).any():
            raise IndexError(f"There is no row {index[outside][0]} among {len(self)}.")
        return index % len(self)


def _finite_rows(array: StoredArray, index: np.ndarray) -> np.ndarray:
    stored = array.take(index)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = stored.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        value = stored[row, column]
        cause = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value}, too large for float32,"
        raise DataError(f"{array.name} holds {cause} in row {index[row]}, column {column} (counting from 0).")
    return rows
