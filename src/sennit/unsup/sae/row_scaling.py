"""Bringing each row to one size before it is encoded, as some autoencoders of SAELens do."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array

from sennit.core.arrays import widened
from sennit.core.module import Module
from sennit.devices.placement import on_device_of

_LAYER_NORM_EPS = 1e-5


class RowScaling(Module):
    """Scales each row by its own size, which its code therefore does not hold.

    Args:
        kind: `"layer_norm"` gives a row a mean of 0 and a deviation of 1, `"constant_norm_rescale"` a norm of √width.
        restores: Whether the output gets that mean and size back. A transcoder's does not.
    """

    def __init__(self, kind: Literal["layer_norm", "constant_norm_rescale"], *, restores: bool = True) -> None:
        self.kind = kind
        self.restores = restores

    def __call__(self, x: Array) -> Array:
        mean, size = self._mean_and_size(x)
        return (x - mean) / (size + _LAYER_NORM_EPS if self.kind == "layer_norm" else size)

    def undone(self, output: Array, x: Array | None) -> Array:
        """The decoder's output, in the units of the rows `x` that were encoded."""
        if not self.restores:
            return output
        if x is None:
            raise ValueError(
                f"This autoencoder scales each row by {self.kind}, so a row's size is not in its code. Decoding needs "
                "the rows too: call decode(codes, x)."
            )
        mean, size = self._mean_and_size(on_device_of(x, output).reshape(output.shape))
        return output * size + mean

    def _mean_and_size(self, x: Array) -> tuple[Array | float, Array]:
        x = widened(x)
        if self.kind == "layer_norm":
            return x.mean(-1, keepdims=True), x.std(-1, ddof=1, keepdims=True)
        size = jnp.linalg.norm(x, axis=-1, keepdims=True) / math.sqrt(x.shape[-1])
        return 0.0, jnp.where(size > 0, size, 1)
