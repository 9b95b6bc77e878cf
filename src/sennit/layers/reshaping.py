"""Layers without parameters that change an array's shape."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import widened
from sennit.core.module import Module
from sennit.core.names import built_in
from sennit.core.types import ArrayInput
from sennit.layers.weights import as_input
from sennit.layers.windows import PerAxis, Sizes, per_axis


@built_in
def flatten(x: ArrayInput) -> Array:
    """Keep the batch axis and join all the others, in row-major order.

    Args:
        x: An array of shape `(batch, ...)`.

    Returns:
        An array of shape `(batch, features)`.

    Example:
        >>> sn.flatten(jnp.ones((2, 4, 4, 3))).shape
        (2, 48)
    """
    x = as_input(x)
    if x.ndim == 0:
        raise ValueError("flatten needs a batch axis, got a scalar.")
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Upsample(Module):
    """Resize images in 1 to 3 dimensions, by a whole factor or to a given size.

    Args:
        scale: The factor: one number for every spatial axis, or one for each.
        mode: `"nearest"`, or `"linear"`, which is bilinear for images and trilinear for volumes.
        size: The output's lengths, in place of `scale`.
        align_corners: Whether linear sampling lines up the corner samples of the two grids. By default it lines up
            their outer edges, as PyTorch does.

    Example:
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

    def __call__(self, x: ArrayInput) -> Array:
        """Resize `x` of shape `(batch, *lengths, channels)`. Linear sampling makes integers floating."""
        x = as_input(x)
        lengths = self._new_lengths(x)
        if self.mode == "nearest":
            for axis, length in enumerate(lengths, 1):
                x = _nearest(x, axis, length)
            return x
        y = widened(x.astype(jnp.result_type(x, float)))
        for axis, length in enumerate(lengths, 1):
            y = _linear(y, axis, length, self.align_corners)
        return y.astype(jnp.result_type(x, float))

    def _new_lengths(self, x: Array) -> PerAxis:
        if self.size is not None:
            return _for_axes_of("Upsample", self.size, x)
        assert self.scale is not None
        factors = _for_axes_of("Upsample", self.scale, x)
        return tuple(factor * length for factor, length in zip(factors, x.shape[1:-1]))


class PixelShuffle(Module):
    """Trade channels for resolution in 1 to 3 dimensions: `(n, h, w, c·r²)` becomes `(n, h·r, w·r, c)`.

    As in PyTorch, adjacent input channels fill one block of one output channel.

    Args:
        scale: The factor `r`: one number for every spatial axis, or one for each.

    Example:
        >>> sn.PixelShuffle(2)(jnp.arange(4).reshape(1, 1, 1, 4))[0, :, :, 0].tolist()
        [[0, 1], [2, 3]]
    """

    def __init__(self, scale: Sizes) -> None:
        self.scale = _checked_sizes("PixelShuffle", "scale", scale)

    def __call__(self, x: ArrayInput) -> Array:
        """Shuffle `x` of shape `(batch, *lengths, channels)`, whose channels the factors' product must divide."""
        x = as_input(x)
        factors = _for_axes_of("PixelShuffle", self.scale, x)
        block = math.prod(factors)
        if x.shape[-1] % block:
            raise ValueError(f"PixelShuffle({self.scale}) needs a multiple of {block} channels, got shape {x.shape}.")
        batch, *lengths, _ = x.shape
        channels = x.shape[-1] // block
        blocks = x.reshape(batch, *lengths, channels, *factors)

        # Each spatial axis is followed by the axis of the block that refines it.
        channel_axis = len(lengths) + 1
        interleaved = [axis for spatial in range(1, channel_axis) for axis in (spatial, spatial + channel_axis)]
        new_lengths = [length * factor for length, factor in zip(lengths, factors)]
        return blocks.transpose(0, *interleaved, channel_axis).reshape(batch, *new_lengths, channels)


def _checked_sizes(layer: str, name: str, sizes: Sizes) -> int | PerAxis:
    if not isinstance(sizes, tuple | list):
        return per_axis(layer, name, sizes, 1)[0]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{layer}: {name} must have one number for each of 1 to 3 axes, got {sizes!r}.")
    return per_axis(layer, name, sizes, len(sizes))


def _for_axes_of(layer: str, sizes: int | PerAxis, x: Array) -> PerAxis:
    """One number for each spatial axis of `x`."""
    numbers = sizes if isinstance(sizes, tuple) else (sizes,) * (x.ndim - 2)
    if not 1 <= len(numbers) <= 3 or len(numbers) != x.ndim - 2:
        rank = len(sizes) if isinstance(sizes, tuple) else "1 to 3"
        raise ValueError(f"{layer} needs shape (batch, *size, channels) with {rank} spatial axes, got {x.shape}.")
    return numbers


def _nearest(x: Array, axis: int, length: int) -> Array:
    old = x.shape[axis]
    if length % old == 0:
        # A broadcast, whose gradient is a sum and not a scatter.
        return jnp.repeat(x, length // old, axis)
    return jnp.take(x, np.arange(length) * old // length, axis)


def _linear(x: Array, axis: int, length: int, align_corners: bool) -> Array:
    old = x.shape[axis]
    # Where each new sample lies among the old ones.
    centres = np.linspace(0, old - 1, length) if align_corners else (np.arange(length) + 0.5) * old / length - 0.5
    centres = centres.clip(0, old - 1)
    below = np.floor(centres).astype(int)
    above = np.ceil(centres).astype(int)
    other_axes = [other for other in range(x.ndim) if other != axis]
    share = np.expand_dims(centres - below, other_axes).astype(x.dtype)
    return jnp.take(x, below, axis) * (1 - share) + jnp.take(x, above, axis) * share
