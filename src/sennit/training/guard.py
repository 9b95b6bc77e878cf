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
        step: What the optimiser adds.
        rewritten: What `after_step` and the loss's own writes make of the sum; None if they leave it alone.
    """

    step: jax.Array
    rewritten: jax.Array | None


def is_sound(changes: Mapping[int, Change], bundled: Sequence[int]) -> jax.Array:
    """Whether no change brings in NaN or infinity. A parameter may be infinite on purpose, as a mask is.

    Args:
        changes: By slot.
        bundled: The slots whose arrays lie end to end in one buffer, so that one pass checks them all.
    """
    small, large = {}, []
    for slot, (step, rewritten) in changes.items():
        if step.size > SMALL:
            large += [step] if rewritten is None else [step, rewritten]
        else:
            small[slot] = step if rewritten is None else rewritten + 0 * step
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
