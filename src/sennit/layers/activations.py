"""The activations of sparse coding that `jax.nn` lacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_traced
from sennit.core.names import built_in
from sennit.core.param import as_array, value_of


@built_in
def tanh_shrink(x: Any) -> jax.Array:
    """`x − tanh(x)`, a smooth shrinkage whose derivative is `tanh²(x)`.

    >>> round(float(sn.tanh_shrink(1.0)), 4)
    0.2384
    """
    x = as_array(x)
    return x - jnp.tanh(x)


@built_in
def soft_shrink(x: Any, threshold: Any = 0.5) -> jax.Array:
    """`sign(x)·max(|x| − threshold, 0)`, which is exactly zero up to the threshold.

    `threshold` is a number, or an array or `Param` with one value per feature.

    >>> sn.soft_shrink(jnp.array([-2.0, 0.3, 1.0])).tolist()
    [-1.5, 0.0, 0.5]
    """
    x, threshold = as_array(x), value_of(threshold)
    if not is_traced(threshold) and np.any(np.asarray(threshold) < 0):
        raise ValueError(f"soft_shrink: the threshold must not be negative, got {threshold}.")
    x = x.astype(jnp.result_type(x, float))
    threshold = jnp.broadcast_to(jnp.asarray(threshold), x.shape)
    # Tested this way round so that NaN passes through.
    return jnp.where(jnp.abs(x) <= threshold, 0, x - jnp.sign(x) * threshold)
