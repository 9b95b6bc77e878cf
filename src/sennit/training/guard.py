"""Finding out whether a step has met a value that is not finite, in few passes over memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sennit.core.packing import join_arrays
from sennit.training.buffers import SMALL


class Change(NamedTuple):
    """What a step does to one trained array.

    Attributes:
        total: The `sum_to_check` of the array and its update.
        rewritten: What `after_step` and the loss's own writes make of the sum; None if they leave it alone.
    """

    total: jax.Array
    rewritten: jax.Array | None


def sum_to_check(value: jax.Array, update: jax.Array) -> jax.Array:
    """`value + update`, but `update` alone where the value is infinite on purpose, as a mask is.

    So one array shows both an update that is not finite and a sum that overflows. The new value is made from it too,
    which spares XLA a pass over memory.
    """
    return jnp.where(jnp.isfinite(value), value, 0) + update


def unless_infinite(value: jax.Array, total: jax.Array) -> jax.Array:
    """The new value, from its `sum_to_check`."""
    return jnp.where(jnp.isfinite(value), total, value)


def is_sound(changes: Mapping[int, Change], bundled: Sequence[int]) -> jax.Array:
    """Whether no change brings in NaN or infinity.

    Args:
        changes: By slot.
        bundled: The slots whose arrays lie end to end in one buffer, so that one pass checks them all.
    """
    small, large = {}, []
    for slot, (total, rewritten) in changes.items():
        if total.size > SMALL:
            large += [total] if rewritten is None else [total, rewritten]
        else:
            small[slot] = total if rewritten is None else rewritten + 0 * total
    if bundled:
        large.append(join_arrays([small.pop(slot) for slot in bundled]))
    return jnp.stack([are_all_finite(list(small.values())), *map(_is_finite, large)]).all()


def are_all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Zero times an array sums to NaN unless it is finite. Arrays of one shape share that sum, the costly part."""
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for array in arrays:
        zeros = 0 * array
        by_shape[array.shape] = by_shape[array.shape] + zeros if array.shape in by_shape else zeros
    return jnp.isfinite(sum(zeros.sum() for zeros in by_shape.values()))


def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite((array - array).sum())
