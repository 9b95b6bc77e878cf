"""Layers that call others in turn: on one device, on several, or again in the backward pass."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import committed_device, concrete
from sennit.core.constants import Constant
from sennit.core.layout import Branch, Node
from sennit.core.module import Module
from sennit.core.names import name_of
from sennit.core.stateful import call_pure, call_through
from sennit.core.traversal import flatten
from sennit.core.types import Model, PyTree
from sennit.devices.placement import cpu, find_device, gpu, on_device_of, to

Layer = Callable[..., Any]

_compiled = jax.jit(call_pure)


class MoveTo(Module):
    """A stage of a `Chain` that moves its input to a device.

    Args:
        device: A JAX device, or a name such as `"gpu:1"`.
    """

    def __init__(self, device: jax.Device | str) -> None:
        found = find_device(device)
        if not isinstance(found, jax.Device):
            raise TypeError(f"MoveTo takes one device, not a {type(found).__name__}.")
        # By name, so that the layer can be saved and pickled.
        number = jax.local_devices(backend=found.platform).index(found)
        if not isinstance(device, str):
            device = f"{found.platform}:{number}" if number else found.platform
        self.device = device

    def __call__(self, x: Model) -> Model:
        return to(x, self.device)


class Chain(Module):
    """Layers applied one after another. Any callable is a layer.

    `chain[i]` and `chain["name"]` give a layer, and a slice gives a chain tied to this one. A chain with a `MoveTo`,
    `cpu` or `gpu` stage compiles the built-in layers between the moves.

    Args:
        *layers: The layers by position, with paths such as `layers[0].weight`.
        **named: Or all of them by name, with paths such as `encoder.weight`.

    Example:
        >>> model = sn.Chain(hidden=sn.Dense(4, 3), squash=jnp.tanh, out=sn.Dense(3, 1))
        >>> model[:2](jnp.ones((5, 4))).shape, model.out is model[-1]
        ((5, 3), True)
    """

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        if layers and named:
            raise TypeError("Chain takes its layers all by position or all by name.")
        require_layers("Chain", named or dict(enumerate(layers)))
        for name in named:
            if name == "names" or hasattr(type(self), name):
                raise ValueError(f"A layer of a Chain cannot be named {name!r}, which Chain itself uses.")
        if named:
            vars(self).update(named, names=tuple(named))
        else:
            vars(self).update(layers=layers)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers in order."""
        fields = self._fields()
        if "layers" in fields:
            return fields["layers"]
        return tuple(fields[name] for name in fields["names"])

    def __getitem__(self, index: int | str | slice) -> Any:
        names = self._fields().get("names", ())
        if isinstance(index, str):
            if index not in names:
                raise KeyError(f"This Chain has no layer named {index!r}. Its names are {list(names)}.")
            return self._fields()[index]
        if isinstance(index, slice):
            layers = self.layers[index]
            return Chain(**dict(zip(names[index], layers))) if names else Chain(*layers)
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __call__(self, x: PyTree) -> PyTree:
        """Apply the layers.

        Args:
            x: What the first layer takes.

        Returns:
            What the last one gives.
        """
        layers = self.layers
        moves = [index for index, layer in enumerate(layers) if _is_move(layer)]
        if not moves:
            return _run(layers, x)
        start = 0
        for index in moves:
            x = layers[index](_run_stage(layers[start:index], x))
            start = index + 1
        return _run_stage(layers[start:], x)


def _is_move(layer: Layer) -> bool:
    return layer is cpu or layer is gpu or isinstance(layer, MoveTo)


def _run(layers: tuple[Layer, ...], x: PyTree) -> PyTree:
    for layer in layers:
        x = layer(x)
    return x


def _run_stage(layers: tuple[Layer, ...], x: PyTree) -> PyTree:
    """Run the layers between two moves as one compiled function, if they and the input lie on one device."""
    stage = Chain._from_fields({"layers": layers})
    flat = flatten(stage)
    inputs = jax.tree.leaves(x)
    arrays = [*flat.arrays, *inputs]
    devices = {committed_device(array) for array in arrays} - {None}
    is_traced = any(isinstance(array, jax.Array) and concrete(array) is None for array in arrays)
    is_built_in = all(map(_is_sennits_own, flat.layout.nodes.values()))
    are_arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in inputs)
    if not (layers and is_built_in and are_arrays) or is_traced or len(devices) > 1:
        return _run(layers, x)
    return call_through(_compiled, stage, x)


def _is_sennits_own(node: Node) -> bool:
    """A user's code may call NumPy, draw random numbers or read a global, which compiling would break or freeze.

    A move inside one compiled function would be ignored.
    """
    if isinstance(node, Branch):
        is_module = node.kind.tag == "module"
        return not is_module or (name_of(node.kind.detail) is not None and node.kind.detail is not MoveTo)
    if isinstance(node, Constant):
        value = node.value.func if isinstance(node.value, functools.partial) else node.value
        return not callable(value) or (name_of(value) is not None and not _is_move(value))
    return True


def require_layers(container: str, layers: dict[Any, Any]) -> None:
    for label, layer in layers.items():
        if not callable(layer) or isinstance(layer, type):
            hint = " Unpack a list of layers with *." if isinstance(layer, list | tuple) else ""
            raise TypeError(f"{container}: layer {label!r} must be a layer or a function, not {layer!r}.{hint}")


class Remat(Module):
    """`jax.checkpoint` for a layer: the backward pass recomputes its inner values and does not store them.

    Outputs, gradients, dropout masks and writes to `State` are those of the layer itself.

    Args:
        layer: Any layer. A call's arguments are passed on to it.

    Example:
        >>> sn.Remat(sn.Chain(sn.Dense(4, 64, jnp.tanh), sn.Dense(64, 4)))(jnp.ones((2, 4))).shape
        (2, 4)
    """

    def __init__(self, layer: Layer) -> None:
        require_layers("Remat", {"layer": layer})
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if cells := flatten(self).cells:
            # Inside the trace, layers can no longer see where their input lies.
            args, kwargs = jax.tree.map(
                lambda x: x if committed_device(x) is None else on_device_of(x, cells[0].array),
                (args, kwargs),
                is_leaf=lambda x: isinstance(x, Module),
            )
        # Arguments are closed over, so that flags such as `causal=True` are not traced.
        return call_through(lambda layer: jax.checkpoint(lambda: call_pure(layer, *args, **kwargs))(), self.layer)
