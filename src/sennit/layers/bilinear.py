"""A layer that is linear in each of two inputs."""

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
    glorot_uniform,
    new_weight,
    require_unstacked,
)


class Bilinear(Module):
    """`activation(Σᵢⱼ x[i]·y[j]·weight[i, j, :] + bias)`, with a weight of shape `(n_x, n_y, n_out)`.

    Call it with `x` and `y`, with the tuple `(x, y)` as a `Split` gives, or with `x` alone for `y = x`.

    >>> sn.Bilinear(3, 4, 5)(jnp.ones((2, 3)), jnp.ones((2, 4))).shape
    (2, 5)
    """

    weight: Variable
    bias: Variable | None
    activation: Activation

    def __init__(
        self,
        n_x: int,
        n_y: int,
        n_out: int,
        activation: Activation = None,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        require_sizes("Bilinear", n_x=n_x, n_y=n_y, n_out=n_out)
        vars(self).update(_fields(new_weight((n_x, n_y, n_out), init, key), bias, activation))

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """A layer around a `Param` of shape `(n_x, n_y, n_out)`, or a view of one."""
        return assemble(cls, **_fields(weight, bias, activation))

    def __call__(self, x: Any, y: Any = None) -> jax.Array:
        shape = self.weight.shape
        require_unstacked("Bilinear", self.weight, 3)
        if y is None:
            if isinstance(x, tuple) and len(x) != 2:
                raise ValueError(f"Bilinear{shape} takes two inputs, got a tuple of {len(x)}.")
            x, y = x if isinstance(x, tuple) else (x, x)
        x, y = on_device_of(x, self.weight), on_device_of(y, self.weight)
        if x.shape[-1:] + y.shape[-1:] != shape[:2] or x.shape[:-1] != y.shape[:-1]:
            raise ValueError(
                f"Bilinear{shape} needs inputs of shapes (..., {shape[0]}) and (..., {shape[1]}) with the same "
                f"leading axes, got shapes {x.shape} and {y.shape}."
            )
        return finish(jnp.einsum("...i,ijo,...j->...o", x, self.weight.value, y), self.bias, self.activation)


def _fields(weight: Any, bias: Bias, activation: Activation) -> dict[str, Any]:
    weight = checked_weight("Bilinear", weight, (3,))
    return {
        "weight": weight,
        "bias": checked_bias(f"Bilinear{weight.shape}", bias, weight.shape[2], weight),
        "activation": checked_activation("Bilinear", activation),
    }
