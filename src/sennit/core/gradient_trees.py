"""Putting values that were computed for some slots, such as gradients, back into the shape of a model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import AnyArray, concrete
from sennit.core.constants import Constant
from sennit.core.layout import Layout, Node
from sennit.core.traversal import KEEP, Flat
from sennit.core.types import PyTree


def substituted(arrays: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """`arrays` with `values` at `indices`."""
    result = list(arrays)
    for index, value in zip(indices, values, strict=True):
        result[index] = value
    return result


def gradient_tree(
    layout: Layout, arrays: Sequence[AnyArray], indices: Sequence[int], gradients: Sequence[jax.Array]
) -> PyTree:
    """A tree with `gradients` in some slots, each on its parameter's device, and zeros in the rest."""
    found = dict(zip(indices, gradients))
    leaves = [_placed_like(found[i], array) if i in found else _zeros_like(array) for i, array in enumerate(arrays)]
    flat = Flat.of(layout, leaves)
    return flat.build() if layout.is_module else flat.build(_zero_for_a_number)


def is_float_constant(node: Node) -> bool:
    return isinstance(node, Constant) and type(node.value) in (float, complex)


def _zero_for_a_number(path: str, node: Node, in_module: bool) -> object:
    if isinstance(node, Constant) and is_float_constant(node) and not in_module:
        return type(node.value)()
    return KEEP


def _placed_like(gradient: jax.Array, parameter: AnyArray) -> jax.Array:
    """JAX leaves an unused parameter's zeros on the default device."""
    home, found = concrete(parameter), concrete(gradient)
    if home is None or found is None or home.sharding == found.sharding:
        return gradient
    return jax.device_put(gradient, home.sharding)


def _zeros_like(array: AnyArray) -> AnyArray:
    return np.zeros_like(array) if isinstance(array, np.ndarray) else jnp.zeros_like(array)
