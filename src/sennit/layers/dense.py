"""The fully connected layer."""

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


class Dense(Module):
    """`activation(x @ weight + bias)` over the last axis, with a weight of shape `(n_in, n_out)`.

    >>> encoder = sn.Dense(10, 5, jax.nn.relu)
    >>> decoder = sn.Dense.from_weights(encoder.weight.T)
    >>> decoder(encoder(jnp.ones((2, 10)))).shape
    (2, 10)
    """

    weight: Variable
    bias: Variable | None
    activation: Activation

    def __init__(
        self,
        n_in: int,
        n_out: int,
        activation: Activation = None,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        require_sizes("Dense", n_in=n_in, n_out=n_out)
        vars(self).update(_fields(new_weight((n_in, n_out), init, key), bias, activation))

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """A layer around a `Param`, dense or sparse, or a view of one. `bias` is True, False or a `Param`."""
        return assemble(cls, **_fields(weight, bias, activation))

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> "Dense":
        """The tied adjoint of this layer's linear map, with a bias of its own."""
        return Dense.from_weights(self.weight.T, bias, activation)

    def __call__(self, x: Any) -> jax.Array:
        x = on_device_of(x, self.weight)
        require_unstacked("Dense", self.weight, 2)
        n_in, n_out = self.weight.shape
        if x.shape[-1:] != (n_in,):
            raise ValueError(f"Dense({n_in}, {n_out}) needs {n_in} features on the last axis, got shape {x.shape}.")
        return finish(matmul(x, self.weight), self.bias, self.activation)


def matmul(x: jax.Array, weight: Variable) -> jax.Array:
    """`x @ weight`. A sparse weight is never made dense, not even in the gradient, as `BCOO`'s own can be."""
    pattern = weight.pattern
    if pattern is None:
        return x @ weight.value
    rows, columns = pattern.indices.T
    inputs = jnp.moveaxis(x, -1, 0).at[rows].get(mode="fill", fill_value=0)
    products = inputs * weight.stored.reshape(-1, *[1] * (x.ndim - 1))
    return jnp.moveaxis(jax.ops.segment_sum(products, columns, pattern.shape[1]), 0, -1)


def _fields(weight: Any, bias: Bias, activation: Activation) -> dict[str, Any]:
    weight = checked_weight("Dense", weight, (2,))
    return {
        "weight": weight,
        "bias": checked_bias(f"Dense{weight.shape}", bias, weight.shape[1], weight),
        "activation": checked_activation("Dense", activation),
    }
