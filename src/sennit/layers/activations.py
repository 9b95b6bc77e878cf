"""The activations of sparse coding that `jax.nn` lacks."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import is_traced
from sennit.core.names import built_in
from sennit.core.param import as_array, value_of
from sennit.core.types import ArrayInput


@built_in
def tanh_shrink(x: ArrayInput) -> Array:
    """`x − tanh(x)`, a smooth shrinkage whose derivative is `tanh²(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Example:
        >>> round(float(sn.tanh_shrink(1.0)), 4)
        0.2384
    """
    x = as_array(x)
    return x - jnp.tanh(x)


@built_in
def soft_shrink(x: ArrayInput, threshold: ArrayInput = 0.5) -> Array:
    """`sign(x)·max(|x| − threshold, 0)`, which is exactly zero up to the threshold.

    Args:
        x: An array of shape `(..., features)`.
        threshold: A number, or an array or `Param` of shape `(features,)`. It must not be negative.

    Returns:
        A floating array of the shape of `x`. NaN stays NaN.

    Example:
        >>> sn.soft_shrink(jnp.array([-2.0, 0.3, 1.0])).tolist()
        [-1.5, 0.0, 0.5]
    """
    limit = value_of(threshold)
    if not is_traced(limit) and np.any(np.asarray(limit) < 0):
        raise ValueError(f"soft_shrink: the threshold must not be negative, got {limit}.")
    x = as_array(x)
    x = x.astype(jnp.result_type(x, float))
    limits = jnp.broadcast_to(jnp.asarray(limit), x.shape)
    # Tested this way round so that NaN passes through.
    return jnp.where(jnp.abs(x) <= limits, 0, x - jnp.sign(x) * limits)
