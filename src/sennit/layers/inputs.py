"""How a layer takes its input."""

import warnings

from jax import Array

from sennit.core.param import Variable, as_array
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of


def as_input(x: ArrayInput, beside: Variable | Array | None = None) -> Array:
    """`x` as an array, on the device of the layer's parameter `beside` if it has one."""
    if isinstance(x, tuple) and any(isinstance(part, Array) for part in x):
        warnings.warn(
            f"A layer that takes one array got a tuple of {len(x)}, as a Split or a recurrent cell returns, and "
            "stacks them on a new first axis. Pick one, join them with sn.Parallel, or call jnp.stack yourself.",
            stacklevel=3,
        )
    return as_array(x) if beside is None else on_device_of(x, beside)


def require_features(layer: str, x: Array, n: int) -> None:
    """Refuse an input whose last axis does not have length `n`."""
    if x.shape[-1:] != (n,):
        raise ValueError(f"{layer} needs {n} features on the last axis, got shape {x.shape}.")
