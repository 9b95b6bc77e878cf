"""Maxima that keep NaN, give the whole gradient to the first of equals, and are quick to differentiate.

On the CPU, XLA's `max` of a large array skips NaN, though its sum and its elementwise maximum do not. The
derivatives are `custom_jvp` rules, since a `custom_vjp` would forbid forward mode.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.layers.windows import Margins, PerAxis


def max_along(x: Array, axis: int) -> Array:
    """The maximum along one axis, which stays with length 1. Its gradient is a scatter of few values."""
    return jnp.take_along_axis(x, jnp.argmax(x, axis, keepdims=True), axis, mode="promise_in_bounds")


def window_maxima(x: Array, size: PerAxis, stride: PerAxis, pads: Margins) -> Array:
    """The maximum of each sliding window. The arguments have an entry for every axis of `x`."""
    peaks = jax.lax.reduce_window(x, -np.inf, jax.lax.max, size, stride, pads)
    has_nan = jax.lax.reduce_window(jnp.isnan(x).astype(jnp.uint8), np.uint8(0), jax.lax.max, size, stride, pads)
    return jnp.where(has_nan, jnp.nan, peaks)


def channel_maxima(x: Array) -> Array:
    """The maximum of each channel of images `(n, *lengths, channels)`, with spatial axes of length 1."""
    n, *lengths, channels = x.shape
    peaks = _pick(x.reshape(n, math.prod(lengths), channels), _first_peaks(x))
    return peaks.reshape(n, *[1] * len(lengths), channels)


def _first_peaks(x: Array) -> Array:
    """Where each channel has its first maximum or NaN, counted over all spatial axes: `(n, 1, channels)`."""
    n, height, *other_lengths, channels = x.shape
    width = math.prod(other_lengths)
    rows = x.reshape(n, height, width, channels)
    # Finding the row by a plain maximum leaves XLA's slow argmax little to search.
    has_nan = jnp.isnan(jnp.abs(rows).sum(2, keepdims=True))
    row_peaks = jnp.where(has_nan, jnp.nan, rows.max(2, keepdims=True))
    row = jnp.argmax(row_peaks, 1, keepdims=True)
    column = jnp.argmax(jnp.take_along_axis(rows, row, 1, mode="promise_in_bounds"), 2)
    return row[:, 0] * width + column


@jax.custom_jvp
def _pick(x: Array, places: Array) -> Array:
    """One entry along axis 1. As a selection, unlike a scatter, the gradient can reuse the memory of `x`."""
    return jnp.take_along_axis(x, places, 1, mode="promise_in_bounds")


@_pick.defjvp
def _pick_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, places = primals
    is_picked = jax.lax.broadcasted_iota(places.dtype, x.shape, 1) == places
    return _pick(x, places), jnp.where(is_picked, tangents[0], 0).sum(1, keepdims=True)


def tiled(x: Array, counts: Sequence[int], size: Sequence[int]) -> Array:
    """Windows that do not overlap, as `(batch, count, size, count, size, ..., channels)`."""
    covered = [slice(count * span) for count, span in zip(counts, size)]
    lengths = [length for pair in zip(counts, size) for length in pair]
    return x[:, *covered].reshape(x.shape[0], *lengths, x.shape[-1])


def axes_within(tiles: Array) -> tuple[int, ...]:
    """The axes of `tiled` images that run within a tile."""
    return tuple(range(2, tiles.ndim - 1, 2))


@jax.custom_jvp
def tile_maxima(tiles: Array) -> Array:
    """The maximum of each tile. Its derivative saves only where each was found."""
    return functools.reduce(jnp.maximum, _entries(tiles))


@tile_maxima.defjvp
def _tile_maxima_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (tiles,), (tangent,) = primals, tangents
    entries = _entries(tiles)
    peak = entries[0]
    winner = jnp.zeros(peak.shape, jnp.float32)
    for number, entry in enumerate(entries[1:], 1):
        winner = jnp.where(entry > peak, number, winner)
        peak = jnp.maximum(peak, entry)

    axes = axes_within(tiles)
    one_tile = [length if axis in axes else 1 for axis, length in enumerate(tiles.shape)]
    numbers = np.arange(len(entries), dtype=np.float32).reshape(one_tile)
    is_winner = numbers == jnp.expand_dims(winner, axes)
    return tile_maxima(tiles), jnp.where(is_winner, tangent, 0).sum(axes)


def _entries(tiles: Array) -> list[Array]:
    """The first entry of every tile, then the second, and so on."""
    axes = axes_within(tiles)
    entries = []
    for place in np.ndindex(*(tiles.shape[axis] for axis in axes)):
        offsets = dict(zip(axes, place))
        entries.append(tiles[tuple(offsets.get(axis, slice(None)) for axis in range(tiles.ndim))])
    return entries
