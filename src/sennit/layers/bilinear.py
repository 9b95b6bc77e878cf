"""A layer that is linear in each of two inputs."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.types import ArrayInput
from sennit.layers import weights
from sennit.layers.weights import Activation, Bias, Initializer, as_input, glorot_uniform


class Bilinear(Module):
    """`activation(Σᵢⱼ x[i]·y[j]·weight[i, j, :] + bias)`.

    Args:
        n_x: The number of features of the first input.
        n_y: The number of features of the second input.
        n_out: The number of output features.
        activation: A function to apply last.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)` to share.
        init: Draws the weight, of shape `(n_x, n_y, n_out)`. Glorot uniform by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        require_sizes("Bilinear", n_x=n_x, n_y=n_y, n_out=n_out)
        self._set_up(weights.new_weight((n_x, n_y, n_out), init, key), bias, activation)

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """Build a layer around an existing parameter.

        Args:
            weight: A `Param` of shape `(n_x, n_y, n_out)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)`.
            activation: A function to apply last.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with weights.building(cls) as layer:
            layer._set_up(weight, bias, activation)
        return layer

    def _set_up(self, weight: Variable, bias: Bias, activation: Activation) -> None:
        self.weight = weights.checked_weight("Bilinear", weight, (3,))
        self.bias = weights.checked_bias(f"Bilinear{weight.shape}", bias, weight.shape[2:], weight)
        self.activation = weights.checked_activation("Bilinear", activation)

    def __call__(self, x: ArrayInput, y: ArrayInput | None = None) -> Array:
        """Combine two inputs.

        Args:
            x: An array of shape `(..., n_x)`, or the tuple `(x, y)` that a `Split` gives.
            y: An array of shape `(..., n_y)` with the same leading axes. By default, `x` itself.

        Returns:
            An array of shape `(..., n_out)`.
        """
        weights.require_unstacked("Bilinear", self.weight, 3)
        n_x, n_y, _ = shape = self.weight.shape
        if y is None and isinstance(x, tuple):
            if len(x) != 2:
                raise ValueError(f"Bilinear{shape} takes two inputs, got a tuple of {len(x)}.")
            x, y = x
        first = as_input(x, self.weight)
        second = first if y is None else as_input(y, self.weight)
        batch = first.shape[:-1]
        if first.shape != (*batch, n_x) or second.shape != (*batch, n_y):
            raise ValueError(
                f"Bilinear{shape} needs inputs of shapes (..., {n_x}) and (..., {n_y}) with the same "
                f"leading axes, got shapes {first.shape} and {second.shape}."
            )
        products = jnp.einsum("...i,ijo,...j->...o", first, self.weight.value, second)
        return weights.activate(weights.add_bias(products, self.bias), self.activation)
