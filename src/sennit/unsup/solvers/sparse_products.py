"""Products with codes that are lists of entries, at a cost that does not grow with the number of units.

Two products suffice, since the derivatives of each are again these two. In plain JAX, a row that lies past the end
of its table counts as zero, so each device can be given its own part of a table and all the entries. `is_even` says
that the entries lie row by row, as many for each row of the batch.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import widened
from sennit.cpu.bridge import kernel_operation
from sennit.cpu.threads import share_range
from sennit.devices.meshes import whole_on_each

_ROWS_AT_ONCE = 8


def weighted_rows(weights: Array, table: Array, units: Array, rows: Array, count: int, is_even: bool) -> Array:
    """`(count, width)`, in which row r is the sum of weights[e] · table[units[e]] over the e with rows[e] = r."""
    return _summed(weights, table, units, rows, count, is_even, to_units=False)


def row_products(batch: Array, table: Array, rows: Array, units: Array, is_even: bool) -> Array:
    """`(entries,)`, in which entry e is batch[rows[e]] · table[units[e]]."""
    dtype = jnp.result_type(batch, table)
    return _row_products(batch.astype(dtype), table.astype(dtype), rows, units, is_even=is_even)


def rows_of(table: Array, places: Array) -> Array:
    """`table[places]`, with zeros for those past its end."""
    return jnp.asarray(table).at[places].get(mode="fill", fill_value=0)


def _rows_of_batch(batch: Array, rows: Array, is_even: bool) -> Array:
    """Uneven entries are not cut as the batch is. Sending the batch costs far less than sending a row for each."""
    return rows_of(batch if is_even else whole_on_each(batch), rows)


def _summed(
    weights: Array, table: Array, sources: Array, targets: Array, count: int, is_even: bool, *, to_units: bool
) -> Array:
    dtype = jnp.result_type(weights, table)
    arrays = weights.astype(dtype), table.astype(dtype), sources, targets
    return _weighted_rows(*arrays, count=count, is_even=is_even, to_units=to_units)


def _weighted_rows_in_jax(
    weights: Array, table: Array, sources: Array, targets: Array, *, count: int, is_even: bool, to_units: bool
) -> Array:
    """On a GPU each gather is fused with the sum that follows it, so neither way makes an array `(entries, width)`."""

    def scattered() -> Array:
        rows = _rows_of_batch(table, sources, is_even) if to_units else rows_of(table, sources)
        return jax.ops.segment_sum(weights[:, None] * rows, targets, count)

    def gathered() -> Array:
        if is_even:
            return _sums_of_blocks(weights.reshape(count, -1), table, sources.reshape(count, -1))
        return _sums_of_runs(weights, table, sources, targets, count)

    # Most units have few entries or none, and a scatter touches only those.
    if to_units or not all(isinstance(size, int) and size for size in (weights.shape[0], count)):
        return scattered()
    return jax.lax.platform_dependent(cpu=scattered, default=gathered)


def _sums_of_blocks(weights: Array, table: Array, sources: Array) -> Array:
    """A column of entries at a time. For a sum over an axis, a GPU would store all the rows, and transposed."""

    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total + widened(column[0])[:, None] * rows_of(table, column[1]), None

    first, _ = add(jnp.zeros((), table.dtype), (weights[:, 0], sources[:, 0]))
    return jax.lax.scan(add, first, (weights.T[1:], sources.T[1:]), unroll=_ROWS_AT_ONCE)[0].astype(table.dtype)


def _sums_of_runs(weights: Array, table: Array, sources: Array, targets: Array, count: int) -> Array:
    """Each target's entries are cut into blocks of one size, and a scan adds up each target's blocks."""
    size = math.ceil(len(weights) / count)
    targets, order = jax.lax.sort_key_val(jnp.asarray(targets), jnp.arange(len(weights)))
    bounds = jnp.searchsorted(targets, jnp.arange(count + 1))
    block_counts = jnp.maximum(1, -(-jnp.diff(bounds) // size))
    block_ends = jnp.cumsum(block_counts)
    blocks = jnp.arange(2 * count)  # There can be no more.
    owners = jnp.searchsorted(block_ends, blocks, side="right").clip(max=count - 1)
    ranks = blocks - (block_ends - block_counts)[owners]
    places = (bounds[owners] + ranks * size)[:, None] + jnp.arange(size)[None]
    is_real, places = places < bounds[owners + 1, None], order.at[places].get(mode="clip")
    weights = jnp.where(is_real, jnp.asarray(weights)[places], 0)
    sums = _sums_of_blocks(weights, table, jnp.where(is_real, jnp.asarray(sources)[places], len(table)))

    def add_earlier(number: Array, sums: Array) -> Array:
        distance = 1 << number
        return sums + rows_of(sums, jnp.where(ranks >= distance, blocks - distance, len(blocks)))

    return jax.lax.fori_loop(0, (count - 1).bit_length(), add_earlier, sums)[block_ends - 1]


def _weighted_rows_in_numba(
    out: np.ndarray, weights: np.ndarray, table: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> None:
    from sennit.unsup.solvers.cpu_kernels.row_sums import add_weighted_rows, link_entries

    _require_within(sources, len(table))
    _require_within(targets, len(out))
    work = functools.partial(add_weighted_rows, weights, table, sources, *link_entries(targets, len(out)), out)
    share_range(work, len(out), len(weights) * out.shape[1])


def _transposed_weighted_rows(
    unknown: int,
    cotangent: Array,
    weights: Any,
    table: Any,
    sources: Array,
    targets: Array,
    *,
    count: int,
    is_even: bool,
    to_units: bool,
) -> Array:
    if unknown == 1:
        return _summed(weights, cotangent, targets, sources, table.shape[0], is_even, to_units=not to_units)
    if to_units:
        return row_products(table, cotangent, sources, targets, is_even)
    return row_products(cotangent, table, targets, sources, is_even)


def _row_products_in_jax(batch: Array, table: Array, rows: Array, units: Array, *, is_even: bool) -> Array:
    return (_rows_of_batch(batch, rows, is_even) * rows_of(table, units)).sum(1)


def _row_products_in_numba(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, of_left: np.ndarray, of_right: np.ndarray
) -> None:
    from sennit.unsup.solvers.cpu_kernels.row_sums import multiply_rows

    _require_within(of_left, len(left))
    _require_within(of_right, len(right))
    work = functools.partial(multiply_rows, left, of_left, right, of_right, out)
    share_range(work, len(out), len(out) * left.shape[1])


def _transposed_row_products(
    unknown: int, cotangent: Array, batch: Any, table: Any, rows: Array, units: Array, *, is_even: bool
) -> Array:
    if unknown == 0:
        return weighted_rows(cotangent, table, units, rows, batch.shape[0], is_even)
    return _summed(cotangent, batch, rows, units, table.shape[0], is_even, to_units=True)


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
