"""One learned gain per feature."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.types import ArrayInput
from sennit.layers import weights
from sennit.layers.weights import Activation, Bias, Initializer, as_input, require_features


class Scale(Module):
    """`activation(x · weight + bias)` along the last axis. Torch7's `Diag` is `bias=False`.

    Args:
        n: The number of features.
        activation: A function to apply last.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n,)` to share.
        init: Draws the gains, of shape `(n,)`. They are ones by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        require_sizes("Scale", n=n)
        self._set_up(weights.new_weight((n,), init, key), bias, activation)

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """Build a layer around existing gains.

        Args:
            weight: A `Param` of shape `(n,)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n,)`.
            activation: A function to apply last.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with weights.building(cls) as layer:
            layer._set_up(weight, bias, activation)
        return layer

    def _set_up(self, weight: Variable, bias: Bias, activation: Activation) -> None:
        self.weight = weights.checked_weight("Scale", weight, (1,))
        self.bias = weights.checked_bias(f"Scale({weight.size})", bias, weight.shape, weight)
        self.activation = weights.checked_activation("Scale", activation)

    def __call__(self, x: ArrayInput) -> Array:
        """Scale `x` of shape `(..., n)`."""
        x = as_input(x, self.weight)
        weights.require_unstacked("Scale", self.weight, 1)
        (n,) = self.weight.shape
        require_features(f"Scale({n})", x, n)
        y = x * jnp.broadcast_to(self.weight.value, x.shape)
        return weights.activate(weights.add_bias(y, self.bias), self.activation)
