"""The fully connected layer."""

from typing import Self

from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.types import ArrayInput
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    activate,
    add_bias,
    as_input,
    building,
    checked_activation,
    checked_bias,
    checked_weight,
    glorot_uniform,
    matmul,
    new_weight,
    require_features,
    require_unstacked,
)


class Dense(Module):
    """`activation(x @ weight + bias)` over the last axis.

    Args:
        n_in: The number of input features.
        n_out: The number of output features.
        activation: A function to apply last, such as `jax.nn.relu`.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)` to share.
        init: Draws the weight, of shape `(n_in, n_out)`. One of `jax.nn.initializers`; Glorot uniform by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        require_sizes("Dense", n_in=n_in, n_out=n_out)
        self._set_up(new_weight((n_in, n_out), init, key), bias, activation)

    @classmethod
    def from_weights(cls, weight: Variable, bias: Bias = True, activation: Activation = None) -> Self:
        """Build a layer around an existing parameter.

        Args:
            weight: A `Param` of shape `(n_in, n_out)`, dense or sparse, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)`.
            activation: A function to apply last.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with building(cls) as layer:
            layer._set_up(weight, bias, activation)
        return layer

    def _set_up(self, weight: Variable, bias: Bias, activation: Activation) -> None:
        self.weight = checked_weight("Dense", weight, (2,))
        self.bias = checked_bias(f"Dense{weight.shape}", bias, weight.shape[1:], weight)
        self.activation = checked_activation("Dense", activation)

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> "Dense":
        """Build the adjoint of this layer's linear map, as the decoder of a tied autoencoder is.

        Args:
            activation: The new layer's activation.
            bias: The new layer's own bias: True, False or a `Param` of shape `(n_in,)`.

        Returns:
            A layer from `n_out` features to `n_in`, whose weight is tied to this one's.
        """
        return Dense.from_weights(self.weight.T, bias, activation)

    def __call__(self, x: ArrayInput) -> Array:
        """Map `x` of shape `(..., n_in)` to `(..., n_out)`."""
        x = as_input(x, self.weight)
        require_unstacked("Dense", self.weight, 2)
        n_in, n_out = self.weight.shape
        require_features(f"Dense({n_in}, {n_out})", x, n_in)
        y = add_bias(matmul(x, self.weight), self.bias)
        return activate(y, self.activation)
