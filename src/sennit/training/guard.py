"""Finding out whether a step has met a value that is not finite, in few passes over memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sennit.core.packing import join_arrays

# From this size on, an array's passes over memory cost more than starting them.
LARGE = 1 << 20


class Change(NamedTuple):
    """What a step does to one trained array.

    Attributes:
        old: The array before the step.
        step: What the optimiser adds.
        stepped: Their sum.
        result: What `after_step` and the loss's own writes make of that; `stepped` itself if nothing.
    """

    old: jax.Array
    step: jax.Array
    stepped: jax.Array
    result: jax.Array


def is_sound(changes: Mapping[int, Change], bundled: Sequence[int]) -> jax.Array:
    """Whether no change brings in NaN or infinity. A parameter may be infinite on purpose, as a mask is.

    Args:
        changes: By slot.
        bundled: The slots whose arrays lie end to end in one buffer, so that one pass checks them all.
    """
    small, verdicts = {}, []
    for slot, change in changes.items():
        is_rewritten = change.result is not change.stepped
        if change.old.size < LARGE:
            small[slot] = change.result + 0 * change.step if is_rewritten else change.step
            continue
        # The sum is needed anyway, and the step would have to be stored just for this.
        verdicts.append(_is_finite_where_changed(change.stepped, change.old))
        if is_rewritten:
            verdicts.append(_is_finite(change.result))
    if bundled:
        verdicts.append(_is_finite(join_arrays([small.pop(slot) for slot in bundled])))
    return jnp.stack([are_all_finite(list(small.values())), *verdicts]).all()


def are_all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Zero times an array sums to NaN unless it is finite. Arrays of one shape share that sum, the costly part."""
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for array in arrays:
        zeros = 0 * array
        by_shape[array.shape] = by_shape[array.shape] + zeros if array.shape in by_shape else zeros
    return jnp.isfinite(sum(zeros.sum() for zeros in by_shape.values()))


def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite((array - array).sum())


def _is_finite_where_changed(new: jax.Array, old: jax.Array) -> jax.Array:
    # The quick test settles it unless there is an infinity.
    return jax.lax.cond(_is_finite(new), lambda: jnp.bool_(True), lambda: (jnp.isfinite(new) | (new == old)).all())
