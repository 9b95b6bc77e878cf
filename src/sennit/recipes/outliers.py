"""Rows so far from the rest that they would set the scale, and be all that a model learns."""

from typing import NamedTuple, Self

import numpy as np

# An outlier is this many times as far from the median row as this share of the rows are at most. A Gaussian's tail
# does not reach so far, and a fifth of the rows may be outliers before they move the fence.
_TIMES_AS_FAR = 5
_SHARE = 0.8
_FEWEST_ROWS = 30


class Fence(NamedTuple):
    """A sphere around the ordinary rows."""

    centre: np.ndarray
    radius: np.ndarray

    @classmethod
    def around(cls, rows: np.ndarray) -> Self:
        """Fitted to a sample `(n, features)`. Too few rows, or mostly equal ones, say nothing of what is ordinary."""
        centre = np.median(rows, axis=0)
        distances = np.sqrt(np.square(rows - centre, dtype=float).sum(1))
        usual = np.quantile(distances, _SHARE)
        if usual == 0 or len(rows) < _FEWEST_ROWS:
            usual = np.inf
        return cls(centre, np.full_like(centre, min(_TIMES_AS_FAR * usual, np.finfo(np.float32).max)))

    def excludes(self, rows: np.ndarray) -> np.ndarray:
        """Which rows are outliers."""
        with np.errstate(over="ignore"):
            offsets = (rows - self.centre) / self.radius
            return np.einsum("ij,ij->i", offsets, offsets) > 1
