"""Loss functions. Each takes the prediction first and refuses shapes that would broadcast by accident."""

from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.names import built_in
from sennit.core.param import value_of


@built_in
def mse(prediction: Any, target: Any) -> jax.Array:
    """The mean of |prediction − target|²."""
    prediction, target = jnp.asarray(value_of(prediction)), jnp.asarray(value_of(target))
    if prediction.shape != target.shape:
        raise ValueError(f"mse: the prediction has shape {prediction.shape} but the target {target.shape}.")
    error = prediction - target
    return jnp.mean((error * error.conj()).real)
