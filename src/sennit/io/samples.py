"""Splitting a matrix on disk into training and held-out rows, without holding it in memory."""

from typing import Any

import numpy as np

from sennit.io.arrays import Rows

_VALUES_AT_ONCE = 1 << 21


class EveryRowBut:
    """The rows of a matrix, less those whose number is a multiple of `period`."""

    def __init__(self, rows: Rows, period: int) -> None:
        self._rows, self._period = rows, period
        self.shape = (len(rows) - len(range(0, len(rows), period)), rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._rows[index + index // (self._period - 1) + 1]


def rows_at_once(matrix: Any) -> int:
    return max(1, _VALUES_AT_ONCE // matrix.shape[1])


def scan(rows: Rows, part: range) -> None:
    """Read a stretch of rows, which raises if one is not finite."""
    for start in part[:: rows_at_once(rows)]:
        rows[start : min(start + rows_at_once(rows), part.stop)]
