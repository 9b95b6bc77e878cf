"""Rows so far from the rest that they would set the scale, and be all that a model learns."""

from typing import NamedTuple, Self

import numpy as np

# An outlier is this many times as far from the median row as this share of the rows are at most. A Gaussian's tail
# does not reach so far, and a fifth of the rows may be outliers before they move the fence.
_TIMES_AS_FAR = 5
_SHARE = 0.8
_FEWEST_ROWS = 30


class Fence(NamedTuple):
    """An ellipsoid around the ordinary rows."""

    centre: np.ndarray
    radius: np.ndarray

    @classmethod
    def around(cls, rows: np.ndarray, *, by_column: bool = False, are_first: np.ndarray | None = None) -> Self:
        """Fitted to a sample `(n, features)`. With `by_column`, each feature is measured in its own spread.

        Rows that `are_first` in their sequences are suspect, and in short ones are too many to be outvoted.
        """
        if are_first is not None and np.sum(~are_first) >= _FEWEST_ROWS:
            rows = rows[~are_first]
        centre = np.median(rows, axis=0)
        offsets = np.abs(rows - centre)
        spreads = _spreads(offsets) if by_column else np.ones_like(centre)
        distances = np.sqrt(np.square(offsets / spreads, dtype=float).sum(1))
        usual = np.quantile(distances, _SHARE)
        if usual == 0 or len(rows) < _FEWEST_ROWS:  # Too few rows, or mostly equal ones, do not say what is ordinary.
            usual = np.inf
        radius = np.minimum(_TIMES_AS_FAR * usual * spreads.astype(float), np.finfo(np.float32).max)
        return cls(centre, radius.astype(np.float32))

    def excludes(self, rows: np.ndarray) -> np.ndarray:
        """Which rows are outliers."""
        with np.errstate(over="ignore"):
            offsets = (rows - self.centre) / self.radius
            return np.einsum("ij,ij->i", offsets, offsets) > 1


def _spreads(offsets: np.ndarray) -> np.ndarray:
    """Of each column. One that seldom varies, such as a rare flag, goes by its largest offset."""
    spreads = np.quantile(offsets, _SHARE, axis=0)
    spreads = np.where(spreads > 0, spreads, offsets.max(0))
    return np.where(spreads > 0, spreads, np.finfo(np.float32).max)
