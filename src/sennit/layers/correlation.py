"""Cross-correlation and its adjoint, by the method that suits the arrays' device.

XLA's CPU convolution is slow, and its weight gradient is some 40 times slower again inside a loop. On the CPU the
same sums are therefore written as matrix products, whose gradients are matrix products too.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from sennit.core.arrays import widened
from sennit.layers.unfolding import unfold
from sennit.layers.windows import Margins, PerAxis, divide_up, positions, spans_of

# Windows are cut for this many values at a time, which keeps them in the cache.
_WINDOW_VALUES = 1 << 20


class Geometry(NamedTuple):
    """Everything about a cross-correlation except its two arrays."""

    stride: PerAxis
    pads: Margins
    dilation: PerAxis
    groups: int = 1


# Compiled, because an eager `platform_dependent` asks the default device and not the arrays'.
@functools.partial(jax.jit, static_argnums=2, inline=True)
def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Images `(n, *lengths, in)` with a kernel `(*size, in / groups, out)`."""
    dtype = jnp.result_type(x, kernel)
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    # The products are planned from the shape, which an exported function may not know.
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return by_convolution(x, kernel, geometry)
    by_platform = functools.partial(
        jax.lax.platform_dependent,
        cpu=functools.partial(by_products, geometry=geometry),
        default=functools.partial(by_convolution, geometry=geometry),
    )
    # The backward pass needs only the two inputs. Without this, it would be handed a copy for each platform.
    return jax.checkpoint(by_platform, prevent_cse=False)(x, kernel)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _adjoint(y: Array, kernel: Array, geometry: Geometry, lengths: PerAxis) -> Array:
    dtype = jnp.result_type(y, kernel)
    images = jnp.zeros((y.shape[0], *lengths, kernel.shape[-2] * geometry.groups), dtype)
    _, pull_back = jax.vjp(lambda x: correlate(x, kernel, geometry), images)
    return pull_back(y.astype(dtype))[0]


def correlate_adjoint(y: Array, kernel: Array, geometry: Geometry, lengths: PerAxis) -> Array:
    """The transpose of `correlate` on images with these lengths."""
    return _adjoint(y, kernel, geometry, tuple(lengths))


def convolves_on_cpu(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether a trace, compiled for the CPU, would run XLA's own convolution."""
    return any(
        equation.primitive.name == "conv_general_dilated" or any(map(convolves_on_cpu, _parts_run_on_cpu(equation)))
        for equation in jaxpr.eqns
    )


def _parts_run_on_cpu(equation: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    """The traces inside an operation, less the branches of a `platform_dependent` that serve other devices."""
    for branch, platforms in zip(equation.params.get("branches", ()), equation.params.get("branches_platforms") or ()):
        if platforms is None or "cpu" in platforms:
            return [branch]
    return [part for part in jax.tree.leaves(list(equation.params.values())) if hasattr(part, "eqns")]


def by_convolution(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """`correlate` by XLA's own operation."""
    axes = "XYZ"[: x.ndim - 2]
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.stride,
        geometry.pads,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=geometry.groups,
    )


def by_products(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """`correlate` by matrix products."""
    taps, n_in, n_out = kernel.shape[-3:]
    is_wide_for_its_image = x.ndim > 3 and taps >= 5 and x.shape[-2] <= 4 * taps
    has_few_channels = min(n_in, n_out) <= 4
    if is_wide_for_its_image and has_few_channels and geometry.groups == 1:
        return _by_bands(x, kernel, geometry)
    return _by_windows(x, kernel, geometry)


def _by_windows(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Every window times the kernel, for a few images at a time."""
    # The windows are many times the size of the image, and quicker to cut again than to keep.
    products = jax.checkpoint(functools.partial(_window_products, geometry=geometry))
    size = kernel.shape[:-2]
    counts = positions(x.shape[1:-1], spans_of(size, geometry.dilation), geometry.stride, geometry.pads)
    values_per_image = math.prod(counts) * math.prod(size) * x.shape[-1]
    images_per_chunk = max(1, _WINDOW_VALUES // values_per_image)
    if len(x) <= 2 * images_per_chunk:
        return products(x, kernel)
    # The loop adds up the kernel's gradient in this dtype. In half precision, the sum would soon stop growing.
    wide = widened(kernel)
    y = jax.lax.map(lambda chunk: products(chunk, wide.astype(kernel.dtype)), _chunks(x, images_per_chunk))
    return y.reshape(-1, *counts, kernel.shape[-1])[: len(x)]


def _chunks(x: Array, most: int) -> Array:
    """The batch as equal chunks of at most `most` images. It is padded only if no count nearby divides it."""
    fewest = divide_up(len(x), most)
    divisors = (count for count in range(fewest, 2 * fewest) if len(x) % count == 0)
    count = next(divisors, fewest)
    padded = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(count, -1, *x.shape[1:])


def _window_products(x: Array, kernel: Array, geometry: Geometry) -> Array:
    stride, pads, dilation, groups = geometry
    *size, n_in, n_out = kernel.shape
    taps = math.prod(size)
    windows = unfold(jnp.pad(x, [(0, 0), *pads, (0, 0)]), tuple(size), stride, dilation)
    if groups == 1:
        y = windows.reshape(-1, taps * n_in) @ kernel.reshape(-1, n_out)
    else:
        y = jnp.einsum(
            "ptgi,tigo->pgo", windows.reshape(-1, taps, groups, n_in), kernel.reshape(taps, n_in, groups, -1)
        )
    return y.reshape(*windows.shape[:-1], n_out)


def _by_bands(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """For wide filters on small patches: a whole row becomes channels, and the kernel's rows banded matrices.

    That multiplies by many zeros, but in products of a shape that runs several times faster.
    """
    stride, pads, dilation, _ = geometry
    *size, taps, n_in, n_out = kernel.shape
    width = x.shape[-2]
    (count,) = positions([width], spans_of([taps], dilation[-1:]), stride[-1:], pads[-1:])

    # The band has a one where this tap, at this position of the output, reads this column of the input.
    tap, column, position = np.ogrid[:taps, :width, :count]
    band = (column == position * stride[-1] + tap * dilation[-1] - pads[-1][0]).astype(kernel.dtype)
    banded = jnp.einsum("tcp,...tio->...cipo", band, kernel).reshape(*size, width * n_in, count * n_out)

    rows = x.reshape(*x.shape[:-2], width * n_in)
    y = _by_windows(rows, banded, Geometry(stride[:-1], pads[:-1], dilation[:-1]))
    return y.reshape(*y.shape[:-1], count, n_out)
