"""Layers that normalise contrast. They have no parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.unsup.preprocessing.samples import as_samples, require_real


class LocalContrastNorm(Module):
    """Evens out brightness and contrast across an image.

        y = (x − m) / max(s, floor)

    Here m and s are the mean and the deviation under a Gaussian window, pooled over the channels.

    Args:
        size: The side of the window, which is odd.
        sigma: The deviation of the Gaussian, in pixels.
        floor: The least divisor, which keeps flat regions from being amplified.
        standardize: First bring each image to mean 0 and deviation 1, so that `floor` is relative to its contrast.

    Example:
        >>> LocalContrastNorm()(jnp.ones((2, 32, 24, 1))).shape
        (2, 28, 20, 1)
    """

    def __init__(self, size: int = 5, sigma: float = 1.25, floor: float = 1.0, *, standardize: bool = True) -> None:
        require_sizes("LocalContrastNorm", size=size)
        if size % 2 == 0:
            raise ValueError(f"LocalContrastNorm: size must be odd, so that the window has a centre, got {size}.")
        for name, value in {"sigma": sigma, "floor": floor}.items():
            if not 0 < value < math.inf:
                raise ValueError(f"LocalContrastNorm: {name} must be positive, got {value!r}.")
        self.size = int(size)
        self.sigma = float(sigma)
        self.floor = float(floor)
        self.standardize = bool(standardize)

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Normalise images `(n, h, w, c)`.

        Returns:
            Images that have lost `size // 2` pixels at every edge.
        """
        images = _samples("LocalContrastNorm", x)
        if images.ndim != 4 or min(images.shape[1:3]) < self.size:
            raise ValueError(
                f"LocalContrastNorm needs images (n, h, w, c) of at least {self.size}×{self.size}, got {images.shape}."
            )
        # This changes nothing in exact arithmetic, but saves the digits that the local variance would lose.
        y = widened(images)
        y = _normalised(y, 0.0) * math.sqrt(math.prod(y.shape[1:])) if self.standardize else _centred(y)
        mean = self._local_mean(y)
        variance = self._local_mean(y**2) - mean**2
        # The floor goes under the root, whose gradient is infinite at zero.
        deviation = jnp.sqrt(jnp.maximum(variance, self.floor**2))
        edge = self.size // 2
        inner = y[:, edge : y.shape[1] - edge, edge : y.shape[2] - edge]
        return ((inner - mean) / deviation).astype(jnp.result_type(images, 1.0))

    def _local_mean(self, images: jax.Array) -> jax.Array:
        """A sum of shifted copies, first down and then across, which is exact on every device."""
        distances = np.arange(self.size) - self.size // 2
        taps = np.exp(-0.5 * (distances / self.sigma) ** 2)
        weights = (taps / taps.sum()).tolist()
        mean = images.mean(axis=-1, keepdims=True)
        for axis in (1, 2):
            length = mean.shape[axis] - self.size + 1
            terms = [weight * jax.lax.slice_in_dim(mean, i, i + length, axis=axis) for i, weight in enumerate(weights)]
            mean = sum(terms[1:], terms[0])
        return mean


class PatchNorm(Module):
    """Removes each sample's brightness and contrast.

        y = c / √(‖c‖² + eps),  where c = x − mean(x)

    Args:
        eps: The squared length below which a sample counts as flat, and stays small. It is in the data's units
            squared: the default suits pixels from 0 to 1. With 0, the units do not matter.

    Example:
        >>> PatchNorm(eps=14.0)(jnp.array([[1.0, 3.0]])).tolist()
        [[-0.25, 0.25]]
    """

    def __init__(self, eps: float = 0.1) -> None:
        if not 0 <= eps < math.inf:
            raise ValueError(f"PatchNorm: eps must be zero or positive, got {eps!r}.")
        self.eps = float(eps)

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Normalise a batch `(n, ...)`.

        Returns:
            An array in the shape of `x`.
        """
        samples = _samples("PatchNorm", x)
        if samples.ndim < 2:
            raise ValueError(f"PatchNorm needs a batch axis and at least one more, got shape {samples.shape}.")
        y = _normalised(widened(samples), self.eps)
        return y.astype(jnp.result_type(samples, 1.0))


def _samples(layer: str, x: ArrayInput) -> jax.Array:
    """Both layers ignore a sample's offset, so that of wide NumPy numbers is removed before they are rounded."""
    if isinstance(x, np.ndarray) and x.ndim > 1 and x.dtype.kind in "iuf" and x.dtype.itemsize > 4:
        x = np.subtract(x, x[(slice(None), *[slice(1)] * (x.ndim - 1))], dtype=np.float64)
    samples = as_samples(layer, x)
    require_real(f"The input of {layer}", samples)
    return samples


def _centred(x: jax.Array) -> jax.Array:
    """Each sample less its mean. Measured from its first entry, a flat sample gives exact zeros."""
    axes = tuple(range(1, x.ndim))
    first = x[(slice(None), *(slice(1) for _ in axes))]
    x = x - jax.lax.stop_gradient(first)
    return x - x.mean(axis=axes, keepdims=True)


def _normalised(x: jax.Array, eps: float) -> jax.Array:
    """Each sample less its mean, c, divided by √(‖c‖² + eps). A flat sample gives zeros."""
    axes, limits = tuple(range(1, x.ndim)), jnp.finfo(x.dtype)
    # Times a power of two, which rounds nothing, a sample's sums and squares neither overflow nor vanish.
    root = min(math.sqrt(eps), float(limits.max))
    _, exponent = jnp.frexp(jnp.abs(jax.lax.stop_gradient(x)).max(axis=axes, keepdims=True, initial=root))
    factor = jnp.ldexp(jnp.ones_like(exponent, x.dtype), jnp.clip(-exponent, limits.minexp, -limits.minexp))
    x = _centred(x * factor)
    energy = jnp.sum(x**2, axis=axes, keepdims=True) + (root * factor) ** 2
    return x / jnp.sqrt(jnp.where(energy == 0, 1, energy))
