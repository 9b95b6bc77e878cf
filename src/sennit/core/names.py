"""The functions and classes that a model file may name. Loading can reach nothing else."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Named = TypeVar("Named", bound=Callable[..., Any])

_ACTIVATIONS = (
    "celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid log_softmax mish relu "
    "relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus standardize"
)
_NUMPY_FUNCTIONS = (
    "abs add arctan concatenate cos exp hstack log log1p max maximum mean min minimum multiply negative "
    "ravel reshape sin sqrt square squeeze stack subtract sum tanh"
)

_BY_NAME: dict[str, Any] = {
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in _NUMPY_FUNCTIONS.split()},
}
# Each entry holds its value too, so that no other object can come to have that `id`.
_BY_ID = {id(value): (name, value) for name, value in _BY_NAME.items()}


def built_in(value: Named) -> Named:
    """Let files refer to one of Sennit's functions or classes. Its name becomes part of the file format."""
    name = f"sennit.{value.__name__}"
    earlier = _BY_NAME.get(name, value)
    # A module that is reloaded defines its names again.
    if (earlier.__module__, earlier.__qualname__) != (value.__module__, value.__qualname__):
        raise TypeError(
            f"{value.__module__} and {earlier.__module__} both define {value.__name__}, but a model file names a "
            "built-in by that word alone. Rename the newer one."
        )
    _BY_NAME[name] = value
    _BY_ID[id(value)] = name, value
    return value


def name_of(value: object) -> str | None:
    """What files call `value`, or None if it is not built in."""
    entry = _BY_ID.get(id(value))
    return entry[0] if entry else None


def named(name: str) -> Any:
    return _BY_NAME[name]
