"""Taking in a user's samples without losing anything that they hold."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import X64_SWITCH
from sennit.core.param import as_array
from sennit.core.types import ArrayInput


def require_unmasked(name: str, values: object) -> None:
    """Refuse a masked array, or a list of them: converting it would expose the values under the mask."""
    parts = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(
            f"{name} has masked entries, which would be read as data. Leave out the samples that have them, "
            "or give them a value with .filled()."
        )


def require_real(name: str, values: np.ndarray | jax.Array) -> None:
    """Refuse complex values, whose imaginary part would be dropped or misused."""
    if values.dtype.kind == "c":
        raise TypeError(
            f"{name} must be real, not {values.dtype}. Pass the real and imaginary parts as separate features."
        )


def as_samples(layer: str, x: ArrayInput) -> jax.Array:
    """The input of `layer` as a JAX array that shares no memory with the caller's."""
    require_unmasked(f"The input of {layer}", x)
    if isinstance(x, np.ndarray):
        # JAX would cut wide integers to 32 bits, and may read a NumPy buffer after the call has returned.
        is_wide = x.dtype.kind in "iuf" and x.dtype.itemsize > 4
        try:
            with np.errstate(over="raise"):
                x = np.array(x, jnp.result_type(float) if is_wide else x.dtype)
        except FloatingPointError:
            raise ValueError(f"The input of {layer} is too large for float32. Rescale it, or {X64_SWITCH}.") from None
    return as_array(x)


def batch_shape(x: jax.Array) -> tuple[int, ...]:
    """`(n,)` for a batch, and `()` for a vector, which is one sample."""
    return x.shape[:1] if x.ndim > 1 else ()


def sample_shape(x: jax.Array) -> tuple[int, ...]:
    """The shape of each sample in `x`."""
    return x.shape[len(batch_shape(x)) :]


def flat_samples(layer: str, x: jax.Array, features: int) -> jax.Array:
    """`x` as a matrix with a sample in each row."""
    if math.prod(sample_shape(x)) != features:
        raise ValueError(f"{layer} needs {features} features in each sample, got shape {x.shape}.")
    return x.reshape(-1, features)
