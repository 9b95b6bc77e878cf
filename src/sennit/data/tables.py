"""`Table`: a matrix whose columns have names, and need not all hold numbers."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from sennit.data.stored import StoredArray, unpacked

EMPTY = "empty"
"""Why a column with nothing in it is no feature."""


@dataclasses.dataclass
class Column:
    """What a reader has found out about one column."""

    name: str
    unusable: str | None = None
    """Why it is no feature, such as "text"."""
    gap: str | None = None
    """Its first cell that has no value, as in "an empty cell in line 7"."""
    fault: str | None = None
    """Its first cell that holds something other than a finite number, as in "'#DIV/0!' in line 7"."""


class Table:
    """A `RowSource` with a `Column` for each of its columns. A cell that is not a number is NaN."""

    def __init__(self, values: StoredArray | np.ndarray, columns: Sequence[Column], has_header: bool = True) -> None:
        self._values = values
        self.shape = values.shape
        self.dtype = values.dtype
        self.columns = columns
        self.has_header = has_header

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._values[index]


def cells_on_disk(blocks: Iterable[np.ndarray], width: int) -> StoredArray:
    """Blocks of a table's rows, as they are parsed, in a temporary file from which any row is quick to read."""
    return unpacked(blocks, (width,), np.dtype(np.float64))
