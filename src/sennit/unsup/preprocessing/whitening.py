"""PCA, and the layers that whiten or standardise data and undo it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State, Variable
from sennit.devices.placement import on_device_of
from sennit.layers.weights import checked_weight
from sennit.unsup.preprocessing.moments import moments

_CONSTANT = "The data is constant: every sample is the same, so there is no variance to scale."


class PCA(NamedTuple):
    """The float64 `mean` sample, the descending `variances`, and their unit `components`, `(k, features)`."""

    mean: np.ndarray
    variances: np.ndarray
    components: np.ndarray


class Whitening(Module):
    """`(x - mean) @ matrix` over flattened samples. `pca_whitening` and `zca_whitening` fit one.

    The result has the shape of `x`, or `(n, k)` if the matrix keeps only `k` components.
    """

    def __init__(self, mean: Variable, matrix: Variable, inverse_matrix: Variable) -> None:
        self.mean = checked_weight("Whitening", mean, (np.ndim(mean),), "mean")
        self.matrix = checked_weight("Whitening", matrix, (2,), "matrix")
        self.inverse_matrix = checked_weight("Whitening", inverse_matrix, (2,), "inverse_matrix")
        if matrix.shape[0] != mean.size or inverse_matrix.shape != matrix.shape[::-1]:
            raise ValueError(
                f"Whitening: a mean of {mean.size} features needs matrices of shapes ({mean.size}, k) and "
                f"(k, {mean.size}), got {matrix.shape} and {inverse_matrix.shape}."
            )

    def __call__(self, x: Any) -> jax.Array:
        x = on_device_of(x, self.matrix)
        features, kept = self.matrix.shape
        rows = flat_samples("Whitening", x, features) - self.mean.value.reshape(1, -1)
        y = jnp.matmul(rows, self.matrix.value, precision="highest")
        return _in_dtype_of(x, y.reshape(x.shape if kept == features else (*_batch(x), kept)))

    def inverse(self) -> "Inverse":
        """The layer `y @ inverse_matrix + mean`, which shares this one's arrays."""
        return Inverse(self)

    def _undo(self, y: Any) -> jax.Array:
        y = on_device_of(y, self.matrix)
        features, kept = self.matrix.shape
        rows = flat_samples("The inverse of Whitening", y, kept)
        x = jnp.matmul(rows, self.inverse_matrix.value, precision="highest") + self.mean.value.reshape(1, -1)
        return _in_dtype_of(y, x.reshape(y.shape if kept == features else (*_batch(y), *self.mean.shape)))


class Standardize(Module):
    """`(x - mean) / scale`, with a mean for each feature, or None, and one scale. `standardization` fits one."""

    def __init__(self, mean: Variable | None, scale: Variable) -> None:
        self.mean = None if mean is None else checked_weight("Standardize", mean, (np.ndim(mean),), "mean")
        self.scale = checked_weight("Standardize", scale, (0,), "scale")

    def __call__(self, x: Any) -> jax.Array:
        x = on_device_of(x, self.scale)
        return _in_dtype_of(x, (x - self._offset(x)) / self.scale.value)

    def inverse(self) -> "Inverse":
        """The layer `y * scale + mean`, which shares this one's arrays."""
        return Inverse(self)

    def _undo(self, y: Any) -> jax.Array:
        y = on_device_of(y, self.scale)
        return _in_dtype_of(y, y * self.scale.value + self._offset(y))

    def _offset(self, x: jax.Array) -> Any:
        if self.mean is None:
            return 0
        rows = flat_samples("Standardize", x, self.mean.size)
        return jnp.broadcast_to(self.mean.value.ravel(), rows.shape).reshape(x.shape)


class Inverse(Module):
    """The layer that undoes a `Whitening` or a `Standardize`, as their `inverse()` returns it."""

    def __init__(self, layer: Whitening | Standardize) -> None:
        if not isinstance(layer, Whitening | Standardize):
            raise TypeError(f"Inverse takes a Whitening or a Standardize, not {type(layer).__name__}.")
        self.layer = layer

    def __call__(self, y: Any) -> jax.Array:
        return self.layer._undo(y)

    def inverse(self) -> Whitening | Standardize:
        """The layer that this one undoes."""
        return self.layer


def pca(data: Any, n_components: int | None = None) -> PCA:
    """The eigenvectors of the covariance (divisor n − 1), each with its largest entry positive.

    `data` is an array `(n, ...)`, anything with `len` and slices, or an iterable of such chunks. It is read
    once, a chunk at a time, in float64.

    >>> pca([[1.0, 0.0], [-1.0, 0.0], [0.0, 3.0], [0.0, -3.0]], 1).variances
    array([6.])
    """
    if n_components is not None:
        require_sizes("pca", n_components=n_components)
    count, mean, scatter = moments(data)
    if n_components is not None and n_components > mean.size:
        raise ValueError(f"pca: n_components is {n_components}, but the data has only {mean.size} features.")
    variances, vectors = np.linalg.eigh(scatter / (count - 1))
    components = vectors.T[::-1][:n_components]
    signs = np.sign(np.take_along_axis(components, np.abs(components).argmax(axis=1, keepdims=True), axis=1))
    return PCA(mean, variances[::-1][:n_components].clip(min=0), components * signs)


def pca_whitening(data: Any, *, ridge: float = 1e-5, n_components: int | None = None) -> Whitening:
    """The layer `(x − μ) V (Λ + ridge)^(−½)`, with components in descending order. `data` is as for `pca`."""
    mean, variances, components = pca(data, n_components)
    deviations = _deviations(variances, ridge)
    return Whitening(*map(_state, (mean, components.T / deviations, deviations[:, None] * components)))


def zca_whitening(data: Any, *, ridge: float = 1e-5, relative: bool = False) -> Whitening:
    """The layer `(x − μ) V (Λ + ridge)^(−½) Vᵀ`, under which pictures stay pictures. `data` is as for `pca`.

    With `relative`, the ridge is that multiple of the mean eigenvalue, so that the data's units do not matter.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4, 4, 1))
    >>> whiten = zca_whitening(x)
    >>> bool(jnp.allclose(whiten.inverse()(whiten(x)), x, atol=1e-4))
    True
    """
    mean, variances, components = pca(data)
    deviations = _deviations(variances, ridge, variances.mean() if relative else 1.0)
    matrices = (components.T / deviations @ components, components.T * deviations @ components)
    return Whitening(*map(_state, (mean, *matrices)))


def standardization(data: Any, *, center: bool = True) -> Standardize:
    """The layer that removes each feature's mean, if `center`, and makes the mean variance (divisor n) 1.

    One scale serves all features, so they keep their proportions. `data` is as for `pca`.

    >>> x = [[0.0, 10.0], [2.0, 24.0]]
    >>> standardization(x).scale.item()
    5.0
    """
    count, mean, scatter = moments(data, diagonal=True)
    if not scatter.any():
        raise ValueError(_CONSTANT)
    return Standardize(_state(mean) if center else None, _state(np.sqrt(scatter.mean() / count)))


def flat_samples(layer: str, x: jax.Array, features: int) -> jax.Array:
    """`x` as a matrix with a sample in each row. A vector is one sample."""
    if math.prod(x.shape[len(_batch(x)) :]) != features:
        raise ValueError(f"{layer} needs {features} features in each sample, got shape {x.shape}.")
    return x.reshape(-1, features)


def _batch(x: jax.Array) -> tuple[int, ...]:
    return x.shape[:1] if x.ndim > 1 else ()


def _in_dtype_of(x: jax.Array, y: jax.Array) -> jax.Array:
    """The statistics stay float32 in a half-precision model, but must not widen what flows through it."""
    return y.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else y


def _deviations(variances: np.ndarray, ridge: float, unit: float = 1.0) -> np.ndarray:
    if not 0 <= ridge < math.inf:
        raise ValueError(f"The ridge must be zero or positive, got {ridge}.")
    if not variances.any():
        raise ValueError(_CONSTANT)
    if ridge == 0 and variances[-1] <= variances[0] * len(variances) * np.finfo(float).eps:
        raise ValueError("The data has no variance in some direction, which cannot be whitened. Use a positive ridge.")
    return np.sqrt(variances + ridge * unit)


def _state(array: np.ndarray) -> State:
    limits = np.finfo(jnp.result_type(float))
    peak = np.abs(array).max()
    if not (peak == 0 or limits.tiny <= peak <= limits.max):
        raise ValueError(f"The data's units need a value of {peak:g}, beyond the range of {limits.dtype}. Rescale it.")
    return State(np.asarray(array, limits.dtype), full_precision=True)
