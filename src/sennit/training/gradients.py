"""Gradients of any model, with ties summed."""

from collections.abc import Callable
from typing import Any

import jax

from sennit.core.arrays import as_jax_array
from sennit.core.gradient_trees import gradient_tree, is_float_constant, substituted
from sennit.core.paths import Where
from sennit.core.traversal import flatten
from sennit.core.types import Model


def gradient(f: Callable[..., Any], tree: Model, /, *args: Any, where: Where = None) -> Model:
    """The gradient of `f(tree, *args)` with respect to `tree`.

    Args:
        f: A function that returns one real number.
        tree: Any model.
        *args: Passed to `f`, and not differentiated.
        where: Differentiate only these paths.

    Returns:
        A tree in the shape of `tree`, with its ties. A tie gets the sum over its sites. Unused and frozen parameters
        and `State` get zeros. For a complex parameter this is JAX's gradient, whose conjugate points uphill.

    Example:
        >>> s = jnp.ones(2)
        >>> sn.gradient(lambda m: 3 * m["x"].sum() + 13 * m["z"].sum(), {"x": s, "z": s})["x"]
        Array([16., 16.], dtype=float32)
    """
    return value_and_gradient(f, tree, *args, where=where)[1]


def value_and_gradient(
    f: Callable[..., Any], tree: Model, /, *args: Any, where: Where = None, has_aux: bool = False
) -> tuple[Any, Model]:
    """`f(tree, *args)` and its `gradient`, in one pass.

    Args:
        f: A function that returns one real number.
        tree: Any model.
        *args: Passed to `f`, and not differentiated.
        where: Differentiate only these paths.
        has_aux: `f` returns `(number, anything)`.

    Returns:
        What `f` returns, and the gradient.
    """
    flat = flatten(tree)
    layout, arrays = flat.layout, flat.arrays
    if not arrays and not layout.is_module and any(map(is_float_constant, layout.nodes.values())):
        raise TypeError("Python numbers are constants, so this tree has no parameters. Wrap them in jnp.array.")
    indices = layout.trainable(where)
    chosen = [as_jax_array(arrays[index], layout.paths[index]) for index in indices]

    def objective(values: list[jax.Array]) -> Any:
        return f(flat.with_arrays(substituted(arrays, indices, values)), *args)

    value, gradients = jax.value_and_grad(objective, has_aux=has_aux)(chosen)
    return value, gradient_tree(layout, arrays, indices, gradients)
