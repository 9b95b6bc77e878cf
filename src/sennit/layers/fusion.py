"""Neighbouring layers of a `Chain` that are cheaper to differentiate together."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.types import ArrayInput, PyTree
from sennit.layers.conv import Conv
from sennit.layers.correlation import Geometry
from sennit.layers.maxima import first_peaks
from sennit.layers.pooling import GlobalMaxPool
from sennit.layers.weights import activate, add_bias, dense_value


def fused(layers: Sequence[Callable[..., PyTree]]) -> list[Callable[..., PyTree]]:
    """`layers`, with one function in place of each plain `Conv` and the `GlobalMaxPool` that follows it."""
    result: list[Callable[..., PyTree]] = []
    for layer in layers:
        if type(layer) is GlobalMaxPool and result and _is_plain_conv(previous := result[-1]):
            result[-1] = functools.partial(_peaks_of_convolution, previous, layer)
        else:
            result.append(layer)
    return result


def _is_plain_conv(layer: object) -> TypeGuard[Conv]:
    return type(layer) is Conv and layer.groups == 1 and layer.activation in (None, jax.nn.relu)


def _peaks_of_convolution(conv: Conv, pool: GlobalMaxPool, x: ArrayInput) -> Array:
    """Only one window for each output channel reaches the result, so only those windows are differentiated."""
    x = conv._input(x)
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return pool(conv(x))
    geometry, counts = conv._geometry(x.shape[1:-1])
    *size, n_in, n_out = conv.weight.shape
    skips_most_windows = min(counts) >= 1 and math.prod(counts) >= 4 * n_out
    if not skips_most_windows:
        return pool(conv(x))

    constant_conv, constant_x = jax.lax.stop_gradient((conv, x))
    winners = first_peaks(constant_conv(constant_x))[:, 0]
    windows = _windows_at(x, jnp.unravel_index(winners, counts), size, geometry)
    kernel = dense_value(conv.weight).reshape(math.prod(size), n_in, n_out)
    peaks = jnp.einsum("notc,tco->no", windows, kernel).reshape(len(x), *[1] * len(size), n_out)
    return activate(add_bias(peaks, conv.bias), conv.activation)


def _windows_at(x: Array, positions: Sequence[Array], size: Sequence[int], geometry: Geometry) -> Array:
    """The windows `(n, n_out, taps, channels)` at these positions: one `(n, n_out)` array for each spatial axis."""
    taps = np.indices(size).reshape(len(size), 1, 1, -1)
    axes = zip(positions, geometry.stride, taps, geometry.dilation)
    pixels = [position[..., None] * step + tap * gap for position, step, tap, gap in axes]
    images = np.arange(len(x))[:, None, None]
    padded = jnp.pad(x, [(0, 0), *geometry.pads, (0, 0)])
    return padded[(images, *pixels)]
