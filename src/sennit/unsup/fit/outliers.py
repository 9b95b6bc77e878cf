"""Rows so far from the rest that they would set the scale, and be all that a model learns."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from sennit.unsup.fit.settings import Settings

# An outlier is this many times as far from the median row as this share of the rows are at most. A Gaussian's tail
# does not reach so far, and a fifth of the rows may be outliers before they move the fence.
_TIMES_AS_FAR = 5
_SHARE = 0.8
_FEWEST_ROWS = 30

# Outliers get units of their own if a few directions, each backed by several rows, hold this share of their energy.
_MOST_DIRECTIONS, _ROWS_PER_DIRECTION, _SHARE_OF_ENERGY = 8, 4, 0.8
_ATOMS_PER_DIRECTION, _ACTIVE_UNITS_PER_DIRECTION = 32, 4
# No more directions are sought once nearly all outliers are left within this many usual distances.
_NEAR = 2.0
_ORDINARY_RANGE = 0.999
_RIDGE = 0.01
_MOST_CORRELATED_FEATURES = 4096
MOST_OUTLIERS_FITTED = 1000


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

    def excludes(self, rows: Any) -> Any:
        """Which rows are outliers. They may be NumPy's or JAX's."""
        with np.errstate(over="ignore"):
            offsets = (rows - self.centre[None]) / self.radius[None]
            return (offsets * offsets).sum(1) > 1


class OutlierUnits(NamedTuple):
    """Units that give the few directions in which a transformer's outliers lie, so that no other unit need.

    Row x has the coordinates c = (x − centre) · filters along the `directions`. A unit gives the part of one coordinate
    that lies above `highest`, or below `lowest`, and an infinite limit has no unit. Training sees the rest of each row.
    """

    centre: np.ndarray
    directions: np.ndarray
    filters: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, ordinary: np.ndarray, outliers: np.ndarray, settings: Settings) -> Self | None:
        """None if the outliers have too little in common, or the model has too few units to spare."""
        most = min(_MOST_DIRECTIONS, len(outliers) // _ROWS_PER_DIRECTION, settings.atoms // _ATOMS_PER_DIRECTION)
        most = min(
            most, ordinary.shape[1] // 4, math.ceil((settings.k or settings.atoms) / _ACTIVE_UNITS_PER_DIRECTION)
        )
        is_tied = settings.model == "tied"
        if not most or (is_tied and (settings.whiten or settings.standardize)):
            return None
        centre = ordinary.mean(0, dtype=float).astype(np.float32)
        usual, far = ordinary - centre, (outliers - centre).astype(float)
        near = _NEAR * np.quantile(np.linalg.norm(usual, axis=1), _SHARE)
        axes = np.linalg.svd(far, full_matrices=False)[2][:most]
        # A tied unit's filter is its atom. Any other can be one to which ordinary rows hardly respond.
        duals = axes.T if is_tied else _solved_by_covariance(usual, axes.T)
        for count in range(1, most + 1):
            filters = duals[:, :count] @ np.linalg.inv(axes[:count] @ duals[:, :count])
            rest = np.linalg.norm(far - far @ filters @ axes[:count], axis=1)
            if np.quantile(rest, 0.99) < near:
                break
        if np.square(rest).sum() > (1 - _SHARE_OF_ENERGY) * np.square(far).sum():
            return None
        lowest = highest = np.zeros(count)
        if not is_tied:
            lowest, highest = np.quantile(usual @ filters, [1 - _ORDINARY_RANGE, _ORDINARY_RANGE], axis=0)
            lowest = np.where((far @ filters).min(0) < 2 * lowest, lowest, -np.inf)
            highest = np.where((far @ filters).max(0) > 2 * highest, highest, np.inf)
        return cls(*(array.astype(np.float32) for array in (centre, axes[:count], filters, lowest, highest)))

    def rest_of(self, rows: Any) -> Any:
        """The rows, NumPy's or JAX's, less what these units give."""
        coordinates = (rows - self.centre[None]) @ self.filters
        return rows - (coordinates - coordinates.clip(self.lowest[None], self.highest[None])) @ self.directions


def _solved_by_covariance(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Σ⁻¹ · columns, for the covariance Σ of centred rows."""
    rows = rows / np.abs(rows).max()
    variances = np.square(rows).mean(0, dtype=float)
    ridge = _RIDGE * variances.mean()
    if rows.shape[1] > min(_MOST_CORRELATED_FEATURES, len(rows) // 2):
        return columns / (variances + ridge)[:, None]
    return np.linalg.solve(rows.T @ rows / len(rows) + ridge * np.eye(rows.shape[1]), columns)


def _spreads(offsets: np.ndarray) -> np.ndarray:
    """Of each column. One that seldom varies, such as a rare flag, goes by its largest offset."""
    spreads = np.quantile(offsets, _SHARE, axis=0)
    spreads = np.where(spreads > 0, spreads, offsets.max(0))
    return np.where(spreads > 0, spreads, np.finfo(np.float32).max)
