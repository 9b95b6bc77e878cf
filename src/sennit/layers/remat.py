"""Trading computation for memory in the backward pass."""

from typing import Any

import jax

from sennit.core.arrays import committed_device
from sennit.core.module import Module
from sennit.core.stateful import call_pure, call_through
from sennit.core.traversal import flatten
from sennit.devices.placement import on_device_of
from sennit.layers.chain import Layer, require_layers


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
