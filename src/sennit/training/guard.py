"""Finding out whether a step has met a value that is not finite, in few passes over memory."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

_SMALL = 1 << 14


def sum_to_check(value: jax.Array, update: jax.Array) -> jax.Array:
    """`value + update`, but `update` alone where the value is infinite on purpose, as a mask is.

    So one array shows both an update that is not finite and a sum that overflows. The new value is made from it too,
    which spares XLA a pass over memory.
    """
    return jnp.where(jnp.isfinite(value), value, 0) + update


def unless_infinite(value: jax.Array, total: jax.Array) -> jax.Array:
    """The new value, from its `sum_to_check`."""
    return jnp.where(jnp.isfinite(value), total, value)


def are_all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """An array less itself sums to NaN unless it is finite. Small arrays of one shape share that costly sum."""
    zeros: dict[object, jax.Array] = {}
    for number, array in enumerate(arrays):
        key = array.shape if array.size <= _SMALL else number
        zeros[key] = zeros[key] + (array - array) if key in zeros else array - array
    return jnp.isfinite(sum(each.sum() for each in zeros.values()))
