"""Layers in sequence, on one device or on several."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from sennit.core.arrays import committed_device, concrete
from sennit.core.module import Module
from sennit.core.names import name_of
from sennit.core.stateful import call_pure, call_through
from sennit.core.traversal import flatten
from sennit.devices.placement import cpu, find_device, gpu, to
from sennit.layers.fusion import fused

Layer = Callable[..., Any]

_compiled = jax.jit(call_pure)


class MoveTo(Module):
    """A stage that moves its input to a device, given as a JAX device or a name such as `"gpu:1"`."""

    def __init__(self, device: Any) -> None:
        found = find_device(device)
        if not isinstance(found, jax.Device):
            raise TypeError(f"MoveTo takes one device, not a {type(found).__name__}.")
        # By name, so that the layer can be saved and pickled.
        number = jax.local_devices(backend=found.platform).index(found)
        self.device = device if isinstance(device, str) else found.platform + (f":{number}" if number else "")

    def __call__(self, x: Any) -> Any:
        return to(x, self.device)


class Chain(Module):
    """Layers applied one after another. Any callable is a layer.

    Give all by position, with paths such as `layers[0].weight`, or all by name, with paths such as
    `encoder.weight`. `chain[i]` and `chain["name"]` give a layer, and a slice gives a chain tied to this one.
    A chain with a `MoveTo`, `cpu` or `gpu` stage compiles the layers between the moves.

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
        vars(self).update({**named, "names": tuple(named)} if named else {"layers": layers})

    @property
    def layers(self) -> tuple[Layer, ...]:
        fields = self._fields()
        return fields["layers"] if "layers" in fields else tuple(fields[name] for name in fields["names"])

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

    def __call__(self, x: Any) -> Any:
        layers, start = self.layers, 0
        for index, layer in enumerate(layers):
            if layer is cpu or layer is gpu or isinstance(layer, MoveTo):
                x, start = layer(_run_stage(layers[start:index], x)), index + 1
        return _run_stage(layers[start:], x) if start else _run(layers, x)


def _run(layers: tuple[Layer, ...], x: Any) -> Any:
    for layer in fused(layers):
        x = layer(x)
    return x


def _run_stage(layers: tuple[Layer, ...], x: Any) -> Any:
    """Run the layers between two moves as one compiled function, if they and the input lie on one device."""
    stage = Chain._from_fields({"layers": layers})
    arrays = [*flatten(stage).arrays, *jax.tree.leaves(x)]
    devices = {committed_device(array) for array in arrays} - {None}
    is_traced = any(isinstance(array, jax.Array) and concrete(array) is None for array in arrays)
    # A function of the user's may call NumPy or draw random numbers, which compiling would break or freeze.
    can_compile = layers and all(isinstance(layer, Module) or name_of(layer) for layer in layers)
    if not can_compile or is_traced or len(devices) > 1:
        return _run(layers, x)
    return call_through(_compiled, stage, x)


def require_layers(container: str, layers: dict[Any, Any]) -> None:
    for label, layer in layers.items():
        if not callable(layer) or isinstance(layer, type):
            hint = " Unpack a list of layers with *." if isinstance(layer, list | tuple) else ""
            raise TypeError(f"{container}: layer {label!r} must be a layer or a function, not {layer!r}.{hint}")
