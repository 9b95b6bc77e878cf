"""Splitting a matrix on disk into training and held-out rows, without holding it in memory."""

from typing import Any

import numpy as np

from sennit.io.arrays import Rows

_VALUES_AT_ONCE = 1 << 21


class TrainingRows:
    """The rows of a matrix, less one from each whole stretch of `period` rows."""

    def __init__(self, rows: Rows, period: int) -> None:
        self._rows, self._period = rows, period
        # At a fixed place in each stretch, data whose classes take turns would lose a whole class.
        self._places = np.random.default_rng(0).integers(period, size=len(rows) // period)
        self.held_out = self._places + period * np.arange(len(self._places))
        self.shape = (len(rows) - len(self._places), rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        stretch, place = np.divmod(index, self._period - 1)
        stretch = stretch.clip(max=len(self._places))
        is_after = place >= np.append(self._places, self._period)[stretch]
        return self._rows[index + stretch + is_after]


def rows_at_once(matrix: Any) -> int:
    return max(1, _VALUES_AT_ONCE // matrix.shape[1])


def checksum(rows: Any, part: range) -> int:
    """A sum over some rows, to which that of others can be added. Reading `Rows` checks that they are finite."""
    total = 0
    for start in part[:: rows_at_once(rows)]:
        bits = rows[start : min(start + rows_at_once(rows), part.stop)].view(np.uint32)
        numbers = 2 * np.arange(start, start + len(bits), dtype=np.uint32) + 1
        total += int(numbers @ (bits @ (2 * np.arange(bits.shape[1], dtype=np.uint32) + 1)))
    return total % 2**32
