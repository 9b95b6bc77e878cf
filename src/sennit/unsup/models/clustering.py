"""k-means by Lloyd's iteration over chunks, and its topographic form."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State, Variable
from sennit.devices.placement import on_device_of
from sennit.layers.weights import checked_weight
from sennit.unsup.preprocessing.moments import sample_chunks
from sennit.unsup.preprocessing.whitening import flat_samples

# Called after each iteration with its number, the model and the mean of ½‖x − centre‖². True stops the fit.
Callback = Callable[[int, "KMeans", float], bool | None]


class KMeans(Module):
    """Gives the index of each sample's nearest centre. `kmeans` and `topographic_kmeans` fit one.

    `centers` is `(k, features)`, and `counts` says how many training samples lie nearest to each. Topographic
    centres lie row by row on `grid`, which is otherwise None.
    """

    def __init__(self, centers: Variable, counts: Variable, grid: Sequence[int] | None = None) -> None:
        self.centers = checked_weight("KMeans", centers, (2,), "centers")
        self.counts = checked_weight("KMeans", counts, (1,), "counts")
        self.grid = None if grid is None else tuple(map(int, grid))
        if len(counts) != len(centers) or math.prod(self.grid or counts.shape) != len(centers):
            raise ValueError(f"KMeans: {len(centers)} centres do not fit {len(counts)} counts and the grid {grid}.")

    def __call__(self, x: Any) -> jax.Array:
        x = on_device_of(x, self.centers)
        centers = self.centers.value
        # Far from the origin, the two terms of the score would cancel.
        origin = centers.mean(axis=0, keepdims=True)
        rows, centers = flat_samples("KMeans", x, centers.shape[1]) - origin, centers - origin
        scores = jnp.matmul(rows, centers.T, precision="highest") - 0.5 * jnp.sum(centers**2, axis=1)[None]
        return scores.argmax(axis=1) if x.ndim > 1 else scores.argmax()


def kmeans(
    data: Any,
    k: int,
    *,
    iterations: int = 100,
    seed: int | np.random.Generator = 0,
    init: Any = None,
    callback: Callback | None = None,
) -> KMeans:
    """Fit `k` centres, until they stop moving or for `iterations` passes. An empty cluster stays where it is.

    `data` is an array `(n, ...)`, anything with `len` and slices, or a list of chunks. The centres start at
    `init`, or else by k-means++ on a random subset. `callback(iteration, model, loss)` runs after each
    iteration, with the mean of ½‖x − centre‖², and stops the fit by returning True.

    >>> model = kmeans([[0.0], [2.0], [10.0], [12.0]], 2)
    >>> sorted(model.centers.ravel().tolist())
    [1.0, 11.0]
    """
    require_sizes("kmeans", k=k, iterations=iterations)
    return _lloyd(data, _start(data, k, seed, init), None, np.zeros(iterations), callback)


def topographic_kmeans(
    data: Any,
    grid: int | Sequence[int],
    *,
    radius: float = 0.5,
    iterations: int = 40,
    seed: int | np.random.Generator = 0,
    init: Any = None,
    callback: Callback | None = None,
) -> KMeans:
    """`kmeans` with a centre at each point of `grid`, such as `(8, 8)`, so that neighbours come to be alike.

    Each sample is also averaged into its winner's neighbours, with Gaussian weights. Their deviation, in grid
    steps, shrinks from half the longest side to `radius` over the first half of the iterations; with `init`
    it is `radius` throughout.
    """
    grid = tuple(np.atleast_1d(grid).tolist())
    require_sizes("topographic_kmeans", iterations=iterations, **{f"grid[{i}]": side for i, side in enumerate(grid)})
    if not 0 <= radius < math.inf:
        raise ValueError(f"topographic_kmeans: radius must be zero or positive, got {radius}.")
    widest = max(*(side / 2 for side in grid), radius) if init is None else radius
    radii = np.full(iterations, float(radius))
    radii[: iterations // 2] += (widest - radius) * np.linspace(1, 0, iterations // 2, endpoint=False) ** 2
    return _lloyd(data, _start(data, math.prod(grid), seed, init), grid, radii, callback)


def _rows(data: Any) -> Iterator[np.ndarray]:
    if isinstance(data, Iterator):
        raise TypeError("k-means reads its data many times, and an iterator runs out. Pass an array or a list.")
    return (chunk.reshape(len(chunk), -1) for chunk in sample_chunks(data))


def _start(data: Any, k: int, seed: int | np.random.Generator, init: Any) -> np.ndarray:
    from sklearn.cluster import kmeans_plusplus

    if init is not None:
        centers = np.array(init, float)
        if centers.ndim < 2 or len(centers) != k:
            raise ValueError(f"init must have shape ({k}, features), got {centers.shape}.")
        return centers.reshape(k, -1)
    # The samples with the smallest random keys are a uniform subset, however the data is sorted or cut up.
    rng = np.random.default_rng(seed)
    keys, subset = np.empty(0), np.empty(0)
    for rows in _rows(data):
        keys = np.concatenate([keys, rng.random(len(rows))])
        best = np.argsort(keys)[: max(10 * k, 4096)]
        keys, subset = keys[best], (np.concatenate([subset, rows]) if len(subset) else rows)[best]
    if len(subset) < k:
        raise ValueError(f"{k} centres need at least as many samples, and the data has {len(subset)}.")
    _, chosen = kmeans_plusplus(subset - subset[0], k, random_state=int(rng.integers(2**31)))
    return subset[chosen]


def _lloyd(
    data: Any, centers: np.ndarray, grid: tuple[int, ...] | None, radii: np.ndarray, callback: Callback | None
) -> KMeans:
    from scipy.ndimage import gaussian_filter

    def spread(values: np.ndarray, radius: float) -> np.ndarray:
        shape = grid or (len(values),)
        spread = gaussian_filter(values.reshape(*shape, -1), radius, mode="constant", axes=range(len(shape)))
        return spread.reshape(len(values), -1)

    def model() -> KMeans:
        return KMeans(State(centers, full_precision=True), State(counts.astype(int)), grid)

    sums, counts, loss = _assign(data, centers)
    for iteration, radius in enumerate(radii, 1):
        weights, previous = spread(counts, radius), centers
        centers = np.divide(spread(sums, radius), weights, out=centers.copy(), where=weights > 0)
        if radius == radii[-1] and np.array_equal(centers, previous):
            break
        sums, counts, loss = _assign(data, centers)
        if callback is not None and callback(iteration, model(), loss):
            break
    return model()


def _assign(data: Any, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """One pass: the sum and the number of the samples nearest to each centre, and the mean loss."""
    from scipy.sparse import csr_array
    from sklearn.metrics import pairwise_distances_argmin_min

    sums, counts, loss = np.zeros_like(centers), np.zeros(len(centers)), 0.0
    origin = centers.mean(axis=0)
    for rows in _rows(data):
        if rows.shape[1] != centers.shape[1]:
            raise ValueError(f"The centres have {centers.shape[1]} features, but the data has {rows.shape[1]}.")
        nearest, distances = pairwise_distances_argmin_min(rows - origin, centers - origin)
        members = csr_array((np.ones(len(rows)), (nearest, np.arange(len(rows)))), (len(centers), len(rows)))
        sums += members @ rows
        counts += members.sum(axis=1)
        loss += 0.5 * distances @ distances
    if not counts.any():
        raise ValueError("The data has no samples.")
    return sums, counts, float(loss / counts.sum())
