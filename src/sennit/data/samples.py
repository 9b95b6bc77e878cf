"""Splitting a matrix on disk into training and held-out rows, without holding it in memory."""

import math
import zlib
from typing import Any

import numpy as np

from sennit.data.arrays import Rows
from sennit.devices.processes import from_all, own_share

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


def checksum(rows: Any) -> int:
    """Of float32 rows, the same for any number of processes. Reading `Rows` checks that they are finite."""
    # Checkpoints hold the result, so the size of a block must not change.
    step = max(1, (1 << 20) // rows.shape[1])
    blocks = own_share(math.ceil(len(rows) / step))
    total = sum(zlib.crc32(rows[block * step : (block + 1) * step].data, block) for block in blocks)
    return int(from_all(np.array(total % 2**32, np.uint32)).sum(dtype=np.uint32))
