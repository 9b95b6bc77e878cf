"""Cutting images into their windows, with a derivative that is quick to transpose."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from sennit.layers.windows import PerAxis, positions


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def unfold(x: Array, size: PerAxis, stride: PerAxis, dilation: PerAxis) -> Array:
    """Every window of images `(n, *lengths, channels)` as a row: `(n, *positions, taps × channels)`."""
    if max(dilation) > 1:
        return _by_slices(x, size, stride, dilation)
    return _by_gather(x, size, stride)


@unfold.defjvp
def _unfold_jvp(
    size: PerAxis, stride: PerAxis, dilation: PerAxis, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return unfold(primals[0], size, stride, dilation), _by_slices(tangents[0], size, stride, dilation)


def _by_slices(x: Array, size: PerAxis, stride: PerAxis, dilation: PerAxis) -> Array:
    """One slice for each tap. The transpose of this is a few padded sums."""
    for axis in reversed(range(len(size))):
        starts = range(0, size[axis] * dilation[axis], dilation[axis])
        reach = x.shape[axis + 1] - starts[-1]
        taps = [jax.lax.slice_in_dim(x, start, start + reach, stride[axis], axis + 1) for start in starts]
        x = jnp.concatenate(taps, -1)
    return x


def _by_gather(x: Array, size: PerAxis, stride: PerAxis) -> Array:
    """One gather, which is several times faster than slices, but whose own transpose is a slow scatter."""
    n, *lengths, channels = x.shape
    counts = positions(lengths, size, stride, ((0, 0),) * len(size))
    # With the last spatial axis and the channels joined, a row of a window is one run of memory.
    rows = x.reshape(n, *lengths[:-1], lengths[-1] * channels)
    steps = (1, *stride[:-1], stride[-1] * channels)
    window_shape = (1, *size[:-1], size[-1] * channels)

    starts = [jax.lax.broadcasted_iota(jnp.int32, (n, *counts), axis) * step for axis, step in enumerate(steps)]
    corners = jnp.stack(starts, -1).reshape(-1, rows.ndim)
    axes = tuple(range(rows.ndim))
    numbers = jax.lax.GatherDimensionNumbers(offset_dims=axes[1:], collapsed_slice_dims=(0,), start_index_map=axes)
    windows = jax.lax.gather(rows, corners, numbers, window_shape, mode="promise_in_bounds")
    return windows.reshape(n, *counts, math.prod(size) * channels)
