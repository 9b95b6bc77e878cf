"""One learned gain per feature."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.devices.placement import on_device_of
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    assemble,
    checked_activation,
    checked_bias,
    checked_weight,
    finish,
    new_weight,
    require_unstacked,
)


class Scale(Module):
    """`activation(x · weight + bias)` along the last axis. Gains start at 1. Torch7's `Diag` is `bias=False`.

    >>> sn.Scale.from_weights(sn.Param(jnp.array([2.0, 3.0])))(jnp.ones((1, 2))).tolist()
    [[2.0, 3.0]]
    """

    weight: Variable
    bias: Variable | None
    activation: Activation

    def __init__(
        self,
        n: int,
        activation: Activation = None,
        *,
        bias: Bias = True,
        init: Initializer = jax.nn.initializers.ones,
        key: jax.Array | None = None,
    ) -> None:
        require_sizes("Scale", n=n)
        vars(self).update(_fields(new_weight((n,), init, key), bias, activation))

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """A layer around a `Param` of shape `(n,)`, or a view of one."""
        return assemble(cls, **_fields(weight, bias, activation))

    def __call__(self, x: Any) -> jax.Array:
        x = on_device_of(x, self.weight)
        require_unstacked("Scale", self.weight, 1)
        (n,) = self.weight.shape
        if x.shape[-1:] != (n,):
            raise ValueError(f"Scale({n}) needs {n} features on the last axis, got shape {x.shape}.")
        return finish(x * jnp.broadcast_to(self.weight.value, x.shape), self.bias, self.activation)


def _fields(weight: Any, bias: Bias, activation: Activation) -> dict[str, Any]:
    weight = checked_weight("Scale", weight, (1,))
    return {
        "weight": weight,
        "bias": checked_bias(f"Scale({weight.size})", bias, weight.size, weight),
        "activation": checked_activation("Scale", activation),
    }
