"""A table of vectors, looked up by index."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import is_traced
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable, value_of
from sennit.core.types import ArrayInput
from sennit.layers.dense import Dense
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    as_input,
    building,
    checked_weight,
    new_weight,
    require_unstacked,
)

_standard_normal = jax.nn.initializers.normal(1.0)


class Embedding(Module):
    """`weight[indices]`: one learned vector for each of `n` tokens.

    An index outside `0 ≤ i < n` is an `IndexError`. Under `jit` or `vmap`, which cannot raise, it gives NaN.
    It is never clamped or wrapped.

    Args:
        n: The number of rows in the table.
        features: The length of each row.
        init: Draws the weight, of shape `(n, features)`. Standard normal by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
        >>> embed = sn.Embedding(100, 8)
        >>> model = sn.Chain(embed, embed.transposed(bias=False))
        >>> model(jnp.array([[4, 2]])).shape, sn.ties(model)
        ((1, 2, 100), [['layers[0].weight', 'layers[1].weight']])
    """

    weight: Variable

    def __init__(
        self, n: int, features: int, *, init: Initializer = _standard_normal, key: Array | None = None
    ) -> None:
        require_sizes("Embedding", n=n, features=features)
        self.weight = new_weight((n, features), init, key)

    @classmethod
    def from_weights(cls, weight: Variable) -> Self:
        """Build a layer around an existing table.

        Args:
            weight: A dense `Param` of shape `(n, features)`, or a view of one.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        if checked_weight("Embedding", weight, (2,)).pattern is not None:
            raise TypeError("Embedding: the weight cannot be sparse. Apply a sparse Dense to sn.onehot(indices, n).")
        with building(cls) as layer:
            layer.weight = weight
        return layer

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> Dense:
        """Build the output head that scores a vector against every row of the table.

        Args:
            activation: The head's activation.
            bias: The head's own bias: True, False or a `Param` of shape `(n,)`.

        Returns:
            A `Dense` layer from `features` to `n`, whose weight is tied to the table.
        """
        return Dense.from_weights(self.weight.T, bias, activation)

    def __call__(self, indices: ArrayInput) -> Array:
        """Look up integers of any shape `(...)`, giving `(..., features)`."""
        require_unstacked("Embedding", self.weight, 2)
        self._check(value_of(indices))
        rows = as_input(indices, self.weight)
        # A narrow dtype may be unable to hold the table's length.
        if rows.dtype.itemsize < 4:
            rows = rows.astype(jnp.int32)
        return self.weight.value.at[rows].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)

    def _check(self, indices: ArrayInput) -> None:
        n, features = self.weight.shape
        are_known = not any(map(is_traced, jax.tree.leaves(indices)))
        # In NumPy where possible, since JAX would first wrap a 64-bit index around to 32 bits.
        array = np.asarray(indices) if are_known else jnp.asarray(indices)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"Embedding({n}, {features}) needs integer indices, got {array.dtype}.")
        if are_known:
            outside = array[(array < 0) | (array >= n)]
            if outside.size:
                raise IndexError(f"Embedding({n}, {features}) needs indices from 0 to {n - 1}, got {outside[0]}.")
