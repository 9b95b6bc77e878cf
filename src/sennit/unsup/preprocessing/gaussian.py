"""A Gaussian fitted to a matrix with empty cells (NaN), and the values that it expects in those cells."""

import math
from typing import NamedTuple

import numpy as np

_CHUNK_VALUES = 2**20
_MAX_STEPS = 30
_TOLERANCE = 2e-3
# Multiplications for the inverses in one step of EM. Past this, a step sees a sample of the rows.
_STEP_WORK = 2e9


def fit_gaussian(x: np.ndarray, prior_rows: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and a positive definite covariance of the rows of `x`, by expectation maximisation (EM).

    The covariance is regularised as if there were `prior_rows` more rows, with the same variances and no correlation.
    A column that is constant or empty gets a negligible variance, and an empty one the mean 0.
    """
    x = np.asarray(x, np.float64)
    mean, deviation = column_moments(x)
    varies = deviation > 0
    covariance = np.diag(np.square(1e-8 * np.where(mean == 0, 1, mean)))
    if varies.any():
        scale = deviation[varies]
        z = (x[:, varies] - mean[varies]) / scale
        prior_rows = max(1, z.shape[1] / 10) if prior_rows is None else prior_rows
        shift, correlation = _fit_standardized(z[~np.isnan(z).all(axis=1)], prior_rows)
        mean[varies] += shift * scale
        covariance[np.ix_(varies, varies)] = correlation * np.outer(scale, scale)
    return mean, covariance


def conditional_mean(x: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """A float64 copy of the matrix `x`, with each NaN replaced by its expectation given the row's known cells."""
    filled = np.array(x, np.float64)
    incomplete = np.flatnonzero(np.isnan(filled).any(axis=1))
    if not len(incomplete):
        return filled
    scale = np.sqrt(np.diagonal(covariance), dtype=np.float64)
    gaussian = Gaussian(np.zeros(len(mean)), covariance / np.outer(scale, scale))
    for rows in np.array_split(incomplete, math.ceil(len(incomplete) * len(mean) / _CHUNK_VALUES)):
        part = filled[rows]
        expected = gaussian.condition((part - mean) / scale).filled
        filled[rows] = np.where(np.isnan(part), mean + scale * expected, part)
    return filled


def column_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over its known cells: exact if it is constant, 0 if it is empty."""
    known = ~np.isnan(x)
    counts = np.maximum(known.sum(axis=0), 1)
    origin = np.nan_to_num(x[known.argmax(axis=0), np.arange(x.shape[1])])
    offsets = np.where(known, x - origin, 0)
    shift = offsets.sum(axis=0) / counts
    offsets = np.where(known, offsets - shift, 0)
    size = np.abs(offsets).max(axis=0)
    offsets /= np.where(size > 0, size, 1)  # So that the squares neither overflow nor vanish.
    return origin + shift, size * np.sqrt(np.einsum("ij,ij->j", offsets, offsets) / counts)


def _fit_standardized(z: np.ndarray, prior_rows: float) -> tuple[np.ndarray, np.ndarray]:
    n, width = z.shape
    empty = np.isnan(z).sum(axis=1)
    shrinkage = prior_rows / (n + prior_rows)

    def regularised(covariance: np.ndarray) -> np.ndarray:
        return (1 - shrinkage) * covariance + shrinkage * np.eye(width)

    zero_filled = np.nan_to_num(z)
    mean, covariance = np.zeros(width), zero_filled.T @ zero_filled / n
    np.fill_diagonal(covariance, 1)
    if not empty.any():
        return mean, regularised(covariance)

    # Incremental EM (Neal and Hinton, 1998): each step renews the sums of one block of rows.
    work = np.sum(np.minimum(empty, width - empty).astype(float) ** 3)
    count = min(math.ceil(work / _STEP_WORK), _MAX_STEPS // 3, n)
    blocks = np.array_split(np.random.default_rng(0).permutation(n), max(count, 1))
    sums = np.zeros((len(blocks), width))
    products = np.stack([covariance * len(rows) for rows in blocks])
    covariance = regularised(covariance)
    for step in range(_MAX_STEPS):
        block = step % len(blocks)
        rows, _, _, spread = Gaussian(mean, covariance).condition(z[blocks[block]], np.ones(len(blocks[block])))
        sums[block], products[block] = rows.sum(axis=0), rows.T @ rows + spread
        mean, before = sums.sum(axis=0) / n, covariance
        covariance = regularised(products.sum(axis=0) / n - np.outer(mean, mean))
        if np.abs(covariance - before).max() * len(blocks) < _TOLERANCE:
            break
    return mean, (covariance + covariance.T) / 2


class Conditioned(NamedTuple):
    """What a Gaussian says of rows, given their known cells."""

    filled: np.ndarray
    distances: np.ndarray  # The squared Mahalanobis distance of each row's known cells.
    log_determinants: np.ndarray  # Of the covariance of each row's known cells.
    spread: np.ndarray  # The weighted sum of the rows' conditional covariances.


class Gaussian:
    """A Gaussian whose columns are in like units."""

    def __init__(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        self.mean = mean
        self.covariance = covariance
        precision = np.linalg.inv(covariance)
        self._precision = (precision + precision.T) / 2
        self._log_determinant = np.linalg.slogdet(covariance)[1]

    def condition(self, x: np.ndarray, weights: np.ndarray | None = None) -> Conditioned:
        """Each row solves a system in its empty cells or in its known ones, whichever are fewer.

        `weights` are those of the rows in the spread. Without them it is zero, and costs nothing.
        """
        from sennit.unsup.preprocessing.cholesky import solve_blocks

        empty = np.isnan(x)
        rows = np.where(empty, 0, x - self.mean)
        weights = np.zeros(len(x)) if weights is None else weights
        is_sparse = 2 * empty.sum(axis=1) > empty.shape[1]
        sparse_rows = rows[is_sparse]

        slopes = rows @ self._precision
        solution, log_determinants, spread = solve_blocks(self._precision, slopes, empty & ~is_sparse[:, None], weights)
        rows -= solution
        distances = np.einsum("ij,ij->i", rows, slopes)
        log_determinants += self._log_determinant

        if len(sparse_rows):
            covariance, weights = self.covariance, weights[is_sparse]
            solution, log_determinants[is_sparse], inverses = solve_blocks(
                covariance, sparse_rows, ~empty[is_sparse], weights
            )
            rows[is_sparse] = solution @ covariance
            distances[is_sparse] = np.einsum("ij,ij->i", sparse_rows, solution)
            if weights.any():
                spread += weights.sum() * covariance - covariance @ inverses @ covariance
        rows += self.mean
        return Conditioned(rows, distances.clip(min=0), log_determinants, spread)
