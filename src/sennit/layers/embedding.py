"""A table of vectors, looked up by index."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_traced
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable, value_of
from sennit.devices.placement import on_device_of
from sennit.layers.dense import Dense
from sennit.layers.weights import Activation, Bias, Initializer, assemble, checked_weight, new_weight, require_unstacked

_standard_normal = jax.nn.initializers.normal(1.0)


class Embedding(Module):
    """`weight[indices]`, with a weight of shape `(n, features)`.

    An index outside `0 ≤ i < n` is an `IndexError`. Under `jit` or `vmap`, which cannot raise, it gives NaN.

    >>> embed = sn.Embedding(100, 8)
    >>> model = sn.Chain(embed, embed.transposed(bias=False))
    >>> model(jnp.array([[4, 2]])).shape, sn.ties(model)
    ((1, 2, 100), [['layers[0].weight', 'layers[1].weight']])
    """

    weight: Variable

    def __init__(
        self, n: int, features: int, *, init: Initializer = _standard_normal, key: jax.Array | None = None
    ) -> None:
        require_sizes("Embedding", n=n, features=features)
        self.weight = new_weight((n, features), init, key)

    @classmethod
    def from_weights(cls, weight: Variable) -> Self:
        """A layer around a `Param` with one row per index, or a view of one."""
        if checked_weight("Embedding", weight, (2,)).pattern is not None:
            raise TypeError("Embedding: the weight cannot be sparse. Apply a sparse Dense to sn.onehot(indices, n).")
        return assemble(cls, weight=weight)

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> Dense:
        """The tied output head, which scores a vector against every row, with a bias of its own."""
        return Dense.from_weights(self.weight.T, bias, activation)

    def __call__(self, indices: Any) -> jax.Array:
        require_unstacked("Embedding", self.weight, 2)
        n, features = self.weight.shape
        indices = value_of(indices)
        # Checked in NumPy, since JAX would first wrap a 64-bit index around to 32 bits.
        known = not any(map(is_traced, jax.tree.leaves(indices)))
        array = np.asarray(indices) if known else jnp.asarray(indices)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"Embedding({n}, {features}) needs integer indices, got {array.dtype}.")
        if known and (outside := array[(array < 0) | (array >= n)]).size:
            raise IndexError(f"Embedding({n}, {features}) needs indices from 0 to {n - 1}, got {outside[0]}.")
        rows = on_device_of(indices, self.weight)
        if rows.dtype.itemsize < 4:
            rows = rows.astype(jnp.int32)
        return self.weight.value.at[rows].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
