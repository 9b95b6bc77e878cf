"""Convolution and its transpose, in one to three dimensions."""

from collections.abc import Sequence
from typing import Self, TypeVar

import numpy as np
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.types import ArrayInput
from sennit.layers import weights, windows
from sennit.layers.connection_tables import Table, connected
from sennit.layers.conv_primitive import correlate, correlate_adjoint
from sennit.layers.conv_xla import Geometry
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    activate,
    add_bias,
    as_input,
    dense_value,
    glorot_uniform,
)
from sennit.layers.windows import Margins, Padding, PerAxis, Sizes, per_axis

Kernel = TypeVar("Kernel", Array, np.ndarray, Variable)
Adjoint = TypeVar("Adjoint", bound="_Convolution")


class _Convolution(Module):
    """The fields and the geometry that a convolution shares with its transpose."""

    weight: Variable
    bias: Variable | None
    activation: Activation
    stride: PerAxis
    padding: str | Margins
    dilation: PerAxis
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
        key: Array | None = None,
    ) -> None:
        name = type(self).__name__
        require_sizes(name, n_in=n_in, n_out=n_out, groups=groups)
        if n_in % groups or (table is not None and groups > 1):
            raise ValueError(f"{name}: groups={groups} must divide the {n_in} inputs, and be 1 if there is a table.")
        size = per_axis(name, "size", size, windows.rank_of(size))
        if not 1 <= len(size) <= 3:
            raise ValueError(f"{name}: size must have 1 to 3 entries, one for each spatial axis, got {size}.")
        weight = weights.new_weight((*size, n_in // groups, n_out), init, key)
        if table is not None:
            weight = connected(name, weight.value, table)
        self._set_up(weight, bias, activation, stride, padding, dilation, groups)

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
        """Build a layer around an existing kernel.

        Args:
            weight: A `Param` of shape `(*size, n_in / groups, n_out)`, dense or sparse, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)`.
            activation: A function to apply last.
            stride: As for `Conv`.
            padding: As for `Conv`.
            dilation: As for `Conv`.
            groups: As for `Conv`.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with weights.building(cls) as layer:
            layer._set_up(weight, bias, activation, stride, padding, dilation, groups)
        return layer

    def _set_up(
        self,
        weight: Variable,
        bias: Bias,
        activation: Activation,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        groups: int,
    ) -> None:
        name = type(self).__name__
        self.weight = weights.checked_weight(name, weight, (3, 4, 5))
        rank = weight.ndim - 2
        n_out = weight.shape[-1]
        require_sizes(name, groups=groups)
        if n_out % groups:
            raise ValueError(f"{name}: groups={groups} must divide the {n_out} outputs.")
        self.bias = weights.checked_bias(name, bias, (n_out,), weight)
        self.activation = weights.checked_activation(name, activation)
        self.stride = per_axis(name, "stride", stride, rank)
        self.padding = windows.checked_padding(name, padding, rank)
        self.dilation = per_axis(name, "dilation", dilation, rank)
        self.groups = int(groups)

    def _adjoint(self, cls: type[Adjoint], activation: Activation, bias: Bias) -> Adjoint:
        return cls.from_weights(
            swap_channels(self.weight, self.groups),
            bias,
            activation,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )

    @property
    def _name(self) -> str:
        *size, n_in, n_out = self.weight.shape
        return f"{type(self).__name__}({tuple(size)}, {n_in * self.groups}, {n_out})"

    @property
    def _spans(self) -> PerAxis:
        return windows.spans_of(self.weight.shape[:-2], self.dilation)

    def _input(self, x: ArrayInput) -> Array:
        x = as_input(x, self.weight)
        rank = len(self.stride)
        weights.require_unstacked(type(self).__name__, self.weight, rank + 2)
        n_in = self.weight.shape[-2] * self.groups
        if x.ndim != rank + 2 or x.shape[-1] != n_in:
            problem = f"{self._name} needs the shape (batch, {'length, ' * rank}{n_in}), got {x.shape}."
            if rank == 1 and x.ndim in (4, 5):
                size = self.weight.shape[:1] * (x.ndim - 2)
                problem += f" For several spatial axes, give a size for each, such as {size}."
            raise ValueError(problem)
        return x

    def _geometry(self, lengths: Sequence[int]) -> tuple[Geometry, PerAxis]:
        """The cross-correlation of an image with these lengths, and the lengths of its result."""
        pads = windows.margins(self.padding, lengths, self._spans, self.stride)
        counts = windows.positions(lengths, self._spans, self.stride, pads)
        return Geometry(self.stride, pads, self.dilation, self.groups), counts


class Conv(_Convolution):
    """Cross-correlation: `y[p] = activation(Σₜ x[stride·p + dilation·t] @ weight[t] + bias)` on the padded input.

    Args:
        size: The kernel's length along each of 1 to 3 spatial axes. A lone number means one axis.
        n_in: The number of input channels.
        n_out: The number of output channels.
        activation: A function to apply last.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)` to share.
        stride: The step between windows: a number, or one for each axis.
        padding: The zeros around the input: `"valid"` for none, `"same"` for `⌈length / stride⌉` outputs (an odd
            zero goes at the end), `"full"` for every overlap, a number, or a number or a `(before, after)` pair
            for each axis.
        dilation: The step between the kernel's taps: a number, or one for each axis.
        groups: Splits the inputs and the outputs into this many separate convolutions.
        table: The `(input, output)` pairs of channels that are connected, as from `random_table`. The weight is then
            sparse: an absent connection is no parameter, and no optimiser can create it. The arithmetic and the
            initial values are those of the full kernel, so a table saves no time.
        init: Draws the weight, of shape `(*size, n_in / groups, n_out)`. Glorot uniform by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
        >>> sn.Conv((3, 3), 3, 8, jax.nn.relu, stride=2, padding="same")(jnp.ones((4, 32, 32, 3))).shape
        (4, 16, 16, 8)
    """

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> "ConvTranspose":
        """Build the adjoint of this layer's linear map, as the decoder of a tied autoencoder is.

        Args:
            activation: The new layer's activation.
            bias: The new layer's own bias: True, False or a `Param` of shape `(n_in,)`.

        Returns:
            A `ConvTranspose` from `n_out` channels to `n_in`, whose weight is tied to this one's.
        """
        return self._adjoint(ConvTranspose, activation, bias)

    def __call__(self, x: ArrayInput) -> Array:
        """Map `x` of shape `(batch, *lengths, n_in)` to `(batch, *positions, n_out)`."""
        x = self._input(x)
        geometry, counts = self._geometry(x.shape[1:-1])
        if any(count < 1 for count in counts):
            raise ValueError(f"{self._name} covers {self._spans}, more than an input of shape {x.shape}.")
        y = correlate(x, dense_value(self.weight), geometry)
        return activate(add_bias(y, self.bias), self.activation)


class ConvTranspose(_Convolution):
    """The adjoint of a `Conv` with the same options: each input adds a copy of the kernel to the output.

    Before the padding is cut off, `y[stride·p + dilation·t] += x[p] @ weight[t]`. The bias and the activation follow.

    Args:
        size: The kernel's length along each of 1 to 3 spatial axes. A lone number means one axis.
        n_in: The number of input channels.
        n_out: The number of output channels.
        activation: A function to apply last.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_out,)` to share.
        stride: The step between copies of the kernel.
        padding: The margins to cut from the output, written as for `Conv`.
        dilation: The step between the kernel's taps.
        groups: Splits the inputs and the outputs into this many separate convolutions.
        table: The `(input, output)` pairs of channels that are connected, as for `Conv`.
        init: Draws the weight, of shape `(*size, n_in / groups, n_out)`. Glorot uniform by default.
        key: A random key for `init`. By default, the next of `sn.seed`'s stream.

    Example:
        >>> sn.ConvTranspose((3, 3), 8, 3, stride=2, padding="same")(jnp.ones((4, 16, 16, 8))).shape
        (4, 32, 32, 3)
    """

    def transposed(self, activation: Activation = None, *, bias: Bias = True) -> Conv:
        """Build the convolution of which this layer is the adjoint.

        Args:
            activation: The new layer's activation.
            bias: The new layer's own bias: True, False or a `Param` of shape `(n_in,)`.

        Returns:
            A `Conv` from `n_out` channels to `n_in`, whose weight is tied to this one's.
        """
        return self._adjoint(Conv, activation, bias)

    def __call__(self, x: ArrayInput, size: Sizes | None = None) -> Array:
        """Spread each position of `x` over the output.

        Args:
            x: An array of shape `(batch, *positions, n_in)`.
            size: The output's lengths. With a stride, images of several sizes give one size under `Conv`. The
                default is the smallest of them, or `stride` times the input under `"same"`.

        Returns:
            An array of shape `(batch, *lengths, n_out)`.
        """
        x = self._input(x)
        counts = x.shape[1:-1]
        lengths = self._usual_lengths(counts) if size is None else per_axis(self._name, "size", size, len(counts))
        geometry, expected_counts = self._geometry(lengths)
        if expected_counts != counts or any(length < 1 for length in lengths):
            raise ValueError(f"{self._name} cannot turn an input of shape {x.shape} into one of size {lengths}.")
        kernel = swap_channels(dense_value(self.weight), self.groups)
        y = correlate_adjoint(x, kernel, geometry, lengths)
        return activate(add_bias(y, self.bias), self.activation)

    def _usual_lengths(self, counts: Sequence[int]) -> PerAxis:
        if self.padding == "same":
            return tuple(count * step for count, step in zip(counts, self.stride))
        pads = windows.margins(self.padding, counts, self._spans, self.stride)
        axes = zip(counts, self.stride, self._spans, pads)
        return tuple((count - 1) * step + span - sum(pad) for count, step, span, pad in axes)


def swap_channels(kernel: Kernel, groups: int) -> Kernel:
    """The kernel of the adjoint, in which each group's inputs are its outputs. Of a `Param`, it is a tied view."""
    *size, n_in, n_out = kernel.shape
    spatial: range = range(kernel.ndim - 2)
    if groups == 1:
        return kernel.transpose((*spatial, -1, -2))
    grouped = kernel.reshape((*size, n_in, groups, n_out // groups))
    swapped = grouped.transpose((*spatial, -1, -2, -3))
    return swapped.reshape((*size, n_out // groups, groups * n_in))
