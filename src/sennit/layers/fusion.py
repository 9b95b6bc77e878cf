"""Neighbouring layers of a `Chain` that are cheaper to differentiate together."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.layers.conv import Conv, dense_value
from sennit.layers.pooling import GlobalMaxPool, first_peaks
from sennit.layers.weights import finish


def fused(layers: Sequence[Any]) -> list[Any]:
    result: list[Any] = []
    for layer in layers:
        last: Any = result[-1] if result else None
        is_plain_conv = type(last) is Conv and last.groups == 1 and last.activation in (None, jax.nn.relu)
        if is_plain_conv and type(layer) is GlobalMaxPool:
            result[-1] = functools.partial(_peaks_of_convolution, last, layer)
        else:
            result.append(layer)
    return result


def _peaks_of_convolution(conv: Conv, pool: GlobalMaxPool, x: Any) -> jax.Array:
    """Only one window for each output channel reaches the result, so only those windows are differentiated."""
    x = conv._input(x)
    geometry, counts = conv._geometry(x.shape[1:-1])
    *size, _, n_out = conv.weight.shape
    if min(counts) < 1 or math.prod(counts) < 4 * n_out:
        return pool(conv(x))
    constant_conv, constant_x = jax.lax.stop_gradient((conv, x))
    corners = jnp.unravel_index(first_peaks(constant_conv(constant_x))[:, 0], counts)
    offsets = np.indices(size).reshape(len(size), 1, 1, -1)
    axes = zip(corners, geometry.stride, offsets, geometry.dilation)
    places = [corner[..., None] * stride + offset * gap for corner, stride, offset, gap in axes]
    windows = jnp.pad(x, [(0, 0), *geometry.pads, (0, 0)])[(np.arange(len(x))[:, None, None], *places)]
    peaks = jnp.einsum("notc,tco->no", windows, dense_value(conv.weight).reshape(math.prod(size), -1, n_out))
    return finish(peaks.reshape(len(x), *[1] * len(size), n_out), conv.bias, conv.activation)
