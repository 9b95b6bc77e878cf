"""Normalisation layers. Channels come last.

Statistics are computed and kept in at least float32, whatever the dtypes of the input and the weights. An input in
half precision comes back in its own dtype, so that a model may keep these layers' weights in float32.
"""

import abc
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import committed_device, widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State, Variable
from sennit.core.types import ArrayInput
from sennit.layers import weights
from sennit.layers.weights import Activation, Bias, Initializer, as_input, building

_ones = jax.nn.initializers.ones
_MOMENTUM = 0.1


class _Norm(Module):
    """Check the input, normalise it in a wide dtype, then scale, shift and activate."""

    weight: Variable | None
    bias: Variable | None
    activation: Activation
    shape: tuple[int, ...]
    eps: float

    def _set_up_new(
        self,
        shape: int | Sequence[int],
        activation: Activation,
        eps: float,
        affine: bool,
        bias: Bias,
        init: Initializer,
        key: Array | None,
    ) -> None:
        name = type(self).__name__
        sizes = _checked_shape(name, shape)
        if affine:
            self._set_up_around(weights.new_weight(sizes, init, key), (len(sizes),), bias, activation, eps)
            return
        if init is not _ones or not isinstance(bias, bool | None):
            raise ValueError(
                f"{name}: with affine=False there is no weight to initialise and no bias. Pass affine=True."
            )
        self.weight = None
        self.bias = None
        self._set_options(activation, sizes, eps)

    def _set_up_around(
        self, weight: Variable, ranks: tuple[int, ...], bias: Bias, activation: Activation, eps: float
    ) -> None:
        name = type(self).__name__
        self.weight = weights.checked_weight(name, weight, ranks)
        self.bias = weights.checked_bias(name, bias, weight.shape, weight)
        self._set_options(activation, weight.shape, eps)

    def _set_options(self, activation: Activation, shape: tuple[int, ...], eps: float) -> None:
        name = type(self).__name__
        if not eps >= 0:
            raise ValueError(f"{name}: eps must not be negative, got {eps!r}.")
        self.activation = weights.checked_activation(name, activation)
        self.shape = shape
        self.eps = float(eps)

    @abc.abstractmethod
    def _normalised(self, x: Array) -> Array: ...

    def _anchor(self) -> Variable | None:
        """The array whose device the input moves to."""
        return self.weight

    def _label(self) -> str:
        size = self.shape[0] if len(self.shape) == 1 else self.shape
        return f"{type(self).__name__}({size})"

    def _trailing_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    def _require_batch(self, x: Array, spatial_axes: int = 0) -> None:
        if x.ndim < 2 + spatial_axes:
            axes = "batch, *size, channels" if spatial_axes else "batch, ..., channels"
            raise ValueError(f"{self._label()} needs an input of shape ({axes}), got shape {x.shape}.")

    def __call__(self, x: ArrayInput) -> Array:
        """Normalise `x`, whose shape ends in the layer's. The result has the same shape.

        An input in half precision keeps its dtype. Any other is promoted with the weights.
        """
        x = as_input(x, self._anchor())
        if x.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"{self._label()} needs an input whose shape ends in {self.shape}, got shape {x.shape}.")
        parameters = [part for part in (self.weight, self.bias) if part is not None]
        for part in parameters:
            if part.shape != self.shape:
                raise ValueError(f"{self._label()} has a parameter of shape {part.shape}. If stacked, use jax.vmap.")
        promoted = jnp.result_type(x.dtype, *(part.dtype for part in parameters), float)

        y = self._normalised(x.astype(jnp.promote_types(promoted, jnp.float32)))
        # Widened before broadcasting, so that their gradients are summed in the wide dtype.
        if self.weight is not None:
            y = y * jnp.broadcast_to(self.weight.value.astype(y.dtype), y.shape)
        if self.bias is not None:
            y = y + jnp.broadcast_to(self.bias.value.astype(y.dtype), y.shape)

        stays_half = x.dtype in (jnp.float16, jnp.bfloat16) and not jnp.iscomplexobj(y)
        return weights.activate(y.astype(x.dtype if stays_half else promoted), self.activation)


class _TrackingNorm(_Norm):
    """A normalisation that may keep running statistics for test mode."""

    running_mean: Variable | None
    running_var: Variable | None
    momentum: float
    training: bool

    def _set_up_tracking(self, momentum: float, track_stats: bool) -> None:
        name = type(self).__name__
        if not 0 <= momentum <= 1:
            raise ValueError(f"{name}: momentum is the weight of each new batch, from 0 to 1, but got {momentum!r}.")
        if momentum != _MOMENTUM and not track_stats:
            warnings.warn(
                f"{name}: momentum={momentum} has no effect without running statistics. Pass track_stats=True.",
                stacklevel=4,
            )
        self.running_mean = self._new_statistic(0) if track_stats else None
        self.running_var = self._new_statistic(1) if track_stats else None
        self.momentum = float(momentum)
        self.training = False

    def _new_statistic(self, start: float) -> State:
        if self.weight is None:
            return State(jnp.full(self.shape, start, float), full_precision=True)
        dtype = jnp.promote_types(self.weight.dtype, jnp.float32)
        device = committed_device(self.weight.stored)
        return State(jnp.full(self.shape, start, dtype, device=device), full_precision=True)

    @abc.abstractmethod
    def _axes(self, x: Array) -> tuple[int, ...]:
        """The axes that one mean and one variance are taken over."""

    def _anchor(self) -> Variable | None:
        return self.running_mean if self.weight is None else self.weight

    def _normalised(self, x: Array) -> Array:
        axes = self._axes(x)
        if self.running_mean is None or self.running_var is None:
            return self._measured(x, axes).values
        if not self.training:
            mean = jnp.expand_dims(widened(self.running_mean.value), range(x.ndim - 1))
            variance = jnp.expand_dims(widened(self.running_var.value), range(x.ndim - 1))
            return (x - mean) * jax.lax.rsqrt(variance + self.eps)
        batch = self._measured(x, axes)
        count = math.prod(x.shape[axis] for axis in axes)
        self._track(self.running_mean, batch.mean)
        self._track(self.running_var, batch.variance * (count / (count - 1)))
        return batch.values

    def _measured(self, x: Array, axes: tuple[int, ...]) -> "_Standardised":
        if x.size == 0 or all(x.shape[axis] == 1 for axis in axes):
            raise ValueError(
                f"{self._label()} needs more than one value per channel to measure a variance, but got shape "
                f"{x.shape}. For a short last batch, drop it; for prediction, use running statistics in sn.testmode."
            )
        return _standardised(x, axes, self.eps)

    def _track(self, running: Variable, measured: Array) -> None:
        average = jax.lax.stop_gradient(measured).reshape(-1, *self.shape).mean(0)
        running.value = (1 - self.momentum) * widened(running.value) + self.momentum * average


class BatchNorm(_TrackingNorm):
    """`activation(weight · (x − μ) / √(σ² + eps) + bias)`, with μ and σ² taken over all axes but the last.

    Training mode uses the batch's mean and biased variance, and moves `running_mean` and `running_var` towards the
    mean and the unbiased variance. Test mode uses the running values, which stay float32 under `sn.f16` and
    `sn.bf16`. A batch with one value per channel has no variance, and is an error.

    Args:
        n: The number of channels.
        activation: A function to apply last.
        momentum: The weight of each new batch in the running statistics, as in PyTorch. Keras's and Flax's
            momentum is 1 minus this.
        eps: Added to the variance.
        affine: Whether there is a weight and a bias, of shape `(n,)`.
        bias: True for a bias of zeros, False for none, or a `Param` to share.
        track_stats: Whether to keep running statistics. Without them, test mode uses the batch's too.
        init: Draws the weight. It is ones by default.
        key: A random key for `init`.

    Example:
        >>> y, layer = sn.apply(sn.trainmode(sn.BatchNorm(1, momentum=0.5)), jnp.array([[1.0], [3.0]]))
        >>> layer.running_mean.tolist(), layer.running_var.tolist()
        ([1.0], [1.5])
    """

    def __init__(
        self,
        n: int,
        activation: Activation = None,
        *,
        momentum: float = _MOMENTUM,
        eps: float = 1e-5,
        affine: bool = True,
        bias: Bias = True,
        track_stats: bool = True,
        init: Initializer = _ones,
        key: Array | None = None,
    ) -> None:
        require_sizes("BatchNorm", n=n)
        self._set_up_new(n, activation, eps, affine, bias, init, key)
        self._set_up_tracking(momentum, track_stats)

    @classmethod
    def from_weights(
        cls,
        weight: Variable,
        bias: Bias = True,
        activation: Activation = None,
        *,
        momentum: float = _MOMENTUM,
        eps: float = 1e-5,
        track_stats: bool = True,
    ) -> Self:
        """Build a layer around existing gains.

        Args:
            weight: A `Param` of shape `(n,)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n,)`.
            activation: A function to apply last.
            momentum: The weight of each new batch in the running statistics.
            eps: Added to the variance.
            track_stats: Whether to keep running statistics.

        Returns:
            A layer that is tied to every other user of `weight`, with running statistics of its own.
        """
        with building(cls) as layer:
            layer._set_up_around(weight, (1,), bias, activation, eps)
            layer._set_up_tracking(momentum, track_stats)
        return layer

    def _axes(self, x: Array) -> tuple[int, ...]:
        # Running statistics apply to a lone example too, as under `jax.vmap`.
        if self.training or self.running_mean is None:
            self._require_batch(x)
        return tuple(range(x.ndim - 1))


class InstanceNorm(_TrackingNorm):
    """`(x − μ) / √(σ² + eps)`, with μ and σ² taken over the spatial axes of each channel of each example.

    As in Flux and PyTorch, it has neither parameters nor running statistics by default.

    Args:
        n: The number of channels.
        activation: A function to apply last.
        momentum: The weight of each new batch in the running statistics.
        eps: Added to the variance.
        affine: Whether to multiply by a weight and add a bias, of shape `(n,)`.
        bias: With `affine`: True for a bias of zeros, False for none, or a `Param` to share.
        track_stats: Whether to keep running statistics, averaged over the batch, and use them in test mode.
        init: With `affine`, draws the weight. It is ones by default.
        key: A random key for `init`.

    Example:
        >>> sn.InstanceNorm(1, eps=0)(jnp.array([[[1.0], [3.0]]])).ravel().tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        n: int,
        activation: Activation = None,
        *,
        momentum: float = _MOMENTUM,
        eps: float = 1e-5,
        affine: bool = False,
        bias: Bias = True,
        track_stats: bool = False,
        init: Initializer = _ones,
        key: Array | None = None,
    ) -> None:
        require_sizes("InstanceNorm", n=n)
        self._set_up_new(n, activation, eps, affine, bias, init, key)
        self._set_up_tracking(momentum, track_stats)

    @classmethod
    def from_weights(
        cls,
        weight: Variable,
        bias: Bias = True,
        activation: Activation = None,
        *,
        momentum: float = _MOMENTUM,
        eps: float = 1e-5,
        track_stats: bool = False,
    ) -> Self:
        """Build an affine layer around existing gains.

        Args:
            weight: A `Param` of shape `(n,)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n,)`.
            activation: A function to apply last.
            momentum: The weight of each new batch in the running statistics.
            eps: Added to the variance.
            track_stats: Whether to keep running statistics.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with building(cls) as layer:
            layer._set_up_around(weight, (1,), bias, activation, eps)
            layer._set_up_tracking(momentum, track_stats)
        return layer

    def _axes(self, x: Array) -> tuple[int, ...]:
        self._require_batch(x, spatial_axes=1)
        return tuple(range(1, x.ndim - 1))


class GroupNorm(_Norm):
    """`activation(weight · (x − μ) / √(σ² + eps) + bias)`, with μ and σ² for each group of channels of each example.

    The number of channels comes first, as in Flux and every other layer here. PyTorch's order is an error.

    Args:
        n: The number of channels.
        groups: The number of runs of adjacent channels, which must divide `n`. Each spans all spatial axes.
        activation: A function to apply last.
        eps: Added to the variance.
        affine: Whether there is a weight and a bias, of shape `(n,)`.
        bias: True for a bias of zeros, False for none, or a `Param` to share.
        init: Draws the weight. It is ones by default.
        key: A random key for `init`.

    Example:
        >>> sn.GroupNorm(4, groups=2, eps=0)(jnp.array([[1.0, 3.0, 10.0, 14.0]])).tolist()
        [[-1.0, 1.0, -1.0, 1.0]]
    """

    groups: int

    def __init__(
        self,
        n: int,
        groups: int,
        activation: Activation = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: Bias = True,
        init: Initializer = _ones,
        key: Array | None = None,
    ) -> None:
        groups = _checked_groups(n, groups)
        self._set_up_new(n, activation, eps, affine, bias, init, key)
        self.groups = groups

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = True, activation: Activation = None, *, groups: int, eps: float = 1e-5
    ) -> Self:
        """Build a layer around existing gains.

        Args:
            weight: A `Param` of shape `(n,)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n,)`.
            activation: A function to apply last.
            groups: The number of runs of adjacent channels.
            eps: Added to the variance.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with building(cls) as layer:
            layer._set_up_around(weight, (1,), bias, activation, eps)
            layer.groups = _checked_groups(weight.shape[0], groups)
        return layer

    def _normalised(self, x: Array) -> Array:
        self._require_batch(x)
        batch, *lengths, channels = x.shape
        grouped = x.reshape(batch, math.prod(lengths), self.groups, channels // self.groups)
        return _standardised(grouped, (1, 3), self.eps).values.reshape(x.shape)


class LayerNorm(_Norm):
    """`activation(weight · (x − μ) / √(σ² + eps) + bias)`, with μ and σ² taken over the trailing axes.

    Args:
        shape: The length of the last axis, or the lengths of several trailing axes.
        activation: A function to apply last.
        eps: Added to the variance.
        affine: Whether there is a weight and a bias, of shape `shape`.
        bias: True for a bias of zeros, False for none, or a `Param` to share.
        init: Draws the weight. It is ones by default.
        key: A random key for `init`.

    Example:
        >>> sn.LayerNorm(2, eps=0)(jnp.array([[1.0, 3.0]])).tolist()
        [[-1.0, 1.0]]
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        activation: Activation = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: Bias = True,
        init: Initializer = _ones,
        key: Array | None = None,
    ) -> None:
        self._set_up_new(shape, activation, eps, affine, bias, init, key)

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = True, activation: Activation = None, *, eps: float = 1e-5
    ) -> Self:
        """Build a layer around existing gains.

        Args:
            weight: A `Param` with the shape of the normalised axes, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of that shape.
            activation: A function to apply last.
            eps: Added to the variance.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with building(cls) as layer:
            layer._set_up_around(weight, (1, 2, 3, 4), bias, activation, eps)
        return layer

    def _normalised(self, x: Array) -> Array:
        return _standardised(x, self._trailing_axes(), self.eps).values


class RMSNorm(_Norm):
    """`activation(weight · x / √(mean(x²) + eps))`, with the mean taken over the trailing axes.

    Args:
        shape: The length of the last axis, or the lengths of several trailing axes.
        activation: A function to apply last.
        eps: Added to the mean square. The default is float32's machine epsilon, as in PyTorch.
        affine: Whether there is a weight, of shape `shape`.
        bias: False for no bias, True for one of zeros, or a `Param` to share.
        init: Draws the weight. It is ones by default.
        key: A random key for `init`.

    Example:
        >>> sn.RMSNorm(2, eps=0)(jnp.array([[2.0, -2.0]])).tolist()
        [[1.0, -1.0]]
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        activation: Activation = None,
        *,
        eps: float = 2.0**-23,
        affine: bool = True,
        bias: Bias = False,
        init: Initializer = _ones,
        key: Array | None = None,
    ) -> None:
        if bias is True and not affine:
            warnings.warn("RMSNorm: bias=True has no effect with affine=False. Pass affine=True.", stacklevel=3)
        self._set_up_new(shape, activation, eps, affine, bias, init, key)

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = False, activation: Activation = None, *, eps: float = 2.0**-23
    ) -> Self:
        """Build a layer around existing gains.

        Args:
            weight: A `Param` with the shape of the normalised axes, or a view of one.
            bias: False for no bias, True for one of zeros, or a `Param` of that shape.
            activation: A function to apply last.
            eps: Added to the mean square.

        Returns:
            A layer that is tied to every other user of `weight`.
        """
        with building(cls) as layer:
            layer._set_up_around(weight, (1, 2, 3, 4), bias, activation, eps)
        return layer

    def _normalised(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(_mean_square(x, self._trailing_axes()) + self.eps)


class _Standardised(NamedTuple):
    values: Array
    mean: Array
    variance: Array


def _standardised(x: Array, axes: tuple[int, ...], eps: float) -> _Standardised:
    """The variance is the biased one. It takes a second pass, since E[x²] − E[x]² would cancel."""
    mean = jnp.mean(x, axes, keepdims=True)
    centred = x - mean
    variance = _mean_square(centred, axes)
    return _Standardised(centred * jax.lax.rsqrt(variance + eps), mean, variance)


def _mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    return jnp.mean((x * x.conj()).real, axes, keepdims=True)


def _checked_shape(layer: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) and shape else [shape]
    for size in sizes:
        require_sizes(layer, shape=size)
    return tuple(np.array(sizes).tolist())


def _checked_groups(n: int, groups: int) -> int:
    require_sizes("GroupNorm", n=n, groups=groups)
    if n % groups:
        problem = f"GroupNorm: {n} channels cannot be divided into {groups} groups."
        if groups % n == 0:
            problem += f" Channels come first, unlike in PyTorch: write GroupNorm({groups}, groups={n})."
        raise ValueError(problem)
    return int(groups)
