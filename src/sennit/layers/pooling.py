"""Max and mean pooling: plain, adaptive and global. Integer images become floating."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.arrays import widened
from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.layers import maxima, windows
from sennit.layers.weights import as_input
from sennit.layers.windows import Margins, Padding, PerAxis, Sizes, per_axis

# Each entry of a tile is a term of the compiled code.
_MOST_UNROLLED = 27


class _Pool(Module):
    """A reduction of sliding windows, with a quicker way for those that tile the image."""

    size: Sizes
    stride: Sizes
    padding: Padding

    def __init__(self, size: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid") -> None:
        self.size = _with_tuples(size)
        self.stride = self.size if stride is None else _with_tuples(stride)
        self.padding = _with_tuples(padding)
        # The input decides the number of axes, but most mistakes can be reported here already.
        ranks = [len(value) for value in (self.size, self.stride, self.padding) if isinstance(value, tuple)]
        self._windows([1] * (ranks[0] if ranks else 1))

    @abc.abstractmethod
    def _reduce_tiles(self, tiles: Array) -> Array: ...

    @abc.abstractmethod
    def _reduce_windows(self, x: Array, size: PerAxis, stride: PerAxis, pads: Margins) -> Array:
        """The window's size, stride and padding have entries for the batch and the channels too."""

    def _windows(self, lengths: Sequence[int]) -> tuple[PerAxis, PerAxis, Margins]:
        """The size, the stride and the padding on an image with these lengths."""
        name = type(self).__name__
        size = per_axis(name, "size", self.size, len(lengths))
        stride = per_axis(name, "stride", self.stride, len(lengths))
        padding = windows.checked_padding(name, self.padding, len(lengths))
        pads = windows.margins(padding, lengths, size, stride)
        if any(max(pad) >= span for pad, span in zip(pads, size)):
            raise ValueError(f"{name}: with padding {pads}, some windows of size {size} would hold only padding.")
        return size, stride, pads

    def __call__(self, x: ArrayInput) -> Array:
        """Map `x` of shape `(batch, *lengths, channels)` to `(batch, *positions, channels)`."""
        x = _images(self, x)
        size, stride, pads = self._windows(x.shape[1:-1])
        counts = windows.positions(x.shape[1:-1], size, stride, pads)
        if any(count < 1 for count in counts):
            raise ValueError(f"{type(self).__name__}({size}) covers more than an input of shape {x.shape}.")
        are_tiles = size == stride and all(pad == (0, 0) for pad in pads)
        if are_tiles and math.prod(size) <= _MOST_UNROLLED:
            return self._reduce_tiles(maxima.tiled(x, counts, size))
        return self._reduce_windows(x, (1, *size, 1), (1, *stride, 1), ((0, 0), *pads, (0, 0)))


class MaxPool(_Pool):
    """The maximum of each window, in 1 to 3 dimensions.

    The first of equal maxima gets the whole gradient. A window that holds NaN gives NaN.

    Args:
        size: The window's length: one number for every spatial axis, or one for each.
        stride: The step between windows. By default `size`, so that they do not overlap.
        padding: As for `Conv`. Padding never wins a maximum.

    Example:
        >>> sn.MaxPool(2)(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
        [1.0, 3.0]
    """

    def _reduce_tiles(self, tiles: Array) -> Array:
        return maxima.tile_maxima(tiles)

    def _reduce_windows(self, x: Array, size: PerAxis, stride: PerAxis, pads: Margins) -> Array:
        return maxima.window_maxima(x, size, stride, pads)


class MeanPool(_Pool):
    """The mean of each window, in 1 to 3 dimensions.

    Args:
        size: The window's length: one number for every spatial axis, or one for each.
        stride: The step between windows. By default `size`, so that they do not overlap.
        padding: As for `Conv`. Padding counts as zeros, as in Flux and PyTorch.

    Example:
        >>> sn.MeanPool(2)(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
        [0.5, 2.5]
    """

    def _reduce_tiles(self, tiles: Array) -> Array:
        return tiles.mean(maxima.axes_within(tiles))

    def _reduce_windows(self, x: Array, size: PerAxis, stride: PerAxis, pads: Margins) -> Array:
        sums = jax.lax.reduce_window(widened(x), 0.0, jax.lax.add, size, stride, pads)
        return (sums / math.prod(size)).astype(x.dtype)


class _AdaptivePool(Module):
    """A reduction of windows that are chosen to give an output of a fixed size."""

    size: Sizes

    def __init__(self, size: Sizes) -> None:
        per_axis(type(self).__name__, "size", size, windows.rank_of(size))
        self.size = _with_tuples(size)

    @abc.abstractmethod
    def _reduce(self, x: Array, axis: int) -> Array: ...

    def __call__(self, x: ArrayInput) -> Array:
        """Map `x` of shape `(batch, *lengths, channels)` to `(batch, *size, channels)`."""
        x = _images(self, x)
        counts = per_axis(type(self).__name__, "size", self.size, x.ndim - 2)
        # Both reductions can be taken one axis at a time. Last first, so that the first maximum is found.
        for axis in range(len(counts), 0, -1):
            x = self._pool_axis(x, axis, counts[axis - 1])
        return x

    def _pool_axis(self, x: Array, axis: int, count: int) -> Array:
        length = x.shape[axis]
        pooled = []
        for index in range(count):
            start = index * length // count
            stop = windows.divide_up((index + 1) * length, count)
            pooled.append(self._reduce(jax.lax.slice_in_dim(x, start, stop, axis=axis), axis))
        return jnp.concatenate(pooled, axis)


class AdaptiveMaxPool(_AdaptivePool):
    """Maxima over windows chosen so that the output has a given size.

    As in PyTorch, window `i` of an axis runs from `⌊i·length / size⌋` to `⌈(i + 1)·length / size⌉`.

    Args:
        size: The output's length: one number for every spatial axis, or one for each.

    Example:
        >>> sn.AdaptiveMaxPool(2)(jnp.arange(5.0).reshape(1, 5, 1)).ravel().tolist()
        [2.0, 4.0]
    """

    def _reduce(self, x: Array, axis: int) -> Array:
        return maxima.max_along(x, axis)


class AdaptiveMeanPool(_AdaptivePool):
    """Means over the windows of `AdaptiveMaxPool`, so that the output has a given size.

    Args:
        size: The output's length: one number for every spatial axis, or one for each.
    """

    def _reduce(self, x: Array, axis: int) -> Array:
        return x.mean(axis, keepdims=True)


class GlobalMaxPool(Module):
    """The maximum of each channel over the whole image. It takes no arguments.

    Example:
        >>> sn.flatten(sn.GlobalMaxPool()(jnp.ones((2, 8, 8, 3)))).shape
        (2, 3)
    """

    def __call__(self, x: ArrayInput) -> Array:
        """Pool `x` of shape `(batch, *lengths, channels)`. The spatial axes stay, with length 1."""
        return maxima.channel_maxima(_images(self, x))


class GlobalMeanPool(Module):
    """The mean of each channel over the whole image. It takes no arguments."""

    def __call__(self, x: ArrayInput) -> Array:
        """Pool `x` of shape `(batch, *lengths, channels)`. The spatial axes stay, with length 1."""
        x = _images(self, x)
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)


def _with_tuples(value: Any) -> Any:
    """`value` with a tuple in place of every list."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _images(layer: Module, x: ArrayInput) -> Array:
    x = as_input(x)
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"{type(layer).__name__} needs a batch, 1 to 3 spatial axes and channels, got {x.shape}.")
    if 0 in x.shape[1:-1]:
        raise ValueError(f"{type(layer).__name__} has nothing to pool in an input of shape {x.shape}.")
    return x.astype(jnp.result_type(x, 1.0))
