"""Giving a unit that has long been zero a new direction. `SparseAutoEncoder(revive_after=)` does this."""

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.param import State
from sennit.layers.conv import Conv, ConvTranspose
from sennit.layers.dense import Dense
from sennit.unsup.coding.atoms import Linear
from sennit.unsup.sae.passes import Pass

# An untied encoder starts quietly, so that the new unit does not upset the others.
_QUIET_GAIN = 0.2


def can_revive(encoder: object, decoder: object) -> bool:
    """Whether each unit's filter and atom are plain arrays of one shape."""
    is_dense = isinstance(encoder, Dense) and isinstance(decoder, Dense)
    is_convolution = isinstance(encoder, Conv) and isinstance(decoder, ConvTranspose) and encoder.groups == 1
    if not (is_dense or is_convolution):
        return False
    assert isinstance(encoder, Linear)
    assert isinstance(decoder, Linear)
    is_sparse = encoder.weight.pattern or decoder.weight.pattern
    return not is_sparse and encoder.weight.shape == decoder.transposed().weight.shape


def observe(batch: Pass, idle: State, direction: State) -> None:
    """Count each unit's idle steps, and note where the batch is explained worst."""
    idle.value = jnp.where(batch.is_active, 0, idle.value + 1)
    errors = jax.lax.stop_gradient(-batch.error)
    # An encoder looks at the input. Only where that is also the target does the error lie in the same space.
    source = errors
    if batch.target is not batch.input and batch.input.shape == errors.shape:
        source = jax.lax.stop_gradient(batch.input).astype(errors.dtype)
    window = direction.shape
    if len(window) == 1:
        errors, source = errors.reshape(-1, *window), source.reshape(-1, *window)
    if all(length >= span for length, span in zip(errors.shape[1:], window)):
        sample, *centre = jnp.unravel_index(jnp.argmax((errors**2).sum(-1)), errors.shape[:-1])
        corner = [jnp.maximum(position - span // 2, 0) for position, span in zip(centre, window)]
        direction.value = jax.lax.dynamic_slice(source[sample], [*corner, 0], window)


def revive(encoder: Linear, decoder: Linear, idle: State, direction: Array, *, after: int, competes: bool) -> None:
    """For `after_step`: point the unit that has been idle longest along `direction`, if that is long enough.

    A unit that `competes` for one of k places gets the gain of the others, or it would never win one.
    """
    length = jnp.linalg.norm(direction.ravel())
    is_chosen = jnp.arange(idle.size) == jnp.argmax(idle.value)
    is_chosen &= (idle.value >= after) & (length > 0)
    unit = direction / jnp.where(length > 0, length, 1)
    gain = jnp.linalg.norm(encoder.weight.value.ravel()) / idle.size**0.5 if competes else _QUIET_GAIN
    for weight, scale in ((encoder.weight, gain), (decoder.transposed().weight, 1.0)):
        weight.value = jnp.where(jnp.broadcast_to(is_chosen, weight.shape), scale * unit[..., None], weight.value)
    if encoder.bias is not None:
        encoder.bias.value = jnp.where(is_chosen, 0, encoder.bias.value)
    idle.value = jnp.where(is_chosen, 0, idle.value)
