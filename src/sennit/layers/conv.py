"""Convolution and its transpose, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.devices.placement import on_device_of
from sennit.layers.correlation import Geometry, correlate, correlate_adjoint
from sennit.layers.tables import Table, connected
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    assemble,
    checked_activation,
    checked_bias,
    checked_weight,
    finish,
    glorot_uniform,
    new_weight,
    require_unstacked,
)
from sennit.layers.windows import Margins, Padding, Sizes, checked_padding, margins, per_axis, positions, spans_of


class _Convolution(Module):
    weight: Variable
    bias: Variable | None
    activation: Activation
    stride: tuple[int, ...]
    padding: str | Margins
    dilation: tuple[int, ...]
    groups: int

    def __init__(
        self,
        size: Sizes,
        n_in: int,
        n_out: int,
        activation: Activation = None,
        *,
        bias: Bias = True,
        stride: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
        table: Table | None = None,
        init: Initializer = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        name = type(self).__name__
        require_sizes(name, n_in=n_in, n_out=n_out, groups=groups)
        if n_in % groups or (table is not None and groups > 1):
            raise ValueError(f"{name}: groups={groups} must divide the {n_in} inputs, and be 1 if there is a table.")
        size = per_axis(name, "size", size, len(size) if isinstance(size, Sequence) else 1)
        if not 1 <= len(size) <= 3:
            raise ValueError(f"{name}: size must have 1 to 3 entries, one for each spatial axis, got {size}.")
        weight = new_weight((*size, n_in // groups, n_out), init, key)
        weight = weight if table is None else connected(name, weight.value, table)
        vars(self).update(self._checked(weight, bias, activation, stride, padding, dilation, groups))

    @classmethod
    def from_weights(
        cls,
        weight: Variable,
        bias: Bias = True,
        activation: Activation = None,
        *,
        stride: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """A layer around a `Param` of shape `(*size, n_in / groups, n_out)`, or a view of one."""
        return assemble(cls, **cls._checked(weight, bias, activation, stride, padding, dilation, groups))

    @classmethod
    def _checked(
        cls, weight: Any, bias: Bias, activation: Activation, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> dict[str, Any]:
        name = cls.__name__
        weight = checked_weight(name, weight, (3, 4, 5))
        rank, n_out = weight.ndim - 2, weight.shape[-1]
        require_sizes(name, groups=groups)
        if n_out % groups:
            raise ValueError(f"{name}: groups={groups} must divide the {n_out} outputs.")
        return {
            "weight": weight,
            "bias": checked_bias(name, bias, n_out, weight),
            "activation": checked_activation(name, activation),
            "stride": per_axis(name, "stride", stride, rank),
            "padding": checked_padding(name, padding, rank),
            "dilation": per_axis(name, "dilation", dilation, rank),
            "groups": int(groups),
        }

    def _turned(self, cls: Any, activation: Activation, bias: Bias) -> Any:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return cls.from_weights(_swap_channels(self.weight, self.groups), bias, activation, **options)

    @property
    def _name(self) -> str:
        *size, n_in, n_out = self.weight.shape
        return f"{type(self).__name__}({tuple(size)}, {n_in * self.groups}, {n_out})"

    @property
    def _spans(self) -> tuple[int, ...]:
        return spans_of(self.weight.shape[:-2], self.dilation)

    def _input(self, x: Any) -> jax.Array:
        x, rank, n_in = on_device_of(x, self.weight), len(self.stride), self.weight.shape[-2] * self.groups
        require_unstacked(type(self).__name__, self.weight, rank + 2)
        if x.ndim != rank + 2 or x.shape[-1] != n_in:
            problem = f"{self._name} needs the shape (batch, {'length, ' * rank}{n_in}), got {x.shape}."
            if rank == 1 and x.ndim in (4, 5):
                size = self.weight.shape[:1] * (x.ndim - 2)
                problem += f" For several spatial axes, give a size for each, such as {size}."
            raise ValueError(problem)
        return x

    def _geometry(self, lengths: Sequence[int]) -> tuple[Geometry, tuple[int, ...]]:
        """The cross-correlation of an image with these lengths, and the lengths of its result."""
        pads = margins(self.padding, lengths, self._spans, self.stride)
        counts = positions(lengths, self._spans, self.stride, pads)
        return Geometry(self.stride, pads, self.dilation, self.groups), counts


class Conv(_Convolution):
    """Cross-correlation of `(batch, *lengths, n_in)` with a kernel `(*size, n_in / groups, n_out)`.

    `size` has one to three entries. `padding` is `"valid"`, `"same"`, `"full"`, a number, or a number or a pair for
    each axis. With a `table` of `(input, output)` channels, the weight is sparse and holds only those connections.

    >>> sn.Conv((3, 3), 3, 8, jax.nn.relu, stride=2, padding="same")(jnp.ones((4, 32, 32, 3))).shape
    (4, 16, 16, 8)
    """

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> "ConvTranspose":
        """The tied adjoint of this layer's linear map, with a bias of its own."""
        return self._turned(ConvTranspose, activation, bias)

    def __call__(self, x: Any) -> jax.Array:
        x = self._input(x)
        geometry, counts = self._geometry(x.shape[1:-1])
        if min(counts) < 1:
            raise ValueError(f"{self._name} covers {self._spans}, more than an input of shape {x.shape}.")
        return finish(correlate(x, dense_value(self.weight), geometry), self.bias, self.activation)


class ConvTranspose(_Convolution):
    """The adjoint of a `Conv` with the same options: each input adds a copy of the kernel to the output.

    With a stride, images of several sizes give one size under `Conv`. The output has the smallest of them, or
    `stride` times the input under `"same"`; call with `size=` for another.

    >>> sn.ConvTranspose((3, 3), 8, 3, stride=2, padding="same")(jnp.ones((4, 16, 16, 8))).shape
    (4, 32, 32, 3)
    """

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> Conv:
        """The tied adjoint of this layer's linear map, with a bias of its own."""
        return self._turned(Conv, activation, bias)

    def __call__(self, x: Any, size: Sizes | None = None) -> jax.Array:
        x = self._input(x)
        counts = x.shape[1:-1]
        lengths = self._usual_lengths(counts) if size is None else per_axis(self._name, "size", size, len(counts))
        geometry, expected = self._geometry(lengths)
        if expected != counts or min(lengths) < 1:
            raise ValueError(f"{self._name} cannot turn an input of shape {x.shape} into one of size {lengths}.")
        kernel = _swap_channels(dense_value(self.weight), self.groups)
        return finish(correlate_adjoint(x, kernel, geometry, lengths), self.bias, self.activation)

    def _usual_lengths(self, counts: Sequence[int]) -> tuple[int, ...]:
        if self.padding == "same":
            return tuple(count * step for count, step in zip(counts, self.stride))
        axes = zip(counts, self.stride, self._spans, margins(self.padding, counts, self._spans, self.stride))
        return tuple((count - 1) * step + span - sum(pad) for count, step, span, pad in axes)


def dense_value(weight: Variable) -> jax.Array:
    pattern = weight.pattern
    if pattern is None:
        return weight.value
    return jnp.zeros(pattern.shape, weight.dtype).at[tuple(pattern.indices.T)].add(weight.stored, mode="drop")


def _swap_channels(kernel: Any, groups: int) -> Any:
    """The kernel of the adjoint, as an array or as a tied view."""
    *size, n_in, n_out = kernel.shape
    if groups == 1:
        return kernel.transpose((*range(len(size)), -1, -2))
    grouped = kernel.reshape((*size, n_in, groups, n_out // groups))
    return grouped.transpose((*range(len(size)), -1, -2, -3)).reshape((*size, n_out // groups, groups * n_in))
