"""Products with codes that are lists of entries, at a cost that does not grow with the number of units.

Two products suffice, since the derivatives of each are again these two.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.cpu.bridge import kernel_operation
from sennit.cpu.threads import share_range


def weighted_rows(weights: Array, table: Array, sources: Array, targets: Array, count: int) -> Array:
    """`(count, width)`, in which row t is the sum of weights[e] · table[sources[e]] over the e with targets[e] = t."""
    dtype = jnp.result_type(weights, table)
    return _weighted_rows(weights.astype(dtype), table.astype(dtype), sources, targets, count=count)


def row_products(left: Array, right: Array, of_left: Array, of_right: Array) -> Array:
    """`(entries,)`, in which entry e is left[of_left[e]] · right[of_right[e]]."""
    dtype = jnp.result_type(left, right)
    return _row_products(left.astype(dtype), right.astype(dtype), of_left, of_right)


def _weighted_rows_in_jax(weights: Array, table: Array, sources: Array, targets: Array, *, count: int) -> Array:
    return jax.ops.segment_sum(weights[:, None] * jnp.asarray(table)[sources], targets, count)


def _weighted_rows_in_numba(
    out: np.ndarray, weights: np.ndarray, table: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> None:
    from sennit.unsup.solvers.cpu_kernels.row_sums import add_weighted_rows, link_entries

    _require_within(sources, len(table))
    _require_within(targets, len(out))
    work = functools.partial(add_weighted_rows, weights, table, sources, *link_entries(targets, len(out)), out)
    share_range(work, len(out), len(weights) * out.shape[1])


def _transposed_weighted_rows(
    unknown: int, cotangent: Array, weights: Any, table: Any, sources: Array, targets: Array, *, count: int
) -> Array:
    if unknown == 0:
        return row_products(cotangent, table, targets, sources)
    return weighted_rows(weights, cotangent, targets, sources, table.shape[0])


def _row_products_in_jax(left: Array, right: Array, of_left: Array, of_right: Array) -> Array:
    return (jnp.asarray(left)[of_left] * jnp.asarray(right)[of_right]).sum(1)


def _row_products_in_numba(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, of_left: np.ndarray, of_right: np.ndarray
) -> None:
    from sennit.unsup.solvers.cpu_kernels.row_sums import multiply_rows

    _require_within(of_left, len(left))
    _require_within(of_right, len(right))
    work = functools.partial(multiply_rows, left, of_left, right, of_right, out)
    share_range(work, len(out), len(out) * left.shape[1])


def _transposed_row_products(
    unknown: int, cotangent: Array, left: Any, right: Any, of_left: Array, of_right: Array
) -> Array:
    if unknown == 0:
        return weighted_rows(cotangent, right, of_right, of_left, left.shape[0])
    return weighted_rows(cotangent, left, of_left, of_right, right.shape[0])


def _require_within(indices: np.ndarray, count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise IndexError(f"Sparse codes name a row or a unit outside 0 to {count - 1}.")


_weighted_rows = kernel_operation(
    "weighted_rows",
    _weighted_rows_in_jax,
    _weighted_rows_in_numba,
    transpose=_transposed_weighted_rows,
    stands_for="dot_general",
)
_row_products = kernel_operation(
    "row_products",
    _row_products_in_jax,
    _row_products_in_numba,
    transpose=_transposed_row_products,
    stands_for="dot_general",
)
