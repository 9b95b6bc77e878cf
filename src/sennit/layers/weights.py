"""What layers with weights share: making them, checking them and adding a bias."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sennit.core.arrays import committed_device
from sennit.core.module import Module
from sennit.core.param import Param, Variable, bare_array_error, is_bare
from sennit.core.random import next_key

M = TypeVar("M", bound=Module)
Activation = Callable[[Any], Any] | None
Initializer = Callable[..., Any]
Bias = bool | Variable | None

glorot_uniform = jax.nn.initializers.glorot_uniform()


def assemble(cls: type[M], **fields: Any) -> M:
    """A layer with these fields, for constructors other than `__init__`."""
    layer = cls.__new__(cls)
    vars(layer).update(fields)
    return layer._seal()


def new_weight(shape: tuple[int, ...], init: Initializer, key: jax.Array | None) -> Param:
    weight = Param(init(next_key(key), shape, jnp.result_type(float)))
    if weight.shape != shape:
        raise ValueError(f"init returned shape {weight.shape} when asked for {shape}.")
    return weight


def checked_weight(layer: str, weight: Any, ranks: tuple[int, ...], name: str = "weight") -> Variable:
    if is_bare(weight):
        raise bare_array_error(f"The {name} of {layer}", weight)
    if not isinstance(weight, Variable):
        raise TypeError(f"{layer}: the {name} must be an sn.Param or a view of one, not {type(weight).__name__}.")
    if weight.ndim not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError(f"{layer}: the {name} must have {expected} axes, but its shape is {weight.shape}.")
    return weight


def checked_bias(layer: str, bias: Bias, length: int, weight: Variable) -> Variable | None:
    """None, the given parameter, or zeros with the dtype and device of `weight`."""
    if bias is None or bias is False:
        return None
    if bias is True:
        dtype = weight.dtype if jnp.issubdtype(weight.dtype, jnp.inexact) else float
        return Param(jnp.zeros(length, dtype, device=committed_device(weight.stored)))
    if checked_weight(layer, bias, (1,), "bias").shape != (length,):
        raise ValueError(f"{layer}: the bias must have shape ({length},), one per output, but has {bias.shape}.")
    return bias


def checked_activation(layer: str, activation: Activation) -> Activation:
    if activation is not None and not callable(activation):
        raise TypeError(f"{layer}: the activation must be a function such as jax.nn.relu, not {activation!r}.")
    return activation


def require_unstacked(layer: str, weight: Any, rank: int, name: str = "weight") -> None:
    if weight.ndim != rank:
        raise ValueError(f"{layer} has a stacked {name} of shape {weight.shape}. Call it under jax.vmap.")


def finish(y: jax.Array, bias: Variable | None, activation: Activation) -> jax.Array:
    """Add the bias along the last axis and apply the activation."""
    if bias is not None:
        if bias.shape != y.shape[-1:]:
            raise ValueError(f"A bias of shape {bias.shape} does not fit {y.shape[-1]} outputs.")
        y = y + jnp.broadcast_to(bias.value, y.shape)
    return y if activation is None else activation(y)
