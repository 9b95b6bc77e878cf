"""Normalisation layers. Channels come last, and statistics are computed in at least float32."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from sennit.core.arrays import committed_device
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Param, State, Variable, as_array
from sennit.devices.placement import on_device_of
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    assemble,
    checked_activation,
    checked_weight,
    new_weight,
)

_ones = jax.nn.initializers.ones


class _Norm(Module):
    """Check the input, normalise it in a wide dtype, then scale, shift and activate."""

    weight: Variable | None
    bias: Variable | None
    activation: Activation
    shape: tuple[int, ...]
    eps: float

    def _normalised(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _anchor(self) -> Variable | None:
        """The array whose device the input moves to."""
        return self.weight

    def _label(self) -> str:
        return f"{type(self).__name__}({self.shape[0] if len(self.shape) == 1 else self.shape})"

    def _require_batch(self, x: jax.Array, spatial_axes: int = 0) -> None:
        if x.ndim < 2 + spatial_axes:
            axes = "batch, *size, channels" if spatial_axes else "batch, ..., channels"
            raise ValueError(f"{self._label()} needs an input of shape ({axes}), got shape {x.shape}.")

    def __call__(self, x: Any) -> jax.Array:
        anchor = self._anchor()
        x = as_array(x) if anchor is None else on_device_of(x, anchor)
        if x.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"{self._label()} needs an input whose shape ends in {self.shape}, got shape {x.shape}.")
        affine = [part for part in (self.weight, self.bias) if part is not None]
        for part in affine:
            if part.shape != self.shape:
                raise ValueError(f"{self._label()} has a parameter of shape {part.shape}. If stacked, use jax.vmap.")
        dtype = jnp.result_type(x.dtype, *(part.dtype for part in affine), float)
        y = self._normalised(x.astype(jnp.promote_types(dtype, jnp.float32)))
        # Widened before broadcasting, so that their gradients are summed in the wide dtype.
        if self.weight is not None:
            y = y * jnp.broadcast_to(self.weight.value.astype(y.dtype), y.shape)
        if self.bias is not None:
            y = y + jnp.broadcast_to(self.bias.value.astype(y.dtype), y.shape)
        y = y.astype(dtype)
        return y if self.activation is None else self.activation(y)


class _TrackingNorm(_Norm):
    """A normalisation that may keep running statistics for test mode."""

    running_mean: Variable | None
    running_var: Variable | None
    momentum: float
    training: bool

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        raise NotImplementedError

    def _anchor(self) -> Variable | None:
        return self.running_mean if self.weight is None else self.weight

    def _normalised(self, x: jax.Array) -> jax.Array:
        axes = self._axes(x)
        running_mean, running_var = self.running_mean, self.running_var
        if running_mean is not None and running_var is not None and not self.training:
            mean, var = (jnp.expand_dims(part.value, range(x.ndim - 1)) for part in (running_mean, running_var))
            return (x - mean) * jax.lax.rsqrt(var + self.eps)
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2 or x.size == 0:
            raise ValueError(
                f"{self._label()} needs more than one value per channel to measure a variance, but got shape "
                f"{x.shape}. For a short last batch, drop it; for prediction, use running statistics in sn.testmode."
            )
        y, mean, var = _standardised(x, axes, self.eps)
        if running_mean is not None and running_var is not None:
            for running, measured in ((running_mean, mean), (running_var, var * (count / (count - 1)))):
                measured = jax.lax.stop_gradient(measured).reshape(-1, *self.shape).mean(0)
                running.value = (1 - self.momentum) * running.value + self.momentum * measured
        return y


class BatchNorm(_TrackingNorm):
    """`activation(weight · (x − μ) / √(σ² + eps) + bias)`, with μ and σ² taken over all axes but the last.

    Training mode uses the batch's mean and biased variance, and moves `running_mean` and `running_var`
    a fraction `momentum` towards the mean and the unbiased variance. Test mode uses the running values.

    >>> y, layer = sn.apply(sn.trainmode(sn.BatchNorm(1, momentum=0.5)), jnp.array([[1.0], [3.0]]))
    >>> layer.running_mean.tolist(), layer.running_var.tolist()
    ([1.0], [1.5])
    """

    def __init__(
        self,
        n: int,
        activation: Activation = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
        bias: Bias = True,
        track_stats: bool = True,
        init: Initializer = _ones,
        key: jax.Array | None = None,
    ) -> None:
        require_sizes("BatchNorm", n=n)
        fields = _new_fields("BatchNorm", n, affine, bias, activation, eps, init, key)
        vars(self).update(_tracking("BatchNorm", fields, momentum, track_stats))

    @classmethod
    def from_weights(
        cls,
        weight: Variable,
        bias: Bias = True,
        activation: Activation = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        track_stats: bool = True,
    ) -> Self:
        """A layer around a `Param` of shape `(n,)`, with fresh running statistics."""
        fields = _given_fields("BatchNorm", weight, (1,), bias, activation, eps)
        return assemble(cls, **_tracking("BatchNorm", fields, momentum, track_stats))

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        # Running statistics apply to a lone example too, as under `jax.vmap`.
        if self.training or self.running_mean is None:
            self._require_batch(x)
        return tuple(range(x.ndim - 1))


class InstanceNorm(_TrackingNorm):
    """Standardise each channel of each example over its spatial axes.

    As in Flux and PyTorch, it has no parameters unless `affine=True`, and no running statistics
    unless `track_stats=True`.

    >>> sn.InstanceNorm(1, eps=0)(jnp.array([[[1.0], [3.0]]])).ravel().tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        n: int,
        activation: Activation = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        affine: bool = False,
        bias: Bias = True,
        track_stats: bool = False,
        init: Initializer = _ones,
        key: jax.Array | None = None,
    ) -> None:
        require_sizes("InstanceNorm", n=n)
        fields = _new_fields("InstanceNorm", n, affine, bias, activation, eps, init, key)
        vars(self).update(_tracking("InstanceNorm", fields, momentum, track_stats))

    @classmethod
    def from_weights(
        cls,
        weight: Variable,
        bias: Bias = True,
        activation: Activation = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        track_stats: bool = False,
    ) -> Self:
        """An affine layer around a `Param` of shape `(n,)`."""
        fields = _given_fields("InstanceNorm", weight, (1,), bias, activation, eps)
        return assemble(cls, **_tracking("InstanceNorm", fields, momentum, track_stats))

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        self._require_batch(x, spatial_axes=1)
        return tuple(range(1, x.ndim - 1))


class GroupNorm(_Norm):
    """Standardise each example over its spatial axes and each of `groups` runs of adjacent channels.

    The number of channels comes first, as in Flux and every other layer here. PyTorch's order is an error.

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
        key: jax.Array | None = None,
    ) -> None:
        groups = _checked_groups(n, groups)
        vars(self).update(_new_fields("GroupNorm", n, affine, bias, activation, eps, init, key), groups=groups)

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = True, activation: Activation = None, *, groups: int, eps: float = 1e-5
    ) -> Self:
        """A layer around a `Param` of shape `(n,)`."""
        fields = _given_fields("GroupNorm", weight, (1,), bias, activation, eps)
        return assemble(cls, **fields, groups=_checked_groups(weight.shape[0], groups))

    def _normalised(self, x: jax.Array) -> jax.Array:
        self._require_batch(x)
        grouped = x.reshape(len(x), math.prod(x.shape[1:-1]), self.groups, self.shape[0] // self.groups)
        return _standardised(grouped, (1, 3), self.eps)[0].reshape(x.shape)


class LayerNorm(_Norm):
    """`activation(weight · (x − μ) / √(σ² + eps) + bias)`, with μ and σ² taken over the last axis.

    With a tuple for `shape`, they are taken over that many trailing axes.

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
        key: jax.Array | None = None,
    ) -> None:
        vars(self).update(_new_fields("LayerNorm", shape, affine, bias, activation, eps, init, key))

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = True, activation: Activation = None, *, eps: float = 1e-5
    ) -> Self:
        """A layer around a `Param` that has the shape of the normalised axes."""
        return assemble(cls, **_given_fields("LayerNorm", weight, (1, 2, 3, 4), bias, activation, eps))

    def _normalised(self, x: jax.Array) -> jax.Array:
        return _standardised(x, tuple(range(-len(self.shape), 0)), self.eps)[0]


class RMSNorm(_Norm):
    """`activation(weight · x / √(mean(x²) + eps))` over the last axis, or over the trailing axes of `shape`.

    The default `eps` is float32's machine epsilon, as in PyTorch.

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
        key: jax.Array | None = None,
    ) -> None:
        vars(self).update(_new_fields("RMSNorm", shape, affine, bias, activation, eps, init, key))

    @classmethod
    def from_weights(
        cls, weight: Variable, bias: Bias = False, activation: Activation = None, *, eps: float = 2.0**-23
    ) -> Self:
        """A layer around a `Param` that has the shape of the normalised axes."""
        return assemble(cls, **_given_fields("RMSNorm", weight, (1, 2, 3, 4), bias, activation, eps))

    def _normalised(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(_mean_square(x, tuple(range(-len(self.shape), 0))) + self.eps)


def _mean_square(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.mean((x * x.conj()).real, axes, keepdims=True)


def _standardised(x: jax.Array, axes: tuple[int, ...], eps: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The standardised values, the mean and the biased variance. Two passes: E[x²] − E[x]² would cancel."""
    mean = jnp.mean(x, axes, keepdims=True)
    centred = x - mean
    var = _mean_square(centred, axes)
    return centred * jax.lax.rsqrt(var + eps), mean, var


def _checked_groups(n: int, groups: int) -> int:
    require_sizes("GroupNorm", n=n, groups=groups)
    if n % groups:
        hint = f" Channels come first, unlike in PyTorch: write GroupNorm({groups}, groups={n})."
        raise ValueError(f"GroupNorm: {n} channels cannot be divided into {groups} groups.{'' if groups % n else hint}")
    return int(groups)


def _new_fields(
    layer: str,
    shape: Any,
    affine: bool,
    bias: Bias,
    activation: Activation,
    eps: float,
    init: Initializer,
    key: jax.Array | None,
) -> dict[str, Any]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) and shape else (shape,)
    for size in sizes:
        require_sizes(layer, shape=size)
    sizes = tuple(map(int, sizes))
    if affine:
        return _given_fields(layer, new_weight(sizes, init, key), (len(sizes),), bias, activation, eps)
    if init is not _ones or not isinstance(bias, bool | None):
        raise ValueError(f"{layer}: with affine=False there is no weight to initialise and no bias. Pass affine=True.")
    return _fields(layer, None, None, activation, sizes, eps)


def _given_fields(
    layer: str, weight: Any, ranks: tuple[int, ...], bias: Bias, activation: Activation, eps: float
) -> dict[str, Any]:
    weight = checked_weight(layer, weight, ranks)
    if bias is True:
        bias = Param(jnp.zeros(weight.shape, weight.dtype, device=committed_device(weight.stored)))
    elif bias is False or bias is None:
        bias = None
    elif checked_weight(layer, bias, (weight.ndim,), "bias").shape != weight.shape:
        raise ValueError(f"{layer}: the bias must have the weight's shape {weight.shape}, but has {bias.shape}.")
    return _fields(layer, weight, bias, activation, weight.shape, eps)


def _fields(
    layer: str, weight: Any, bias: Any, activation: Activation, shape: tuple[int, ...], eps: float
) -> dict[str, Any]:
    if not eps >= 0:
        raise ValueError(f"{layer}: eps must not be negative, got {eps!r}.")
    activation = checked_activation(layer, activation)
    return {"weight": weight, "bias": bias, "activation": activation, "shape": shape, "eps": float(eps)}


def _tracking(layer: str, fields: dict[str, Any], momentum: float, track_stats: bool) -> dict[str, Any]:
    if not 0 <= momentum <= 1:
        raise ValueError(f"{layer}: momentum is the weight of each new batch, from 0 to 1, but got {momentum!r}.")
    weight = fields["weight"]
    dtype = jnp.result_type(float) if weight is None else jnp.promote_types(weight.dtype, jnp.float32)
    device = None if weight is None else committed_device(weight.stored)
    mean, var = (
        State(jnp.full(fields["shape"], start, dtype, device=device), full_precision=True) if track_stats else None
        for start in (0, 1)
    )
    return {**fields, "running_mean": mean, "running_var": var, "momentum": float(momentum), "training": False}
