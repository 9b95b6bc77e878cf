"""Layers that run several paths side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.arrays import committed_device
from sennit.core.module import Module
from sennit.core.param import as_array
from sennit.layers.chain import Layer, require_layers

_ELEMENTWISE = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum)
_JOINING = (jnp.concatenate, jnp.stack)


class Split(Module):
    """Give one input to several paths and return the tuple of their outputs.

    >>> [y.shape for y in sn.Split(sn.Dense(4, 3), sn.Dense(4, 7))(jnp.ones((2, 4)))]
    [(2, 3), (2, 7)]
    """

    def __init__(self, *paths: Layer) -> None:
        require_layers("Split", dict(enumerate(paths)))
        self.paths = paths

    def __getitem__(self, index: int) -> Layer:
        return self.paths[index]

    def __call__(self, x: Any) -> tuple[Any, ...]:
        return tuple(path(x) for path in self.paths)


class Parallel(Module):
    """`connection(layers[0](x), layers[1](x), ...)`.

    Several inputs, or a tuple of them, go one to each layer, or all through the only layer.
    `jnp.add`, `subtract`, `multiply`, `maximum` and `minimum` fold over any number of outputs.
    `jnp.concatenate` and `jnp.stack` join them on the last axis, or on the `axis=` of a `functools.partial`.

    >>> sn.Parallel(jnp.concatenate, sn.Dense(4, 3), sn.Dense(4, 7))(jnp.ones((2, 4))).shape
    (2, 10)
    """

    def __init__(self, connection: Callable[..., Any], *layers: Layer) -> None:
        require_layers("Parallel", {"connection": connection, **dict(enumerate(layers))})
        if not layers:
            raise ValueError("Parallel takes a connection, such as jnp.add, and then at least one layer.")
        self.connection = connection
        self.layers = layers

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        layers = self.layers
        if len(inputs) == 1:
            inputs *= len(layers)
        elif len(layers) == 1:
            layers *= len(inputs)
        if not inputs or len(inputs) != len(layers):
            raise ValueError(f"Parallel has {len(self.layers)} layers but got {len(inputs)} inputs.")
        return _connect("Parallel", self.connection, [layer(x) for layer, x in zip(layers, inputs)])


class SkipConnection(Module):
    """`connection(layer(x), x)`, by default a residual sum. Connections are those of `Parallel`.

    >>> sn.SkipConnection(jnp.square)(jnp.array([3.0])).tolist()
    [12.0]
    """

    def __init__(self, layer: Layer, connection: Callable[..., Any] = jnp.add) -> None:
        require_layers("SkipConnection", {"layer": layer, "connection": connection})
        self.layer = layer
        self.connection = connection

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Further arguments, such as an attention mask, go to the layer."""
        y = self.layer(x, *args, **kwargs)
        # A product may broadcast on purpose, as a gate does. A residual sum that does is a mistake.
        if self.connection is jnp.add:
            _require_equal_shapes("SkipConnection", "the layer's output and its input", [y, x])
        return _connect("SkipConnection", self.connection, [y, x])


class Maxout(Module):
    """The elementwise maximum of several layers' outputs.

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

    def __call__(self, x: Any) -> jax.Array:
        outputs = [layer(x) for layer in self.layers]
        _require_equal_shapes("Maxout", "the outputs of its layers", outputs)
        return _connect("Maxout", jnp.maximum, outputs)


def _require_equal_shapes(layer: str, what: str, arrays: Sequence[Any]) -> None:
    shapes = [as_array(array).shape for array in arrays]
    if len(set(shapes)) > 1:
        raise ValueError(f"{layer} needs one shape for {what}, got shapes {shapes}.")


def _connect(layer: str, connection: Callable[..., Any], outputs: Sequence[Any]) -> Any:
    function = connection.func if isinstance(connection, functools.partial) else connection
    outputs = _on_one_device(outputs)
    if not any(function is known for known in (*_ELEMENTWISE, *_JOINING)):
        return connection(*outputs)
    arrays = [as_array(output) for output in outputs]
    shapes = [array.shape for array in arrays]
    problem = f"{layer} cannot {function.__name__} outputs of shapes {shapes}."
    if len(set(map(len, shapes))) > 1:
        raise ValueError(problem)
    try:
        if function in _ELEMENTWISE:
            return functools.reduce(connection, arrays)
        return connection(arrays, **{"axis": -1, **getattr(connection, "keywords", {})})
    except (TypeError, ValueError) as error:
        if len(set(shapes)) == 1:
            raise
        raise ValueError(problem) from error


def _on_one_device(outputs: Sequence[Any]) -> Sequence[Any]:
    """Paths on different devices meet on the device of the first."""
    devices = [committed_device(output) for output in outputs]
    home = next((device for device in devices if device is not None), None)
    return [y if device in (None, home) else jax.device_put(y, home) for y, device in zip(outputs, devices)]
