"""Layers that normalise contrast. They have no parameters."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import as_array


class LocalContrastNorm(Module):
    """`(x − m) / max(s, floor)` for images `(n, h, w, c)`, which lose `size // 2` pixels at every edge.

    `m` and `s` are the mean and deviation under a Gaussian window, pooled over the channels. With `standardize`,
    each image is first brought to mean 0 and deviation 1, so that `floor` is relative to its overall contrast.

    >>> LocalContrastNorm()(jnp.ones((2, 32, 24, 1))).shape
    (2, 28, 20, 1)
    """

    def __init__(self, size: int = 5, sigma: float = 1.25, floor: float = 1.0, *, standardize: bool = True) -> None:
        require_sizes("LocalContrastNorm", size=size)
        if size % 2 == 0:
            raise ValueError(f"LocalContrastNorm: size must be odd, so that the window has a centre, got {size}.")
        self.size = int(size)
        self.sigma = _positive("LocalContrastNorm: sigma", sigma)
        self.floor = _positive("LocalContrastNorm: floor", floor)
        self.standardize = bool(standardize)

    def __call__(self, x: Any) -> jax.Array:
        x, dtype = _widened(x)
        if x.ndim != 4 or min(x.shape[1:3]) < self.size:
            raise ValueError(
                f"LocalContrastNorm needs images (n, h, w, c) of at least {self.size}×{self.size}, got {x.shape}."
            )
        # This changes nothing in exact arithmetic, but saves the digits that the local variance would lose.
        x = x - x.mean(axis=(1, 2, 3), keepdims=True)
        if self.standardize:
            variance = jnp.mean(x**2, axis=(1, 2, 3), keepdims=True)
            x = x / jnp.sqrt(jnp.where(variance > 0, variance, 1))
        mean = self._local_mean(x)
        # The floor goes under the root, whose gradient is infinite at zero.
        deviation = jnp.sqrt(jnp.maximum(self._local_mean(x**2) - mean**2, self.floor**2))
        edge = self.size // 2
        return ((x[:, edge : x.shape[1] - edge, edge : x.shape[2] - edge] - mean) / deviation).astype(dtype)

    def _local_mean(self, x: jax.Array) -> jax.Array:
        taps = np.exp(-0.5 * ((np.arange(self.size) - self.size // 2) / self.sigma) ** 2)
        weights = (taps / taps.sum()).tolist()
        x = x.mean(axis=-1, keepdims=True)
        for axis in (1, 2):
            length = x.shape[axis] - self.size + 1
            terms = [weight * jax.lax.slice_in_dim(x, i, i + length, axis=axis) for i, weight in enumerate(weights)]
            x = sum(terms[1:], terms[0])
        return x


class PatchNorm(Module):
    """Subtract each sample's mean, then divide it by `√(‖x‖² + eps)`. `eps` keeps nearly flat samples small.

    >>> PatchNorm(eps=2.0)(jnp.array([[1.0, 3.0]])).tolist()
    [[-0.5, 0.5]]
    """

    def __init__(self, eps: float = 0.1) -> None:
        if not 0 <= eps < math.inf:
            raise ValueError(f"PatchNorm: eps must be zero or positive, got {eps!r}.")
        self.eps = float(eps)

    def __call__(self, x: Any) -> jax.Array:
        x, dtype = _widened(x)
        if x.ndim < 2:
            raise ValueError(f"PatchNorm needs a batch axis and at least one more, got shape {x.shape}.")
        axes = tuple(range(1, x.ndim))
        x = x - x.mean(axis=axes, keepdims=True)
        energy = jnp.sum(x**2, axis=axes, keepdims=True) + self.eps
        return (x / jnp.sqrt(jnp.where(energy > 0, energy, 1))).astype(dtype)


def _positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive, got {value!r}.")
    return float(value)


def _widened(x: Any) -> tuple[jax.Array, Any]:
    """`x` in at least float32, where its squares do not overflow, and the dtype of the result."""
    x = as_array(x)
    return widened(x), jnp.result_type(x, 1.0)
