"""Cross-correlation and its adjoint.

XLA's CPU convolution is slow, and its weight gradient is some 40 times slower again inside a loop. On the CPU the
same sums are therefore written as matrix products, whose gradients are matrix products too.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sennit.layers.windows import Margins, positions, spans_of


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
    images = jax.ShapeDtypeStruct((len(y), *lengths, kernel.shape[-2] * geometry.groups), dtype)
    return jax.linear_transpose(lambda x: correlate(x, kernel, geometry), images)(y.astype(dtype))[0]


def by_convolution(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    axes = "XYZ"[: x.ndim - 2]
    layouts = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    stride, pads, dilation, groups = geometry
    return jax.lax.conv_general_dilated(x, kernel, stride, pads, None, dilation, layouts, groups)


def by_products(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    stride, pads, dilation, groups = geometry
    size, (n_in, n_out) = kernel.shape[:-2], kernel.shape[-2:]
    counts = positions(x.shape[1:-1], spans_of(size, dilation), stride, pads)
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)])
    for axis in reversed(range(len(size))):
        reach = (counts[axis] - 1) * stride[axis] + 1
        starts = range(0, size[axis] * dilation[axis], dilation[axis])
        x = jnp.concatenate([jax.lax.slice_in_dim(x, s, s + reach, stride[axis], axis + 1) for s in starts], -1)
    taps = math.prod(size)
    if groups == 1:
        y = x.reshape(-1, taps * n_in) @ kernel.reshape(-1, n_out)
    else:
        y = jnp.einsum("ptgi,tigo->pgo", x.reshape(-1, taps, groups, n_in), kernel.reshape(taps, n_in, groups, -1))
    return y.reshape(len(x), *counts, n_out)
