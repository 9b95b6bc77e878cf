"""Cross-correlation and its adjoint.

XLA's CPU convolution is slow, and its weight gradient is some 40 times slower again inside a loop. On the CPU the
same sums are therefore written as matrix products, whose gradients are matrix products too.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.layers.windows import Margins, positions, spans_of

# Windows are cut for this many values at a time, which keeps them in the cache.
_WINDOW_VALUES = 1 << 20
Axes = tuple[int, ...]


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    pads: Margins
    dilation: tuple[int, ...]
    groups: int = 1


def correlate(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Images `(n, *lengths, in)` with a kernel `(*size, in / groups, out)`."""
    dtype = jnp.result_type(x, kernel)
    method = by_products if jax.default_backend() == "cpu" else by_convolution
    return method(x.astype(dtype), kernel.astype(dtype), geometry)


def correlate_adjoint(y: jax.Array, kernel: jax.Array, geometry: Geometry, lengths: tuple[int, ...]) -> jax.Array:
    """The transpose of `correlate` on images with these lengths."""
    dtype = jnp.result_type(y, kernel)
    images = jnp.zeros((len(y), *lengths, kernel.shape[-2] * geometry.groups), dtype)
    return jax.vjp(lambda x: correlate(x, kernel, geometry), images)[1](y.astype(dtype))[0]


def by_convolution(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    axes = "XYZ"[: x.ndim - 2]
    layouts = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    stride, pads, dilation, groups = geometry
    return jax.lax.conv_general_dilated(x, kernel, stride, pads, None, dilation, layouts, groups)


def by_products(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    taps, n_in, n_out = kernel.shape[-3:]
    is_patch = x.ndim > 3 and taps >= 5 and x.shape[-2] <= 4 * taps and min(n_in, n_out) <= 4
    return (_by_bands if is_patch and geometry.groups == 1 else _by_windows)(x, kernel, geometry)


def _by_windows(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    stride, pads, dilation, groups = geometry
    size, (n_in, n_out) = kernel.shape[:-2], kernel.shape[-2:]
    taps = math.prod(size)

    # The windows are many times the size of the image, and quicker to cut again than to keep.
    @jax.checkpoint
    def products(x: jax.Array, kernel: jax.Array) -> jax.Array:
        windows = _windows(jnp.pad(x, [(0, 0), *pads, (0, 0)]), size, stride, dilation)
        if groups == 1:
            y = windows.reshape(-1, taps * n_in) @ kernel.reshape(-1, n_out)
        else:
            grouped = windows.reshape(-1, taps, groups, n_in), kernel.reshape(taps, n_in, groups, -1)
            y = jnp.einsum("ptgi,tigo->pgo", *grouped)
        return y.reshape(*windows.shape[:-1], n_out)

    counts = positions(x.shape[1:-1], spans_of(size, dilation), stride, pads)
    most = max(1, _WINDOW_VALUES // (math.prod(counts) * taps * x.shape[-1]))
    if len(x) <= 2 * most:
        return products(x, kernel)
    chunks = -(-len(x) // most)
    chunks = next((count for count in range(chunks, 2 * chunks) if len(x) % count == 0), chunks)
    parts = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, -1, *x.shape[1:])
    # The loop adds up the kernel's gradient in this dtype. In half precision, the sum would soon stop growing.
    wide = widened(kernel)
    y = jax.lax.map(lambda part: products(part, wide.astype(kernel.dtype)), parts)
    return y.reshape(-1, *counts, n_out)[: len(x)]


def _by_bands(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """For wide filters on small patches: a whole row becomes channels, and the kernel's rows banded matrices.

    That multiplies by many zeros, but in products of a shape that runs several times faster.
    """
    stride, pads, dilation, _ = geometry
    width, (*size, taps, n_in, n_out) = x.shape[-2], kernel.shape
    (count,) = positions([width], spans_of([taps], dilation[-1:]), stride[-1:], pads[-1:])
    tap, column, position = np.ogrid[:taps, :width, :count]
    band = (column == position * stride[-1] + tap * dilation[-1] - pads[-1][0]).astype(kernel.dtype)
    banded = jnp.einsum("tcp,...tio->...cipo", band, kernel).reshape(*size, width * n_in, count * n_out)
    rows = x.reshape(*x.shape[:-2], width * n_in)
    y = _by_windows(rows, banded, Geometry(stride[:-1], pads[:-1], dilation[:-1]))
    return y.reshape(*y.shape[:-1], count, n_out)


def _sliced_windows(x: jax.Array, size: Axes, stride: Axes, dilation: Axes) -> jax.Array:
    """Every window as a row, `(n, *positions, taps × channels)`. The transpose of this is a few padded sums."""
    for axis in reversed(range(len(size))):
        reach = x.shape[axis + 1] - (size[axis] - 1) * dilation[axis]
        starts = range(0, size[axis] * dilation[axis], dilation[axis])
        x = jnp.concatenate([jax.lax.slice_in_dim(x, s, s + reach, stride[axis], axis + 1) for s in starts], -1)
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _windows(x: jax.Array, size: Axes, stride: Axes, dilation: Axes) -> jax.Array:
    """The same by one gather, which is several times faster, but whose own transpose is a slow scatter."""
    if max(dilation) > 1:
        return _sliced_windows(x, size, stride, dilation)
    n, *lengths, channels = x.shape
    counts = positions(lengths, size, stride, ((0, 0),) * len(size))
    steps = (1, *stride[:-1], stride[-1] * channels)
    corners = jnp.stack(
        [jax.lax.broadcasted_iota(jnp.int32, (n, *counts), axis) * step for axis, step in enumerate(steps)], -1
    )
    axes = tuple(range(len(steps)))
    numbers = jax.lax.GatherDimensionNumbers(axes[1:], (0,), axes)
    rows = x.reshape(n, *lengths[:-1], lengths[-1] * channels)
    windows = jax.lax.gather(
        rows, corners.reshape(-1, len(steps)), numbers, (1, *size[:-1], size[-1] * channels), mode="promise_in_bounds"
    )
    return windows.reshape(n, *counts, math.prod(size) * channels)


@_windows.defjvp
def _windows_jvp(size: Axes, stride: Axes, dilation: Axes, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _windows(primals[0], size, stride, dilation), _sliced_windows(tangents[0], size, stride, dilation)
