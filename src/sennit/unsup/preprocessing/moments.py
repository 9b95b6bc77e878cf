"""Means, covariances and natural units of data that need not fit in memory."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import X64_SWITCH
from sennit.core.types import ArrayInput
from sennit.unsup.preprocessing.samples import require_real, require_unmasked

CHUNK_VALUES = 2**21
# A row is an outlier if it lies this many times as far from the middle of the data as nine rows in ten do.
_OUTLYING = 10
_ROWS_TO_FIND_THE_MIDDLE = 2048


class Sliceable(Protocol):
    """Samples that can be read a stretch at a time, such as a memory map or an HDF5 dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> ArrayInput: ...


Data: TypeAlias = ArrayInput | Sliceable | Iterable[ArrayInput]
"""Samples `(n, ...)`: an array, anything with `len` and slices, or an iterable of such chunks."""


class Moments(NamedTuple):
    """What one pass over the data finds."""

    samples: int
    mean: np.ndarray  # Shaped like one sample.
    scatter: np.ndarray  # Summed products of deviations, over flattened features.


def sample_chunks(data: Data) -> Iterator[np.ndarray]:
    """The data as finite float64 chunks `(n, ...)` of a bounded size. They may be views, and must not be changed."""
    shape = None
    for part in filter(len, _parts(data)):
        part_shape = _sample_shape(part)
        shape = shape or part_shape
        if part_shape != shape:
            raise ValueError(f"One chunk has samples of shape {shape}, and another of shape {part_shape}.")
        step = max(CHUNK_VALUES // math.prod(shape), 1)
        for start in range(0, len(part), step):
            yield finite_floats("The data", part[start : start + step])


def finite_floats(name: str, values: ArrayInput) -> np.ndarray:
    """`values` in float64, or an error if they are masked, complex or not finite."""
    require_unmasked(name, values)
    array = np.asarray(values)
    require_real(name, array)
    array = array.astype(np.float64, copy=False)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    return array


def moments(data: Data, *, diagonal: bool = False) -> Moments:
    """The mean and the scatter matrix, in one pass. With `diagonal`, only the diagonal of that matrix."""

    def products(rows: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", rows, rows) if diagonal else rows.T @ rows

    chunks = sample_chunks(data)
    first = next(chunks, None)
    if first is None:
        raise _too_few(0)

    # Measured from the first sample, a large mean costs no digits and constant data gives exact zeros.
    origin = first[0].copy()
    count = 0
    mean = np.zeros(origin.size)
    scatter = products(mean[None])
    for chunk in itertools.chain([first], chunks):
        rows = (chunk - origin).reshape(len(chunk), -1)
        chunk_mean = rows.mean(axis=0)
        rows -= chunk_mean
        # The scatter of a union is that within its parts plus that between their means.
        shift = chunk_mean - mean
        share = len(rows) / (count + len(rows))
        scatter += products(rows)
        scatter += products(shift[None] * math.sqrt(count * share))
        mean += share * shift
        count += len(rows)
    if count < 2:
        raise _too_few(count)
    return Moments(count, origin + mean.reshape(origin.shape), scatter)


def require_visible_spread(mean: np.ndarray, variances: np.ndarray) -> None:
    """Fitting is done in float64, but its result meets the samples only after JAX has rounded them."""
    limits = np.finfo(jnp.result_type(float))
    offset = np.linalg.norm(mean.ravel()[variances > 0])
    spread = math.sqrt(variances.sum())
    if offset * float(limits.eps) > spread / 2:
        raise ValueError(
            f"The samples lie {offset:.3g} from the origin but only {spread:.3g} from their mean, so {limits.dtype} "
            f"can hardly tell them apart. Subtract the mean first, or {X64_SWITCH}."
        )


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


def _parts(data: Any) -> Iterable[Sliceable]:
    if isinstance(data, list | tuple):
        is_list_of_chunks = len(data) > 0 and np.ndim(data[0]) >= 2
        return data if is_list_of_chunks else [data]
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return [data]
    return data


def _sample_shape(part: Sliceable) -> tuple[int, ...]:
    shape = np.asarray(part[:1]).shape[1:]
    if not shape or 0 in shape:
        raise ValueError(f"Data must have shape (n, features) or (n, h, w, c), but a sample has {shape}.")
    return shape


def _too_few(count: int) -> ValueError:
    return ValueError(f"A variance needs at least two samples, and the data has {count}.")
