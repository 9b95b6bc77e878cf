"""A Gaussian fitted to a matrix with empty cells (NaN), and the values that it expects in those cells."""

import math
from collections.abc import Iterator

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
    correlation = covariance / np.outer(scale, scale)
    precision = np.linalg.inv(correlation)
    for rows in np.array_split(incomplete, math.ceil(len(incomplete) * len(mean) / _CHUNK_VALUES)):
        part = filled[rows]
        expected, _ = _condition((part - mean) / scale, correlation, precision, with_spread=False)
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
        rows, spread = _condition(z[blocks[block]] - mean, covariance, np.linalg.inv(covariance), with_spread=True)
        rows += mean
        sums[block], products[block] = rows.sum(axis=0), rows.T @ rows + spread
        mean, before = sums.sum(axis=0) / n, covariance
        covariance = regularised(products.sum(axis=0) / n - np.outer(mean, mean))
        if np.abs(covariance - before).max() * len(blocks) < _TOLERANCE:
            break
    return mean, (covariance + covariance.T) / 2


def _condition(
    centred: np.ndarray, covariance: np.ndarray, precision: np.ndarray, *, with_spread: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The rows with their expectations filled in and, if asked for, the sum of their conditional covariances.

    Each row solves a system in its empty cells or in its known ones, whichever are fewer.
    """
    empty = np.isnan(centred)
    filled = np.where(empty, 0, centred)
    is_sparse = 2 * empty.sum(axis=1) > empty.shape[1]
    spread = np.zeros_like(covariance)
    if not is_sparse.all():
        rows = filled[~is_sparse]
        solution, spread = _solve_blocks(precision, rows @ precision, empty[~is_sparse], with_spread)
        filled[~is_sparse] = rows - solution
    if is_sparse.any():
        solution, inverses = _solve_blocks(covariance, filled[is_sparse], ~empty[is_sparse], with_spread)
        filled[is_sparse] = solution @ covariance
        if with_spread:
            spread += is_sparse.sum() * covariance - covariance @ inverses @ covariance
    return filled, spread


def _solve_blocks(
    matrix: np.ndarray, targets: np.ndarray, chosen: np.ndarray, with_inverses: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, solve in the block of `matrix` at its `chosen` columns. Also the sum of the blocks' inverses."""
    solutions, inverses = np.zeros_like(targets), np.zeros(matrix.size)
    for rows, columns in _by_count(chosen):
        places = columns[:, :, None] * len(matrix) + columns[:, None, :]
        blocks, right = matrix.ravel()[places], targets[rows, columns][..., None]
        if with_inverses:
            blocks = np.linalg.inv(blocks)
            np.add.at(inverses, places.ravel(), blocks.ravel())
        solutions[rows, columns] = (blocks @ right if with_inverses else np.linalg.solve(blocks, right))[..., 0]
    return solutions, inverses.reshape(matrix.shape)


def _by_count(chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows `(n, 1)` that have equally many chosen columns, and those columns `(n, count)`, in bounded chunks."""
    counts = chosen.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        step = max(_CHUNK_VALUES // int(count) ** 2, 1)
        for start in range(0, len(alike), step):
            rows = alike[start : start + step]
            yield rows[:, None], np.nonzero(chosen[rows])[1].reshape(len(rows), count)
