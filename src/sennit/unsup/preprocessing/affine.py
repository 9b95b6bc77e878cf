"""The layers that whiten or standardise samples, and the layer that undoes either."""

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.layers.weights import checked_weight
from sennit.unsup.preprocessing.samples import as_samples, batch_shape, flat_samples, sample_shape


class Whitening(Module):
    """The layer y = (x − mean) · matrix, over flattened samples. `pca_whitening` and `zca_whitening` fit one.

    Args:
        mean: A `State` or `Param` in the shape of a sample.
        matrix: The same, of shape `(features, k)`.
        inverse_matrix: The same, of shape `(k, features)`, for the way back.
        refinements: How many times to correct y by whitening what its inverse misses of x. Each costs two more
            products, and wins back digits that rounding loses when features are nearly dependent.
    """

    def __init__(self, mean: Variable, matrix: Variable, inverse_matrix: Variable, *, refinements: int = 0) -> None:
        self.mean = checked_weight("Whitening", mean, (np.ndim(mean),), "mean")
        self.matrix = checked_weight("Whitening", matrix, (2,), "matrix")
        self.inverse_matrix = checked_weight("Whitening", inverse_matrix, (2,), "inverse_matrix")
        if matrix.shape[0] != mean.size or inverse_matrix.shape != matrix.shape[::-1]:
            raise ValueError(
                f"Whitening: a mean of {mean.size} features needs matrices of shapes ({mean.size}, k) and "
                f"(k, {mean.size}), got {matrix.shape} and {inverse_matrix.shape}."
            )
        if not isinstance(refinements, int) or refinements < 0:
            raise ValueError(f"Whitening: refinements must be zero or a positive integer, got {refinements!r}.")
        self.refinements = refinements

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Whiten a batch `(n, ...)`, or one vector.

        Returns:
            An array in the shape of `x`, or `(n, k)` if the matrix keeps fewer components than there are features.
        """
        x = on_device_of(as_samples("Whitening", x), self.matrix)
        features, kept = self.matrix.shape
        rows = flat_samples("Whitening", x, features) - _mean_row("Whitening", self.mean, x)
        y = _product(rows, self.matrix)
        for _ in range(self.refinements):
            missed = rows - _product(y, self.inverse_matrix)
            y += _product(missed, self.matrix)
        shape = x.shape if kept == features else (*batch_shape(x), kept)
        return _in_dtype_of(x, y.reshape(shape))

    def inverse(self) -> "Inverse":
        """The layer x = y · inverse_matrix + mean, which shares this one's arrays."""
        return Inverse(self)

    def _undo(self, y: jax.Array) -> jax.Array:
        y = on_device_of(y, self.matrix)
        features, kept = self.matrix.shape
        rows = flat_samples("The inverse of Whitening", y, kept)
        x = _product(rows, self.inverse_matrix) + self.mean.value.reshape(1, -1)
        shape = y.shape if kept == features else (*batch_shape(y), *self.mean.shape)
        return _in_dtype_of(y, x.reshape(shape))


class Standardize(Module):
    """The layer y = (x − mean) / scale. `standardization` fits one.

    Args:
        mean: A `State` or `Param` in the shape of a sample, or None to subtract nothing.
        scale: The same, of shape `()`: one scale serves all features.
    """

    def __init__(self, mean: Variable | None, scale: Variable) -> None:
        if mean is not None:
            checked_weight("Standardize", mean, (np.ndim(mean),), "mean")
        self.mean = mean
        self.scale = checked_weight("Standardize", scale, (0,), "scale")

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Standardise a batch `(n, ...)`, or one vector.

        Returns:
            An array in the shape of `x`.
        """
        x = on_device_of(as_samples("Standardize", x), self.scale)
        return _in_dtype_of(x, (x - self._offset(x)) / self.scale.value)

    def inverse(self) -> "Inverse":
        """The layer x = y · scale + mean, which shares this one's arrays."""
        return Inverse(self)

    def _undo(self, y: jax.Array) -> jax.Array:
        y = on_device_of(y, self.scale)
        return _in_dtype_of(y, y * self.scale.value + self._offset(y))

    def _offset(self, x: jax.Array) -> jax.Array | int:
        if self.mean is None:
            return 0
        rows = flat_samples("Standardize", x, self.mean.size)
        return jnp.broadcast_to(_mean_row("Standardize", self.mean, x), rows.shape).reshape(x.shape)


class Inverse(Module):
    """The layer that undoes another, as its `inverse()` returns it.

    Args:
        layer: The `Whitening` or `Standardize` to undo.
    """

    def __init__(self, layer: Whitening | Standardize) -> None:
        if not isinstance(layer, Whitening | Standardize):
            raise TypeError(f"Inverse takes a Whitening or a Standardize, not {type(layer).__name__}.")
        self.layer = layer

    def __call__(self, y: ArrayInput) -> jax.Array:
        """The samples for which the layer gives `y`."""
        return self.layer._undo(as_samples("Inverse", y))

    def inverse(self) -> Whitening | Standardize:
        """The layer that this one undoes."""
        return self.layer


def _product(rows: jax.Array, matrix: Variable) -> jax.Array:
    """Whitening amplifies the weakest directions, which a GPU's default precision would fill with noise."""
    return jnp.matmul(rows, matrix.value, precision="highest")


def _mean_row(layer: str, mean: Variable, x: jax.Array) -> jax.Array:
    """The mean as `(1, features)`. Samples may come flattened, but not with their axes in another order."""
    fitted = [length for length in mean.shape if length > 1]
    given = [length for length in sample_shape(x) if length > 1]
    if fitted != given and sorted(fitted) == sorted(given):
        raise ValueError(
            f"{layer} was fitted to samples of shape {mean.shape}, but these have shape {sample_shape(x)}, so their "
            "features are in another order. Transpose them."
        )
    return mean.value.reshape(1, -1)


def _in_dtype_of(x: jax.Array, y: jax.Array) -> jax.Array:
    """The statistics stay float32 in a half-precision model, but must not widen what flows through it."""
    return y.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else y
