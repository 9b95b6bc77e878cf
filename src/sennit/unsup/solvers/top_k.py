"""The largest scores of each row. On every path the lowest index wins a tie, and NaN counts as largest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.cpu.bridge import kernel_operation
from sennit.cpu.threads import share_range


def largest(scores: Array, offsets: Array | None, count: int) -> Array:
    """Where the `count` largest of each row of `scores + offsets` lie, `(rows, count)`, in no order."""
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
    # `top_k` goes by a NaN's sign, which means nothing.
    return jax.lax.top_k(jnp.where(jnp.isnan(scores), jnp.abs(scores), scores), count)[1]


def _largest_scores_in_jax(x: Array, filters: Array, bias: Array, *, count: int) -> list[Array]:
    scores = x @ filters.T + bias[None]
    places = _largest_in_jax(scores, bias[:0], count=count)
    return [places, jnp.take_along_axis(scores, places, 1)]


def _largest_in_numba(places: np.ndarray, scores: np.ndarray, offsets: np.ndarray) -> None:
    from sennit.unsup.solvers.cpu_kernels.largest import find_largest

    share_range(functools.partial(find_largest, scores, offsets, places), len(places), scores.size)


def _largest_scores_in_numba(results: list[np.ndarray], x: np.ndarray, filters: np.ndarray, bias: np.ndarray) -> None:
    from sennit.unsup.solvers.cpu_kernels.largest import find_largest_scores

    places, values = results
    work = functools.partial(find_largest_scores, x, filters, bias, places, values)
    share_range(work, len(x), len(x) * filters.size // 16)


_largest = kernel_operation("largest", _largest_in_jax, _largest_in_numba)
_largest_scores = kernel_operation(
    "largest_scores", _largest_scores_in_jax, _largest_scores_in_numba, stands_for="dot_general", has_many_results=True
)
