"""The functions and classes that a model file may name. Loading can reach nothing else."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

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
_BY_ID = {id(value): name for name, value in _BY_NAME.items()}


def built_in(value: T) -> T:
    """Let files refer to one of Sennit's functions or classes. Its name becomes part of the file format."""
    name = f"sennit.{value.__name__}"  # type: ignore[attr-defined]
    _BY_NAME[name], _BY_ID[id(value)] = value, name
    return value


def name_of(value: Any) -> str | None:
    return _BY_ID.get(id(value))


def named(name: str) -> Any:
    return _BY_NAME[name]
