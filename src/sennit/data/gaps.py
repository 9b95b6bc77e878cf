"""Rows with cells that are missing."""

import logging
from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import numpy as np

from sennit.data.errors import DataError
from sennit.data.sources import Opened, RowSource

Missing: TypeAlias = Literal["error", "skip", "keep"]
"""What to do with a row that has an empty cell or NaN."""

MISSING_HINT = "If values are missing, pass --missing to train or encode (missing= in Python)."
_VALUES_AT_ONCE = 1 << 20


def require_rule(missing: Missing) -> None:
    """Refuse a rule that is none of the three."""
    if missing not in get_args(Missing):
        raise ValueError(f"missing must be 'error', 'skip' or 'keep', not {missing!r}.")


class _SomeRows:
    """A `RowSource` of some rows of another."""

    def __init__(self, source: RowSource, numbers: np.ndarray) -> None:
        self._source = source
        self._numbers = numbers
        self.shape = (len(numbers), *source.shape[1:])
        self.dtype = source.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._source[self._numbers[index]]


def complete_rows(file: Opened[RowSource], read: Callable[[np.ndarray], np.ndarray]) -> Opened[RowSource]:
    """The file without its rows that hold NaN. `read` gives the rows with some numbers."""
    count, width = file.source.shape
    step = max(1, _VALUES_AT_ONCE // width)
    blocks = (read(np.arange(start, min(start + step, count))) for start in range(0, count, step))
    is_complete = np.concatenate([~np.isnan(block).any(axis=1) for block in blocks])
    if is_complete.all():
        return file
    if not is_complete.any():
        raise DataError(f"Every row of {file.name} has a missing value. --exclude the columns that have the most.")
    logging.getLogger("sennit").warning(
        f"{count - is_complete.sum():,} of the {count:,} rows of {file.name} have missing values, and are left out."
    )
    return Opened(file.name, _SomeRows(file.source, np.flatnonzero(is_complete)))
