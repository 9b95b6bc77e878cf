"""What layers share: taking an input, making and checking weights, and adding a bias."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import committed_device
from sennit.core.module import Module
from sennit.core.param import Param, Variable, as_array, bare_array_error, is_bare
from sennit.core.random import next_key
from sennit.core.traversal import flatten
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of

M = TypeVar("M", bound=Module)

Activation: TypeAlias = Callable[[Array], Array] | None
"""A function or a layer that is applied last, or None."""

Initializer: TypeAlias = Callable[..., Array]
"""A function of `(key, shape, dtype)`, such as those of `jax.nn.initializers`."""

Bias: TypeAlias = bool | Variable | None
"""True for a new bias of zeros, False or None for no bias, or a `Param` to share."""

glorot_uniform = jax.nn.initializers.glorot_uniform()


@contextlib.contextmanager
def building(cls: type[M]) -> Iterator[M]:
    """A layer whose fields can be assigned until the block ends, for constructors other than `__init__`."""
    layer = cls.__new__(cls)
    yield layer
    layer._seal()


def new_weight(shape: tuple[int, ...], init: Initializer, key: Array | None) -> Param:
    """A parameter of JAX's default floating dtype, drawn by `init`."""
    weight = Param(init(next_key(key), shape, jnp.result_type(float)))
    if weight.shape != shape:
        raise ValueError(f"init returned shape {weight.shape} when asked for {shape}.")
    return weight


def checked_weight(layer: str, weight: object, ranks: tuple[int, ...], name: str = "weight") -> Variable:
    """`weight`, if it is a parameter with one of these numbers of axes. `layer` and `name` are for the error."""
    if is_bare(weight):
        raise bare_array_error(f"The {name} of {layer}", weight)
    if not isinstance(weight, Variable):
        raise TypeError(f"{layer}: the {name} must be an sn.Param or a view of one, not {type(weight).__name__}.")
    if weight.ndim not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError(f"{layer}: the {name} must have {expected} axes, but its shape is {weight.shape}.")
    return weight


def checked_bias(layer: str, bias: Bias, shape: tuple[int, ...], weight: Variable) -> Variable | None:
    """None, the given parameter, or zeros with the dtype and device of `weight`."""
    if bias is None or bias is False:
        return None
    if bias is True:
        dtype = weight.dtype if jnp.issubdtype(weight.dtype, jnp.inexact) else float
        return Param(jnp.zeros(shape, dtype, device=committed_device(weight.stored)))
    if checked_weight(layer, bias, (len(shape),), "bias").shape != shape:
        raise ValueError(f"{layer}: the bias must have shape {shape}, one per output, but has {bias.shape}.")
    return bias


def checked_activation(layer: str, activation: Activation) -> Activation:
    """`activation`, if it is None or can be called on an array."""
    if activation is not None and not callable(activation):
        raise TypeError(f"{layer}: the activation must be a function such as jax.nn.relu, not {activation!r}.")
    return activation


def require_unstacked(layer: str, weight: Variable | Array, rank: int, name: str = "weight") -> None:
    """Refuse the extra axis of an ensemble, which would otherwise broadcast against the batch."""
    if weight.ndim != rank:
        raise ValueError(f"{layer} has a stacked {name} of shape {weight.shape}. Call it under jax.vmap.")


def parameter_dtypes(layer: Module) -> list[np.dtype]:
    """The dtypes of a layer's parameters, frozen or not. `State` has no say in the dtype of a result."""
    return [cell.array.dtype for cell in flatten(layer).cells if not cell.slot.is_state]


def dense_value(weight: Variable) -> Array:
    """The weight as an ordinary array, with zeros where a sparse one holds nothing."""
    pattern = weight.pattern
    if pattern is None:
        return weight.value
    zeros = jnp.zeros(pattern.shape, weight.dtype)
    return zeros.at[tuple(pattern.indices.T)].add(weight.stored, mode="drop")


def matmul(x: Array, weight: Variable) -> Array:
    """`x @ weight`. A sparse weight is never made dense, not even in the gradient, as `BCOO`'s own can be."""
    pattern = weight.pattern
    if pattern is None:
        return x @ weight.value
    rows, columns = pattern.indices.T
    inputs = jnp.moveaxis(x, -1, 0).at[rows].get(mode="fill", fill_value=0)
    products = inputs * jnp.expand_dims(weight.stored, range(1, x.ndim))
    outputs = jax.ops.segment_sum(products, columns, pattern.shape[1])
    return jnp.moveaxis(outputs, 0, -1)


def add_bias(y: Array, bias: Variable | None) -> Array:
    """`y` plus the bias, if there is one, along the last axis."""
    if bias is None:
        return y
    if bias.shape != y.shape[-1:]:
        raise ValueError(f"A bias of shape {bias.shape} does not fit {y.shape[-1]} outputs.")
    return y + jnp.broadcast_to(bias.value, y.shape)


def activate(y: Array, activation: Activation) -> Array:
    """`activation(y)`, or `y` if there is none."""
    return y if activation is None else activation(y)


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
