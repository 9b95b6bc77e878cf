"""Gradients of any model, with ties summed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import as_jax_array, concrete
from sennit.core.constants import Constant
from sennit.core.layout import Layout, Node
from sennit.core.paths import Where
from sennit.core.traversal import KEEP, Flat, flatten, unflatten

T = TypeVar("T")


def gradient(f: Callable[..., Any], tree: T, /, *args: Any, where: Where = None) -> T:
    """The gradient of `f(tree, *args)`, in the shape of `tree` and with its ties.

    A tie gets the sum over its sites. Unused and frozen parameters and `State` get zeros. For a complex
    parameter this is JAX's gradient, whose conjugate points uphill.

    >>> s = jnp.ones(2)
    >>> sn.gradient(lambda m: 3 * m["x"].sum() + 13 * m["z"].sum(), {"x": s, "z": s})["x"]
    Array([16., 16.], dtype=float32)
    """
    return value_and_gradient(f, tree, *args, where=where)[1]


def value_and_gradient(
    f: Callable[..., Any], tree: T, /, *args: Any, where: Where = None, has_aux: bool = False
) -> tuple[Any, T]:
    """`f(tree, *args)` and its `gradient`. With `has_aux`, `f` returns `(value, anything)`."""
    flat = flatten(tree)
    layout, arrays, indices = flat.layout, flat.arrays, flat.layout.trainable(where)
    if not flat.cells and any(_is_number(node) for node in layout.nodes.values()) and not layout.is_module:
        raise TypeError("Python numbers are constants, so this tree has no parameters. Wrap them in jnp.array.")
    chosen = [as_jax_array(arrays[index], layout.paths[index]) for index in indices]

    def objective(values: list[jax.Array]) -> Any:
        return f(unflatten(layout, substituted(arrays, indices, values)), *args)

    value, gradients = jax.value_and_grad(objective, has_aux=has_aux)(chosen)
    return value, gradient_tree(layout, arrays, indices, gradients)


def gradient_tree(layout: Layout, arrays: Sequence[Any], indices: list[int], gradients: Sequence[Any]) -> Any:
    """A tree with `gradients` in some slots, each beside its parameter, and zeros in the rest."""
    found = dict(zip(indices, gradients))
    leaves = [_beside(found[i], array) if i in found else _zeros(array) for i, array in enumerate(arrays)]

    def zero_numbers(_: str, node: Any, in_module: bool) -> Any:
        return type(node.value)() if _is_number(node) and not in_module else KEEP

    return Flat.of(layout, leaves).build(None if layout.is_module else zero_numbers)


def substituted(arrays: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    result = list(arrays)
    for index, value in zip(indices, values, strict=True):
        result[index] = value
    return result


def _is_number(node: Node) -> bool:
    return isinstance(node, Constant) and type(node.value) in (float, complex)


def _beside(gradient: jax.Array, parameter: Any) -> jax.Array:
    """JAX leaves an unused parameter's zeros on the default device."""
    home, found = concrete(parameter), concrete(gradient)
    if home is None or found is None or home.sharding == found.sharding:
        return gradient
    return jax.device_put(gradient, home.sharding)


def _zeros(array: Any) -> Any:
    return np.zeros_like(array) if isinstance(array, np.ndarray) else jnp.zeros_like(array)
