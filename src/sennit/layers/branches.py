"""Layers that run several paths side by side. What passes between them may be any tree of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.arrays import committed_device
from sennit.core.module import Module
from sennit.core.param import as_array
from sennit.core.types import ArrayInput, PyTree
from sennit.layers.chain import Layer, require_layers

Connection: TypeAlias = Callable[..., PyTree]
"""A function that makes one output of several."""

_ELEMENTWISE = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum)
_JOINING = (jnp.concatenate, jnp.stack)


class Split(Module):
    """Give one input to several paths, and return the tuple of their outputs.

    Args:
        *paths: Layers or functions. `split[i]` gives one back.

    Example:
        >>> [y.shape for y in sn.Split(sn.Dense(4, 3), sn.Dense(4, 7))(jnp.ones((2, 4)))]
        [(2, 3), (2, 7)]
    """

    def __init__(self, *paths: Layer) -> None:
        require_layers("Split", dict(enumerate(paths)))
        self.paths = paths

    def __getitem__(self, index: int) -> Layer:
        return self.paths[index]

    def __call__(self, x: PyTree) -> tuple[PyTree, ...]:
        """Return `(paths[0](x), paths[1](x), ...)`."""
        return tuple(path(x) for path in self.paths)


class Parallel(Module):
    """`connection(layers[0](x), layers[1](x), ...)`.

    Args:
        connection: Makes one result of the outputs. `jnp.add`, `subtract`, `multiply`, `maximum` and `minimum` fold
            over any number of them. `jnp.concatenate` and `jnp.stack` join them on the last axis, or on the `axis=`
            of a `functools.partial`. Any other function gets them as separate arguments.
        *layers: Layers or functions. `parallel[i]` gives one back.

    Example:
        >>> sn.Parallel(jnp.concatenate, sn.Dense(4, 3), sn.Dense(4, 7))(jnp.ones((2, 4))).shape
        (2, 10)
    """

    def __init__(self, connection: Connection, *layers: Layer) -> None:
        require_layers("Parallel", {"connection": connection, **dict(enumerate(layers))})
        if not layers:
            raise ValueError("Parallel takes a connection, such as jnp.add, and then at least one layer.")
        self.connection = connection
        self.layers = layers

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __call__(self, *inputs: PyTree) -> PyTree:
        """Run the layers and connect their outputs.

        Args:
            *inputs: One input goes to every layer. Several, or a tuple of them, go one to each layer, or all
                through the only layer.

        Returns:
            What the connection returns, on the device of the first output.
        """
        if len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        layers = self.layers
        if len(inputs) == 1:
            inputs *= len(layers)
        elif len(layers) == 1:
            layers *= len(inputs)
        if not inputs or len(inputs) != len(layers):
            raise ValueError(f"Parallel has {len(self.layers)} layers but got {len(inputs)} inputs.")
        outputs = [layer(x) for layer, x in zip(layers, inputs)]
        return _connect("Parallel", self.connection, outputs)


class SkipConnection(Module):
    """`connection(layer(x), x)`, by default a residual sum.

    Args:
        layer: A layer or a function.
        connection: As for `Parallel`. A sum needs the output to have the input's shape.

    Example:
        >>> sn.SkipConnection(jnp.square)(jnp.array([3.0])).tolist()
        [12.0]
    """

    def __init__(self, layer: Layer, connection: Connection = jnp.add) -> None:
        require_layers("SkipConnection", {"layer": layer, "connection": connection})
        self.layer = layer
        self.connection = connection

    def __call__(self, x: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
        """Connect the layer's output to `x`. Further arguments, such as an attention mask, go to the layer."""
        y = self.layer(x, *args, **kwargs)
        # A product may broadcast on purpose, as a gate does. A residual sum that does is a mistake.
        if self.connection is jnp.add:
            _require_equal_shapes("SkipConnection", "the layer's output and its input", [y, x])
        return _connect("SkipConnection", self.connection, [y, x])


class Maxout(Module):
    """`max(layers[0](x), layers[1](x), ...)`, element by element.

    Args:
        *layers: Layers or functions whose outputs have one shape. `maxout[i]` gives one back.

    Example:
        >>> sn.Maxout(*(sn.Dense(4, 3) for _ in range(5)))(jnp.ones((2, 4))).shape
        (2, 3)
    """

    def __init__(self, *layers: Layer) -> None:
        require_layers("Maxout", dict(enumerate(layers)))
        if not layers:
            raise ValueError("Maxout needs at least one layer.")
        self.layers = layers

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __call__(self, x: PyTree) -> Array:
        """Give `x` to every layer, and return the largest of their outputs."""
        outputs = [layer(x) for layer in self.layers]
        _require_equal_shapes("Maxout", "the outputs of its layers", outputs)
        return _connect("Maxout", jnp.maximum, outputs)


def _require_equal_shapes(layer: str, what: str, arrays: Sequence[ArrayInput]) -> None:
    shapes = [as_array(array).shape for array in arrays]
    if len(set(shapes)) > 1:
        raise ValueError(f"{layer} needs one shape for {what}, got shapes {shapes}.")


def _connect(layer: str, connection: Connection, outputs: Sequence[PyTree]) -> PyTree:
    outputs = _on_one_device(outputs)
    function = connection.func if isinstance(connection, functools.partial) else connection
    if not any(function is known for known in (*_ELEMENTWISE, *_JOINING)):
        return connection(*outputs)

    arrays = [as_array(output) for output in outputs]
    shapes = [array.shape for array in arrays]
    misfit = ValueError(f"{layer} cannot {function.__name__} outputs of shapes {shapes}.")
    if len({array.ndim for array in arrays}) > 1:
        raise misfit
    try:
        if function in _ELEMENTWISE:
            return functools.reduce(connection, arrays)
        axis = getattr(connection, "keywords", {}).get("axis", -1)
        return connection(arrays, axis=axis)
    except (TypeError, ValueError) as error:
        if len(set(shapes)) == 1:  # Something other than the shapes is wrong.
            raise
        raise misfit from error


def _on_one_device(outputs: Sequence[PyTree]) -> list[PyTree]:
    """Paths on different devices meet on the device of the first."""
    home = None
    gathered = []
    for output in outputs:
        device = committed_device(output)
        home = home or device
        is_elsewhere = device not in (None, home)
        gathered.append(jax.device_put(output, home) if is_elsewhere else output)
    return gathered
