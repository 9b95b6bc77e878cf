"""Small problems, and their explicit matrices in float64."""

import numpy as np
from sklearn.linear_model import Lasso


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def flat(array):
    return np.asarray(array, float).reshape(len(array), -1)


def filter_matrix(boundary, x, filters):
    """A row for each entry of a code: what it adds to a flattened sample."""
    lengths, size = x.shape[1:-1], filters.shape[:-2]
    placed = np.zeros((filters.shape[-1], *x.shape[1:]))
    placed[:, *map(slice, size)] = np.moveaxis(filters, -1, 0)
    corners = np.ndindex(lengths if boundary == "circular" else tuple(np.subtract(lengths, size) + 1))
    axes = tuple(range(1, x.ndim - 1))
    return np.array([np.roll(placed, corner, axes) for corner in corners]).reshape(-1, x[0].size)


def reference(x, rows, lam, **options):
    fit = Lasso(lam / rows.shape[1], fit_intercept=False, tol=1e-13, max_iter=2_000_000, **options)
    return fit.fit(np.asarray(rows, float).T, flat(x).T).coef_
