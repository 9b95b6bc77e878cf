"""The largest scores of each row. On every path the lowest index wins a tie, and NaN counts as largest."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.cpu.bridge import kernel_operation
from sennit.cpu.threads import share_range

# Smaller groups would leave nearly as many scores to look at.
_LEAST_GROUP = 4
# Each pass over the keys finds this many bits of the least one that is kept.
_BITS_A_PASS = 2


def largest(scores: Array, offsets: Array | None, count: int) -> Array:
    """Where the `count` largest of each row of `scores + offsets` lie, `(rows, count)`.

    They are in no order, except that on a mesh equal scores come in the order of their places.
    """
    offsets = jnp.zeros(0, scores.dtype) if offsets is None else offsets.astype(scores.dtype)
    return _largest(*jax.lax.stop_gradient((scores, offsets)), count=count)


def largest_scores(x: Array, filters: Array, bias: Array | None, count: int) -> tuple[Array, Array]:
    """The places and the values of the `count` largest in each row of `x @ filters.T + bias`, with no derivative."""
    dtype = jnp.result_type(x, filters, *([] if bias is None else [bias]))
    arrays = x, filters, jnp.zeros(len(filters)) if bias is None else bias
    places, values = _largest_scores(*(jax.lax.stop_gradient(array).astype(dtype) for array in arrays), count=count)
    return places, values


def _largest_in_jax(scores: Array, offsets: Array, *, count: int) -> Array:
    if offsets.size:
        scores += offsets[None]
    ways = [functools.partial(way, count=count) for way in (_by_top_k, _by_groups)]
    is_symbolic = not (isinstance(scores.shape[1], int) and isinstance(count, int))  # As under `jax.export`.
    return ways[0](scores) if is_symbolic else jax.lax.platform_dependent(scores, cpu=ways[0], default=ways[1])


def _by_top_k(scores: Array, count: int) -> Array:
    # `top_k` goes by a NaN's sign, which means nothing.
    return jax.lax.top_k(jnp.where(jnp.isnan(scores), jnp.abs(scores), scores), count)[1]


@functools.partial(jax.jit, static_argnames="count")  # So that it is traced once for each shape.
def _by_groups(scores: Array, count: int) -> Array:
    """On a GPU, `top_k` would sort all the scores. The largest lie in the groups with the largest maxima."""
    rows, length = scores.shape
    size = 1 << round(math.log2(length / count) / 2) if count else 0
    if size < _LEAST_GROUP:
        return _by_counting(_keys(scores), count)
    lowest = -jnp.inf if jnp.issubdtype(scores.dtype, jnp.floating) else jnp.iinfo(scores.dtype).min
    grouped = jnp.pad(scores, ((0, 0), (0, -length % size)), constant_values=lowest)
    grouped = grouped.reshape(rows, -(-length // size), size)
    groups = _by_counting(_keys(grouped).max(2), count)
    candidates = jnp.take_along_axis(grouped, groups[:, :, None], 1, mode="promise_in_bounds")
    places = _by_counting(_keys(candidates).reshape(rows, count * size), count)
    return jnp.take_along_axis(groups, places // size, 1) * size + places % size


def _keys(scores: Array) -> Array:
    """Unsigned integers in the order of the scores, with NaN last."""
    unsigned = np.dtype(f"u{scores.dtype.itemsize}")
    if scores.dtype.kind in "ub":
        return scores.astype(unsigned)
    bits, sign = jax.lax.bitcast_convert_type(scores, unsigned), unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if scores.dtype.kind == "i":
        return bits ^ sign
    return jnp.where(jnp.isnan(scores), ~unsigned.type(0), jnp.where(bits < sign, bits | sign, ~bits))


def _by_counting(keys: Array, count: int) -> Array:
    """Where the `count` largest keys of each row lie, in rising order."""
    digits = np.arange(1, 1 << _BITS_A_PASS, dtype=keys.dtype)
    passes = 8 * keys.dtype.itemsize // _BITS_A_PASS

    def refine(number: Array, least: Array) -> Array:
        shift = jnp.asarray((passes - 1 - number) * _BITS_A_PASS).astype(keys.dtype)
        reaching = [(keys >= least + (digit << shift)).sum(1, keepdims=True, dtype=jnp.int32) for digit in digits]
        return least + (sum((many >= count).astype(keys.dtype) for many in reaching) << shift)

    least = jax.lax.fori_loop(0, passes, refine, jnp.zeros_like(keys[:, :1]))
    above, equal = (jnp.cumsum(flags, 1, jnp.int32) for flags in (keys > least, keys == least))
    kept = above + jnp.minimum(equal, count - above[:, -1:])
    return jax.vmap(functools.partial(jnp.searchsorted, v=jnp.arange(1, count + 1, dtype=jnp.int32)))(kept)


def _largest_scores_in_jax(x: Array, filters: Array, bias: Array, *, count: int) -> list[Array]:
    scores = x @ filters.T + bias[None]
    places = _largest_in_jax(scores, bias[:0], count=count)
    return [places, jnp.take_along_axis(scores, places, 1)]


def _largest_in_numba(places: np.ndarray, scores: np.ndarray, offsets: np.ndarray) -> None:
    from sennit.unsup.solvers.cpu_kernels.largest import find_largest

    share_range(functools.partial(find_largest, scores, offsets, places), len(places), scores.size)


def _largest_scores_in_numba(results: list[np.ndarray], x: np.ndarray, filters: np.ndarray, bias: np.ndarray) -> None:
    from sennit.unsup.solvers.cpu_kernels.largest import find_largest_scores
    from sennit.unsup.solvers.cpu_kernels.screening import screen, screening_pays

    places, values = results
    if not (screening_pays(x, filters, places.shape[1]) and screen(x, filters, bias, places, values)):
        work = functools.partial(find_largest_scores, x, filters, bias, places, values)
        share_range(work, len(x), len(x) * filters.size // 16)


_largest = kernel_operation("largest", _largest_in_jax, _largest_in_numba)
_largest_scores = kernel_operation(
    "largest_scores", _largest_scores_in_jax, _largest_scores_in_numba, stands_for="dot_general", has_many_results=True
)
