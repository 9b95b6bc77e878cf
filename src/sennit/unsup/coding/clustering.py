"""k-means by Lloyd's iteration over chunks, and its topographic form."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State, Variable
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.layers.weights import checked_weight
from sennit.unsup.preprocessing.moments import Data, finite_floats, require_visible_spread, sample_chunks
from sennit.unsup.preprocessing.samples import as_samples, batch_shape, flat_samples, require_real
from sennit.unsup.preprocessing.whitening import as_state

# k-means++ chooses among this many samples for each centre, or this many in all if that is more.
_CANDIDATES_PER_CENTER = 10
_FEWEST_CANDIDATES = 4096


class KMeans(Module):
    """The layer that gives the index of each sample's nearest centre. `kmeans` and `topographic_kmeans` fit one.

    Args:
        centers: A `State` of shape `(k, features)`.
        counts: A `State` of shape `(k,)`: how many training samples lie nearest to each centre.
        grid: The shape of the grid on which topographic centres lie, row by row; otherwise None.
    """

    def __init__(self, centers: Variable, counts: Variable, grid: Sequence[int] | None = None) -> None:
        self.centers = checked_weight("KMeans", centers, (2,), "centers")
        self.counts = checked_weight("KMeans", counts, (1,), "counts")
        self.grid = None if grid is None else tuple(map(int, grid))
        fits_grid = not self.grid or math.prod(self.grid) == len(centers)
        if len(counts) != len(centers) or not fits_grid:
            raise ValueError(f"KMeans: {len(centers)} centres do not fit {len(counts)} counts and the grid {grid}.")

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Label a batch `(n, ...)`, or one vector.

        Returns:
            The integers argminⱼ ‖x − cⱼ‖, of shape `(n,)` or `()`. A sample that holds NaN or infinity gets −1.
        """
        x = on_device_of(as_samples("KMeans", x), self.centers)
        require_real("The input of KMeans", x)
        rows = flat_samples("KMeans", x, self.centers.shape[1])
        return _nearest(rows, self.centers.value, self.counts.value).reshape(batch_shape(x))


@jax.jit
def _nearest(rows: jax.Array, centers: jax.Array, counts: jax.Array) -> jax.Array:
    # Far from the origin the two terms of the score would cancel, so measure from where most samples lie.
    origin = centers[counts.argmax()][None]
    rows = rows - origin
    centers = centers - origin
    # Scores in this unit have the size of the data and not of its square, which could overflow or vanish.
    unit = jnp.abs(centers).max()
    directions = centers / jnp.where(unit > 0, unit, 1)
    scores = jnp.matmul(rows, directions.T, precision="highest") - 0.5 * jnp.sum(centers * directions, axis=1)[None]
    return jnp.where(jnp.isfinite(rows).all(axis=1), scores.argmax(axis=1), -1)


Callback: TypeAlias = Callable[[int, KMeans, float], bool | None]


def kmeans(
    data: Data,
    k: int,
    *,
    iterations: int = 100,
    seed: int | np.random.Generator = 0,
    init: ArrayInput | None = None,
    callback: Callback | None = None,
) -> KMeans:
    """Fit `k` centres by Lloyd's iteration, which lowers the mean over the samples of

        minⱼ ½‖x − cⱼ‖²

    Each iteration moves every centre to the mean of the samples nearest to it. An empty cluster stays where it is.

    Args:
        data: An array `(n, ...)`, anything with `len` and slices, or a list of such chunks. Each iteration reads it
            once, a chunk at a time, so an iterator will not do.
        k: The number of centres.
        iterations: The most iterations to run. The fit ends sooner if the centres stop moving.
        seed: A number or a generator, for choosing the first centres by k-means++ on a random subset.
        init: The first centres, `(k, ...)`, in place of that choice.
        callback: `callback(iteration, model, loss)` runs after each iteration, counted from 1, with the mean above.
            It stops the fit by returning True.

    Returns:
        A `KMeans` layer.

    Example:
        >>> model = kmeans([[0.0], [2.0], [10.0], [12.0]], 2)
        >>> sorted(model.centers.ravel().tolist())
        [1.0, 11.0]
    """
    require_sizes("kmeans", k=k, iterations=iterations)
    centers = _first_centers(data, k, seed, init)
    return _lloyd(data, centers, None, np.zeros(iterations), callback)


def topographic_kmeans(
    data: Data,
    grid: int | Sequence[int],
    *,
    radius: float = 0.5,
    iterations: int = 40,
    seed: int | np.random.Generator = 0,
    init: ArrayInput | None = None,
    callback: Callback | None = None,
) -> KMeans:
    """`kmeans` with a centre at each point of a grid, so that neighbours on the grid come to be alike.

    Each sample is averaged into its nearest centre, and with the weight exp(−d² / 2r²) into the centres d grid steps
    from that one. Over the first half of the iterations r shrinks from half the longest side to `radius`.

    Args:
        data: As for `kmeans`.
        grid: The grid's shape, such as `(8, 8)`.
        radius: The final r, in grid steps.
        iterations: The most iterations to run.
        seed: As for `kmeans`.
        init: The first centres, row by row. With these, r is `radius` throughout.
        callback: As for `kmeans`.

    Returns:
        A `KMeans` layer whose centres lie row by row on its `grid`.
    """
    shape = tuple(np.atleast_1d(grid).tolist())
    sides = {f"grid[{axis}]": side for axis, side in enumerate(shape)}
    require_sizes("topographic_kmeans", iterations=iterations, **sides)
    if not 0 <= radius < math.inf:
        raise ValueError(f"topographic_kmeans: radius must be zero or positive, got {radius}.")

    radii = np.full(iterations, float(radius))
    if init is None:
        widest = max(max(shape) / 2, radius)
        remaining = np.linspace(1, 0, iterations // 2, endpoint=False)
        radii[: len(remaining)] += (widest - radius) * remaining**2
    centers = _first_centers(data, math.prod(shape), seed, init)
    return _lloyd(data, centers, shape, radii, callback)


class _Clusters(NamedTuple):
    """What one pass finds about the samples nearest to each centre."""

    sums: np.ndarray
    counts: np.ndarray
    loss: float


def _lloyd(
    data: Data, centers: np.ndarray, grid: tuple[int, ...] | None, radii: np.ndarray, callback: Callback | None
) -> KMeans:
    """One iteration for each of `radii`. With a radius of zero, nothing is shared between neighbours."""

    def model() -> KMeans:
        return KMeans(as_state(centers), State(clusters.counts.astype(int)), grid)

    shape = grid or (len(centers),)
    clusters = _assign(data, centers)
    for iteration, radius in enumerate(radii, 1):
        sums = _blurred(clusters.sums, shape, radius)
        weights = _blurred(clusters.counts, shape, radius)
        moved = np.divide(sums, weights, out=centers.copy(), where=weights > 0)
        if radius == radii[-1] and np.array_equal(moved, centers):
            break
        centers = moved
        clusters = _assign(data, centers)
        if callback is not None and callback(iteration, model(), clusters.loss):
            break
    require_visible_spread(centers[0], (centers - centers[0]).var(axis=0))
    return model()


def _blurred(values: np.ndarray, grid: tuple[int, ...], radius: float) -> np.ndarray:
    """Each centre's values shared out among its neighbours on the grid, as `(k, values)`."""
    from scipy.ndimage import gaussian_filter

    on_grid = values.reshape(*grid, -1)
    return gaussian_filter(on_grid, radius, mode="constant", axes=range(len(grid))).reshape(len(values), -1)


def _assign(data: Data, centers: np.ndarray) -> _Clusters:
    from scipy.sparse import csr_array
    from sklearn.metrics import pairwise_distances_argmin_min

    sums = np.zeros_like(centers)
    counts = np.zeros(len(centers))
    loss = 0.0
    origin = np.median(centers, axis=0)
    for rows in _rows(data):
        if rows.shape[1] != centers.shape[1]:
            raise ValueError(f"The centres have {centers.shape[1]} features, but the data has {rows.shape[1]}.")
        nearest, distances = pairwise_distances_argmin_min(rows - origin, centers - origin)
        membership = csr_array((np.ones(len(rows)), (nearest, np.arange(len(rows)))), (len(centers), len(rows)))
        sums += membership @ rows
        counts += membership.sum(axis=1)
        loss += 0.5 * distances @ distances
    if not counts.any():
        raise ValueError("The data has no samples.")
    return _Clusters(sums, counts, float(loss / counts.sum()))


def _first_centers(data: Data, k: int, seed: int | np.random.Generator, init: ArrayInput | None) -> np.ndarray:
    from sklearn.cluster import kmeans_plusplus

    if init is not None:
        centers = finite_floats("init", init)
        if centers.ndim < 2 or len(centers) != k:
            raise ValueError(f"init must have shape ({k}, features), got {centers.shape}.")
        return centers.reshape(k, -1)

    rng = np.random.default_rng(seed)
    candidates = _random_subset(data, max(_CANDIDATES_PER_CENTER * k, _FEWEST_CANDIDATES), rng)
    if len(candidates) < k:
        raise ValueError(f"{k} centres need at least as many samples, and the data has {len(candidates)}.")
    _, chosen = kmeans_plusplus(candidates - candidates[0], k, random_state=int(rng.integers(2**31)))
    return candidates[chosen]


def _random_subset(data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
    """The samples that draw the smallest random keys are a uniform subset, however the data is sorted or cut up."""
    keys = np.empty(0)
    subset = np.empty(0)
    for rows in _rows(data):
        keys = np.concatenate([keys, rng.random(len(rows))])
        pool = np.concatenate([subset, rows]) if len(subset) else rows
        smallest = np.argsort(keys)[:count]
        keys = keys[smallest]
        subset = pool[smallest]
    return subset


def _rows(data: Data) -> Iterator[np.ndarray]:
    if isinstance(data, Iterator):
        raise TypeError("k-means reads its data many times, and an iterator runs out. Pass an array or a list.")
    return (chunk.reshape(len(chunk), -1) for chunk in sample_chunks(data))
