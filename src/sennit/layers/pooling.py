"""Max and mean pooling: plain, adaptive and global."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.module import Module
from sennit.core.param import as_array
from sennit.layers.windows import Margins, Padding, Sizes, checked_padding, margins, per_axis, positions

# Each entry of a tile is a term of the compiled code.
_MOST_UNROLLED = 27


class _Pool(Module):
    def __init__(self, size: Sizes, *, stride: Sizes | None = None, padding: Padding = "valid") -> None:
        self.size, self.stride, self.padding = map(_constant, (size, size if stride is None else stride, padding))
        listed = [value for value in (self.size, self.stride, self.padding) if isinstance(value, tuple)]
        self._windows((1,) * (len(listed[0]) if listed else 1))

    def _windows(self, lengths: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...], Margins]:
        name, rank = type(self).__name__, len(lengths)
        size, stride = per_axis(name, "size", self.size, rank), per_axis(name, "stride", self.stride, rank)
        pads = margins(checked_padding(name, self.padding, rank), lengths, size, stride)
        if any(max(pad) >= span for pad, span in zip(pads, size)):
            raise ValueError(f"{name}: with padding {pads}, some windows of size {size} would hold only padding.")
        return size, stride, pads

    def __call__(self, x: Any) -> jax.Array:
        x = _images(self, x)
        size, stride, pads = self._windows(x.shape[1:-1])
        counts = positions(x.shape[1:-1], size, stride, pads)
        if min(counts) < 1:
            raise ValueError(f"{type(self).__name__}({size}) covers more than an input of shape {x.shape}.")
        if size == stride and math.prod(size) <= _MOST_UNROLLED and not any(map(any, pads)):
            return self._of_tiles(_tiles(x, counts, size))
        return self._of_windows(x, ((1, *size, 1), (1, *stride, 1), ((0, 0), *pads, (0, 0))))


class MaxPool(_Pool):
    """The maximum of each window. `stride` is `size` by default, and one number serves every spatial axis.

    Where several entries share the maximum, the gradient goes to the first.

    >>> sn.MaxPool(2)(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
    [1.0, 3.0]
    """

    def _of_tiles(self, tiles: jax.Array) -> jax.Array:
        return _tile_max(tiles)

    def _of_windows(self, x: jax.Array, windows: tuple[Any, ...]) -> jax.Array:
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *windows)


class MeanPool(_Pool):
    """The mean of each window, with options as for `MaxPool`. Padding counts as zeros, as in Flux and PyTorch."""

    def _of_tiles(self, tiles: jax.Array) -> jax.Array:
        return tiles.mean(_within_tiles(tiles))

    def _of_windows(self, x: jax.Array, windows: tuple[Any, ...]) -> jax.Array:
        wide = widened(x)
        return (jax.lax.reduce_window(wide, 0.0, jax.lax.add, *windows) / math.prod(windows[0])).astype(x.dtype)


class _AdaptivePool(Module):
    def __init__(self, size: Sizes) -> None:
        self.size = _constant(size)
        per_axis(type(self).__name__, "size", size, len(size) if isinstance(size, Sequence) else 1)

    def __call__(self, x: Any) -> jax.Array:
        x = _images(self, x)
        counts = per_axis(type(self).__name__, "size", self.size, x.ndim - 2)
        # Both reductions can be taken one axis at a time. Last first, so that the first maximum is found.
        for axis, count in reversed(list(enumerate(counts, 1))):
            length = x.shape[axis]
            bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            x = jnp.concatenate([self._reduce(jax.lax.slice_in_dim(x, *b, axis=axis), axis) for b in bounds], axis)
        return x


class AdaptiveMaxPool(_AdaptivePool):
    """Maxima over windows chosen, as PyTorch chooses them, so that the output has the spatial shape `size`."""

    def _reduce(self, x: jax.Array, axis: int) -> jax.Array:
        return _max_along(x, axis)


class AdaptiveMeanPool(_AdaptivePool):
    """Means over windows chosen, as PyTorch chooses them, so that the output has the spatial shape `size`."""

    def _reduce(self, x: jax.Array, axis: int) -> jax.Array:
        return x.mean(axis, keepdims=True)


class GlobalMaxPool(Module):
    """The maximum of each channel. The spatial axes stay, with length 1; `flatten` drops them."""

    def __call__(self, x: Any) -> jax.Array:
        x = _images(self, x)
        peaks = _pick(x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1]), first_peaks(x))
        return peaks.reshape(len(x), *[1] * (x.ndim - 2), x.shape[-1])


class GlobalMeanPool(Module):
    """The mean of each channel. The spatial axes stay, with length 1; `flatten` drops them."""

    def __call__(self, x: Any) -> jax.Array:
        x = _images(self, x)
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)


def first_peaks(x: jax.Array) -> jax.Array:
    """Where each channel has its first maximum or NaN, counted over all spatial axes: `(n, 1, channels)`."""
    # Finding the row by a plain maximum leaves XLA's slow argmax little to search.
    rows = x.reshape(len(x), x.shape[1], math.prod(x.shape[2:-1]), x.shape[-1])
    # On the CPU, XLA's `max` of a large array skips NaN, but a sum does not.
    has_nan = jnp.isnan(jnp.abs(rows).sum(2, keepdims=True))
    row = jnp.argmax(jnp.where(has_nan, jnp.nan, rows.max(2, keepdims=True)), 1, keepdims=True)
    column = jnp.argmax(jnp.take_along_axis(rows, row, 1, mode="promise_in_bounds"), 2)
    return row[:, 0] * rows.shape[2] + column


def _constant(value: Any) -> Any:
    return tuple(map(_constant, value)) if isinstance(value, list | tuple) else value


def _images(layer: Module, x: Any) -> jax.Array:
    x = as_array(x)
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"{type(layer).__name__} needs a batch, 1 to 3 spatial axes and channels, got {x.shape}.")
    if 0 in x.shape[1:-1]:
        raise ValueError(f"{type(layer).__name__} has nothing to pool in an input of shape {x.shape}.")
    return x.astype(jnp.result_type(x, 1.0))


def _tiles(x: jax.Array, counts: Sequence[int], size: Sequence[int]) -> jax.Array:
    """Windows that do not overlap, as `(batch, count, size, count, size, ..., channels)`."""
    x = x[(slice(None), *(slice(count * span) for count, span in zip(counts, size)))]
    return x.reshape(len(x), *(length for pair in zip(counts, size) for length in pair), x.shape[-1])


def _within_tiles(tiles: jax.Array) -> tuple[int, ...]:
    return tuple(range(2, tiles.ndim - 1, 2))


def _entries(tiles: jax.Array) -> list[jax.Array]:
    """The first entry of every tile, then the second, and so on."""
    places = np.ndindex(tiles.shape[2:-1:2])
    return [tiles[(slice(None), *(i for offset in offsets for i in (slice(None), offset)))] for offsets in places]


@jax.custom_jvp
def _tile_max(tiles: jax.Array) -> jax.Array:
    """A maximum that saves where it was found. A `custom_vjp` would forbid forward mode."""
    # On the CPU, XLA's `max` of a large array skips NaN, but its elementwise maximum does not.
    return functools.reduce(jnp.maximum, _entries(tiles))


@_tile_max.defjvp
def _tile_max_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (tiles,), (tangent,) = primals, tangents
    axes = _within_tiles(tiles)
    size = [tiles.shape[axis] for axis in axes]
    entries = _entries(tiles)
    peak, first = entries[0], jnp.zeros(entries[0].shape, jnp.float32)
    for number, entry in enumerate(entries[1:], 1):
        peak, first = jnp.maximum(peak, entry), jnp.where(entry > peak, number, first)
    places = np.expand_dims(
        np.arange(len(entries), dtype=np.float32).reshape(size), [a for a in range(tiles.ndim) if a not in axes]
    )
    return _tile_max(tiles), jnp.where(places == jnp.expand_dims(first, axes), tangent, 0).sum(axes)


@jax.custom_jvp
def _pick(x: jax.Array, places: jax.Array) -> jax.Array:
    """One entry along axis 1. As a selection, unlike a scatter, the gradient can reuse the memory of `x`."""
    return jnp.take_along_axis(x, places, 1, mode="promise_in_bounds")


@_pick.defjvp
def _pick_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, places = primals
    is_picked = jax.lax.broadcasted_iota(places.dtype, x.shape, 1) == places
    return _pick(x, places), jnp.where(is_picked, tangents[0], 0).sum(1, keepdims=True)


def _max_along(x: jax.Array, axis: int) -> jax.Array:
    """Picking the winner makes the gradient a scatter of few values, and gives it to the first of equals."""
    return jnp.take_along_axis(x, jnp.argmax(x, axis, keepdims=True), axis, mode="promise_in_bounds")
