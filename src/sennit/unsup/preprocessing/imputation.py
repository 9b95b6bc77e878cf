"""Filling the empty cells of an array or a data frame."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sennit.cpu.threads import one_blas_thread
from sennit.unsup.preprocessing.blending import blended_fill
from sennit.unsup.preprocessing.gaussian import column_moments

_log = logging.getLogger("sennit")

# A wider table is filled in blocks of columns, each with a summary of the others.
_MOST_COLUMNS, _SUMMARY_COLUMNS = 500, 32
_GROSS, _ROWS_FOR_OUTLIERS = 100, 20


def impute(x: Any, *, return_error: bool = False, seed: int = 0) -> Any:
    """Fill the empty cells of a table from the known cells of their rows, and leave every other cell as it is.

    The estimate is a blend of regularised Gaussians, mixtures of Student's t distributions and nearest neighbours.
    Their settings and weights are chosen on known cells that are hidden from them. Scaling or shifting a column does
    the same to its filled cells. A cell is kept but not learned from if its distance from its column's median is over
    100 times the 99th percentile of those distances, or the 80th if no other value is so far, as with a code like -999.

    Args:
        x: A matrix `(rows, columns)` or a pandas data frame. NaN, pandas's NA and masked entries are empty. A frame's
            columns that are not numbers, such as text, dates and booleans, are neither used nor filled. Cells of an
            integer type are filled with whole numbers.
        return_error: Also return the root-mean-square error on the hidden cells, in their columns' standard
            deviations. The column's mean would score about 1. It is NaN if there was nothing to estimate, or too few
            cells to hide any. Without this argument it is logged, at level INFO.
        seed: Chooses the hidden cells.

    Returns:
        A new array or data frame with the types of `x`, or with `return_error` the pair of it and the error.

    Raises:
        ValueError: If a column has no known cell, or holds an infinity.

    Example:
        >>> x = np.arange(20.0)[:, None] * [1, 10]
        >>> x[7, 1] = np.nan
        >>> sn.unsup.impute(x)[7].round().tolist()
        [7.0, 70.0]
    """
    rng = np.random.default_rng(seed)
    filled, error = _impute_frame(x, rng) if hasattr(x, "iloc") else _impute_array(x, rng)
    if return_error:
        return filled, error
    if not math.isnan(error):
        _log.info("impute: the error on known cells that were hidden is %.2g standard deviations.", error)
    return filled


def _impute_array(x: Any, rng: np.random.Generator) -> tuple[Any, float]:
    if hasattr(x, "toarray"):
        raise TypeError("impute needs a dense matrix with NaN in its empty cells, not a sparse one.")
    masked = np.ma.array(x)
    _require_matrix(masked.shape)
    if not np.can_cast(masked.dtype, np.longdouble) and masked.dtype != object:
        raise TypeError(f"impute needs real numbers, not {masked.dtype}. Pass a table with text as a data frame.")
    values = np.ma.filled(masked.astype(np.float64), np.nan)
    empty = np.isnan(values)
    estimates, error = _estimate(values, range(values.shape[1]), rng)
    result = np.array(masked.data, np.float64 if masked.dtype == object else None)
    result[empty] = _storable(estimates[empty], result.dtype)
    return jax.device_put(result, x.sharding) if isinstance(x, jax.Array) else result, error


def _impute_frame(frame: Any, rng: np.random.Generator) -> tuple[Any, float]:
    _require_matrix(frame.shape)
    result = frame.copy()
    numeric = [place for place, dtype in enumerate(frame.dtypes) if dtype.kind in "iuf"]
    if not numeric:
        raise ValueError("impute: no column of the data frame has a numeric type. Convert them with pd.to_numeric.")
    values = frame.iloc[:, numeric].to_numpy(np.float64, na_value=np.nan)
    estimates, error = _estimate(values, frame.columns[numeric].tolist(), rng)
    for place, column, empty in zip(numeric, estimates.T, np.isnan(values).T):
        if empty.any():
            cells = frame.iloc[:, place].array.copy()
            cells[empty] = _storable(column[empty], np.dtype(getattr(cells.dtype, "numpy_dtype", np.float64)))
            result.isetitem(place, cells)
    return result, error


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"impute needs a table of shape (rows, columns), got shape {shape}.")


def _storable(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        return values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return values > 0.5 if dtype.kind == "b" else values.astype(dtype)


def _estimate(x: np.ndarray, names: Sequence[object], rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """A float64 matrix whose entries at the empty cells of `x` are their estimates, and the hidden cells' error."""
    empty = np.isnan(x)
    if not empty.any():
        return x, math.nan
    for fault, columns in {
        "has no known cell": empty.all(axis=0),
        "holds an infinity": np.isinf(x).any(axis=0),
    }.items():
        if columns.any():
            raise ValueError(f"impute: column {names[columns.argmax()]!r} {fault}. Mend it, or leave it out.")

    x = _without_gross_outliers(x)
    mean, deviation = column_moments(x)
    estimates = np.tile(mean, (len(x), 1))
    varying = np.flatnonzero(deviation)
    # Rounding hides the last digits, in which a table in other units would differ.
    z = ((x[:, varying] - mean[varying]) / deviation[varying]).astype(np.float32).astype(np.float64)
    squares, cells = 0.0, 0
    for block in np.array_split(np.arange(len(varying)), math.ceil(len(varying) / _MOST_COLUMNS) or 1):
        columns = varying[block]
        if gaps := empty[:, columns].sum():
            with one_blas_thread():
                filled, error = blended_fill(_with_summary(z, block), rng)
            estimates[:, columns] += deviation[columns] * filled[:, : len(block)]
            squares, cells = squares + gaps * error**2, cells + gaps
    return estimates.clip(*_bounds(x)), math.sqrt(squares / cells) if cells else math.nan


def _without_gross_outliers(x: np.ndarray) -> np.ndarray:
    """A mistyped cell would set its column's units, and spoil every estimate in it."""
    distances = np.abs(x - np.nanmedian(x, axis=0))
    limits = _GROSS * np.nanquantile(distances, [0.8, 0.99], axis=0, method="lower")
    can_tell = (limits > 0) & (np.sum(~np.isnan(x), axis=0) >= _ROWS_FOR_OUTLIERS)
    is_far, is_gross = can_tell[:, None] & (distances > limits[:, None])
    # A code such as -999 may be in many cells. A long tail, or a second cluster, would have several values.
    is_code = x.min(axis=0, where=is_far, initial=np.inf) == x.max(axis=0, where=is_far, initial=-np.inf)
    return np.where(is_gross | (is_far & is_code), np.nan, x)


def _with_summary(z: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Some columns of a wide table, and then the principal components of the others."""
    if len(block) == z.shape[1]:
        return z
    from sklearn.utils.extmath import randomized_svd

    others = np.nan_to_num(np.delete(z, block, axis=1))
    scores = randomized_svd(others, min(_SUMMARY_COLUMNS, len(z) // 2), n_iter=3, random_state=0)[0]
    return np.concatenate([z[:, block], scores * math.sqrt(len(z))], axis=1)


def _bounds(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A least or greatest value that recurs in its column is a limit, as 0 is for counts."""
    least, greatest = np.nanmin(x, axis=0), np.nanmax(x, axis=0)
    return (
        np.where(np.sum(x == least, axis=0) > 2, least, -np.inf),
        np.where(np.sum(x == greatest, axis=0) > 2, greatest, np.inf),
    )
