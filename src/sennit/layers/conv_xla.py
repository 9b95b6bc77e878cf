"""A cross-correlation and its two gradients, as XLA's own convolutions.

All three are derivatives of one sum, `Σ images[n, stride·p + dilation·t, i] · kernel[t, i, o] · responses[n, p, o]`.
Each takes two of those arrays and gives one in the shape of the third.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sennit.layers.windows import Margins, PerAxis, positions, spans_of


class Geometry(NamedTuple):
    """Everything about a cross-correlation except its arrays."""

    stride: PerAxis
    pads: Margins
    dilation: PerAxis
    groups: int = 1


class Part(enum.IntEnum):
    """One of the three arrays."""

    IMAGES = 0
    KERNEL = 1
    RESPONSES = 2


class Correlation(NamedTuple):
    """One of the three operations, with its shapes.

    Attributes:
        images: The shape `(n, *lengths, in)`.
        kernel: The shape `(*size, in / groups, out)`.
        geometry: The strides and so on.
        wanted: Which array results. The other two are given, in the order of `Part`.
    """

    images: tuple[int, ...]
    kernel: tuple[int, ...]
    geometry: Geometry
    wanted: Part

    @property
    def spans(self) -> PerAxis:
        return spans_of(self.kernel[:-2], self.geometry.dilation)

    @property
    def responses(self) -> tuple[int, ...]:
        counts = positions(self.images[1:-1], self.spans, self.geometry.stride, self.geometry.pads)
        return self.images[0], *counts, self.kernel[-1]

    @property
    def given(self) -> list[Part]:
        return [part for part in Part if part is not self.wanted]

    def shape(self, part: Part) -> tuple[int, ...]:
        return (self.images, self.kernel, self.responses)[part]


def by_convolution(x: Array, kernel: Array, geometry: Geometry, **options: object) -> Array:
    """The responses of images to a kernel."""
    axes = "XYZ"[: x.ndim - 2]
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.stride,
        geometry.pads,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=geometry.groups,
        **options,  # type: ignore[arg-type]
    )


def by_transposition(first: Array, second: Array, task: Correlation) -> Array:
    """Any of the three, as JAX itself would write it. These are the forms that a GPU's libraries look for."""
    if task.wanted is Part.RESPONSES:
        return by_convolution(first, second, task.geometry)

    def respond(unknown: Array) -> Array:
        images, kernel = (unknown, first) if task.wanted is Part.IMAGES else (first, unknown)
        return by_convolution(images, kernel, task.geometry)

    unknown = jnp.zeros_like(second, shape=task.shape(task.wanted))
    return jax.vjp(respond, unknown)[1](second)[0]


def by_rearrangement(first: Array, second: Array, task: Correlation) -> Array:
    """Any of the three, with the channels last. Inside a loop, XLA's CPU is 30 times slower in any other order."""
    if task.wanted is Part.IMAGES:
        return _spread(first, second, task)
    if task.wanted is Part.KERNEL:
        return _match(first, second, task)
    return by_convolution(first, second, task.geometry)


def _spread(kernel: Array, responses: Array, task: Correlation) -> Array:
    stride, pads, dilation, groups = task.geometry
    *size, n_in, n_out = kernel.shape
    grouped = jnp.flip(kernel, range(len(size))).reshape(*size, n_in, groups, n_out // groups)
    reverse = jnp.swapaxes(grouped, -1, -3).reshape(*size, n_out // groups, groups * n_in)
    margins = tuple(
        (span - 1 - before, span - 1 - after + unread)
        for span, (before, after), unread in zip(task.spans, pads, _unread(task))
    )
    return by_convolution(
        responses, reverse, Geometry((1,) * len(size), margins, dilation, groups), lhs_dilation=stride
    )


def _match(images: Array, responses: Array, task: Correlation) -> Array:
    stride, pads, dilation, groups = task.geometry
    margins = tuple((before, after - unread) for (before, after), unread in zip(pads, _unread(task)))
    by_channel, as_kernel = jnp.swapaxes(images, 0, -1), jnp.moveaxis(responses, 0, -2)
    sums = by_convolution(by_channel, as_kernel, Geometry(dilation, margins, stride), batch_group_count=groups)
    return jnp.moveaxis(sums, 0, -2)


def _unread(task: Correlation) -> Sequence[int]:
    """Along each axis, how many values of the padded image lie beyond the last window."""
    axes = zip(task.images[1:-1], task.geometry.pads, task.spans, task.geometry.stride)
    return [(length + sum(pad) - span) % step for length, pad, span, step in axes]
