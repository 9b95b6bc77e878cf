"""Means and covariances of data that need not fit in memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

CHUNK_VALUES = 2**21


class Moments(NamedTuple):
    samples: int
    mean: np.ndarray  # Shaped like one sample.
    scatter: np.ndarray  # Summed products of deviations, over flattened features.


def sample_chunks(data: Any) -> Iterator[np.ndarray]:
    """Finite float64 chunks `(n, ...)` of an array, of anything with `len` and slices, or of an iterable of chunks."""
    if isinstance(data, list | tuple):
        parts = data if data and np.ndim(data[0]) >= 2 else [data]
    else:
        parts = [data] if hasattr(data, "__len__") and hasattr(data, "__getitem__") else data
    shape = None
    for part in filter(len, parts):
        first = np.asarray(part[:1])
        if first.ndim < 2 or not first.size:
            raise ValueError(f"Data must have shape (n, features) or (n, h, w, c), but a sample has {first.shape[1:]}.")
        if first.dtype.kind == "c":
            raise TypeError(f"Data must be real, not {first.dtype}.")
        shape = shape or first.shape[1:]
        if first.shape[1:] != shape:
            raise ValueError(f"One chunk has samples of shape {shape}, and another of shape {first.shape[1:]}.")
        step = max(CHUNK_VALUES // math.prod(shape), 1)
        for start in range(0, len(part), step):
            chunk = np.asarray(part[start : start + step], np.float64)
            if not np.isfinite(chunk).all():
                raise ValueError("The data holds NaN or infinity.")
            yield chunk


def moments(data: Any, *, diagonal: bool = False) -> Moments:
    """One pass over `data`. With `diagonal`, `scatter` is only the diagonal of that matrix."""

    def products(rows: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", rows, rows) if diagonal else rows.T @ rows

    count = 0
    for chunk in sample_chunks(data):
        if not count:
            # Measured from the first sample, a large mean costs no digits and constant data gives exact zeros.
            origin, mean = chunk[0].copy(), np.zeros(chunk[0].size)
            scatter = np.zeros(mean.shape if diagonal else mean.shape * 2)
        rows = (chunk - origin).reshape(len(chunk), -1)
        center = rows.mean(axis=0)
        rows -= center
        shift, share = center - mean, len(rows) / (count + len(rows))
        scatter += products(rows)
        scatter += products(shift[None] * math.sqrt(count * share))
        mean += share * shift
        count += len(rows)
    if count < 2:
        raise ValueError(f"A variance needs at least two samples, and the data has {count}.")
    return Moments(count, origin + mean.reshape(origin.shape), scatter)
