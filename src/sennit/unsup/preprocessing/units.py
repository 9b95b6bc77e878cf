"""Where a matrix of samples lies and how widely it spreads, so that a model can learn in units of its own."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sennit.unsup.preprocessing.moments import moments, require_visible_spread, sample_chunks

# A row is an outlier if it lies this many times as far from the middle of the data as nine rows in ten do.
_OUTLYING = 10
_ROWS_TO_FIND_THE_MIDDLE = 2048


class Units(NamedTuple):
    """An origin `(features,)`, and one scale for all features."""

    origin: np.ndarray
    scale: float

    def standardized(self, rows: np.ndarray) -> np.ndarray:
        """(rows − origin) / scale, in the dtype of `rows`."""
        return (rows - self.origin.astype(rows.dtype)) / self.scale


def natural_units(rows: np.ndarray) -> Units:
    """The mean of the rows `(n, features)` and the root of their features' mean variance, leaving out outliers.

    Rows that are all the same take their own size as the scale, or 1 if they are zero.
    """
    if len(rows) > 1:
        count, mean, scatter = moments(_without_outliers(rows), diagonal=True)
        if scatter.any():
            require_visible_spread(mean, scatter / count)
            return Units(mean, math.sqrt(scatter.mean() / count))
    only_row = rows[0].astype(float)
    return Units(only_row, float(np.abs(only_row).max()) or 1.0)


def _without_outliers(rows: np.ndarray) -> Iterator[np.ndarray]:
    # At a fixed stride, data whose classes take turns would show only one of them.
    chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), _ROWS_TO_FIND_THE_MIDDLE), replace=False)
    some = rows[chosen].astype(float)
    middle = np.median(some, axis=0)
    usual_distance = np.quantile(np.linalg.norm(some - middle, axis=1), 0.9)
    limit = _OUTLYING * usual_distance if usual_distance > 0 else math.inf
    for chunk in sample_chunks(rows):
        yield chunk[np.linalg.norm(chunk - middle, axis=1) <= limit]
