"""Layers without parameters that change an array's shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.names import built_in
from sennit.core.param import as_array
from sennit.layers.windows import Sizes, per_axis


@built_in
def flatten(x: Any) -> jax.Array:
    """Keep the batch axis and join all the others, in row-major order.

    >>> sn.flatten(jnp.ones((2, 4, 4, 3))).shape
    (2, 48)
    """
    x = as_array(x)
    if x.ndim == 0:
        raise ValueError("flatten needs a batch axis, got a scalar.")
    return x.reshape(len(x), math.prod(x.shape[1:]))


class Upsample(Module):
    """Resize `(batch, *size, channels)` in 1 to 3 dimensions, by a whole factor `scale` or to a given `size`.

    `mode` is `"nearest"` or `"linear"` (bilinear for images, trilinear for volumes). Linear sampling lines up
    the outer edges of the two grids, as PyTorch does; `align_corners=True` lines up their corner samples.

    >>> sn.Upsample(2, "linear")(jnp.array([[[0.0], [4.0]]])).ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """

    def __init__(
        self,
        scale: Sizes | None = None,
        mode: str = "nearest",
        *,
        size: Sizes | None = None,
        align_corners: bool = False,
    ) -> None:
        if mode not in ("nearest", "linear"):
            raise ValueError(f"Upsample: mode must be 'nearest' or 'linear' (in any dimension), got {mode!r}.")
        if (scale is None) == (size is None):
            raise ValueError("Upsample takes either a scale or a size.")
        if align_corners and mode == "nearest":
            raise ValueError("Upsample: align_corners applies only to mode='linear'.")
        self.scale = None if scale is None else _checked_sizes("Upsample", "scale", scale)
        self.size = None if size is None else _checked_sizes("Upsample", "size", size)
        self.mode = mode
        self.align_corners = bool(align_corners)

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(x)
        numbers = _for_axes_of("Upsample", self.scale or self.size or (), x)
        dtype = x.dtype if self.mode == "nearest" else jnp.result_type(x, float)
        for axis, number in enumerate(numbers, 1):
            length = number * x.shape[axis] if self.scale else number
            if self.mode == "nearest":
                x = _nearest(x, axis, length)
            else:
                x = _linear(x.astype(jnp.promote_types(dtype, jnp.float32)), axis, length, self.align_corners)
        return x.astype(dtype)


class PixelShuffle(Module):
    """Trade channels for resolution in 1 to 3 dimensions: `(n, h, w, c·r²)` becomes `(n, h·r, w·r, c)`.

    As in PyTorch, adjacent input channels fill one block of one output channel.

    >>> sn.PixelShuffle(2)(jnp.arange(4).reshape(1, 1, 1, 4))[0, :, :, 0].tolist()
    [[0, 1], [2, 3]]
    """

    def __init__(self, scale: Sizes) -> None:
        self.scale = _checked_sizes("PixelShuffle", "scale", scale)

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(x)
        factors = _for_axes_of("PixelShuffle", self.scale, x)
        batch, *size, _ = x.shape
        channels, left_over = divmod(x.shape[-1], math.prod(factors))
        if left_over:
            raise ValueError(
                f"PixelShuffle({self.scale}) needs a multiple of {math.prod(factors)} channels, got shape {x.shape}."
            )
        rank = len(size)
        interleaved = [axis for spatial in range(1, rank + 1) for axis in (spatial, spatial + rank + 1)]
        x = x.reshape(batch, *size, channels, *factors).transpose(0, *interleaved, rank + 1)
        return x.reshape(batch, *(length * factor for length, factor in zip(size, factors)), channels)


def _checked_sizes(layer: str, name: str, sizes: Any) -> int | tuple[int, ...]:
    if not isinstance(sizes, tuple | list):
        require_sizes(layer, **{name: sizes})
        return int(sizes)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{layer}: {name} must have one number for each of 1 to 3 axes, got {sizes!r}.")
    return per_axis(layer, name, sizes, len(sizes))


def _for_axes_of(layer: str, sizes: int | tuple[int, ...], x: jax.Array) -> tuple[int, ...]:
    numbers = sizes if isinstance(sizes, tuple) else (sizes,) * (x.ndim - 2)
    if not 1 <= len(numbers) <= 3 or len(numbers) != x.ndim - 2:
        rank = len(sizes) if isinstance(sizes, tuple) else "1 to 3"
        raise ValueError(f"{layer} needs shape (batch, *size, channels) with {rank} spatial axes, got {x.shape}.")
    return numbers


def _nearest(x: jax.Array, axis: int, length: int) -> jax.Array:
    old = x.shape[axis]
    if length % old == 0:
        # A broadcast, whose gradient is a sum and not a scatter.
        return jnp.repeat(x, length // old, axis)
    return jnp.take(x, np.arange(length) * old // length, axis)


def _linear(x: jax.Array, axis: int, length: int, align_corners: bool) -> jax.Array:
    old = x.shape[axis]
    centres = np.linspace(0, old - 1, length) if align_corners else (np.arange(length) + 0.5) * old / length - 0.5
    centres = centres.clip(0, old - 1)
    below, above = np.floor(centres).astype(int), np.ceil(centres).astype(int)
    share = (centres - below).astype(x.dtype).reshape([length if index == axis else 1 for index in range(x.ndim)])
    return jnp.take(x, below, axis) * (1 - share) + jnp.take(x, above, axis) * share
