"""`Preprocessor`: from raw samples to the units in which a model was trained, and back."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sennit.core.arrays import is_traced, widened, without_torch
from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.types import ArrayInput
from sennit.data.errors import DataError
from sennit.data.images import Images
from sennit.data.memory import is_frame
from sennit.data.opening import open_data
from sennit.data.rows import Rows
from sennit.devices.placement import on_device_of
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.gaussian import column_moments, conditional_mean, fit_gaussian
from sennit.unsup.preprocessing.whitening import Standardize, Whitening

_MOST_CORRELATED_COLUMNS = 1000


class GapFiller(Module):
    """Gives each empty cell (NaN) the value that a Gaussian expects, given the other cells of its row."""

    def __init__(self, rows: np.ndarray) -> None:
        mean, deviation = column_moments(rows)
        varies = deviation > 0
        correlation = None
        if len(mean) <= _MOST_CORRELATED_COLUMNS:
            shift, correlation = np.zeros(len(mean)), np.eye(len(mean))
            if varies.any():
                standardized = (rows[:, varies] - mean[varies]) / deviation[varies]
                shift[varies], correlation[np.ix_(varies, varies)] = fit_gaussian(standardized)
            mean = mean + shift * deviation
        self.mean = _statistic(mean)
        self.deviation = _statistic(deviation)
        self.correlation = None if correlation is None else _statistic(correlation)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        mean, deviation = np.asarray(self.mean, float), np.asarray(self.deviation, float)
        if self.correlation is not None:
            standardized = (rows - mean) / np.where(deviation > 0, deviation, np.inf)
            mean = mean + deviation * conditional_mean(standardized, 0 * mean, np.asarray(self.correlation, float))
        return np.where(np.isnan(rows), mean, rows)


class Preprocessor(Module):
    """Raw samples to what a model sees: contrast normalisation, whitening, then scaling.

    Pixels of 8 or 16 bits are first scaled to run from 0 to 1, as they are when read from a file. Rows may be a data
    frame or a path, whose columns are found by name, or a SciPy sparse matrix. Masked entries count as NaN.

    Args:
        sample_shape: `(h, w, c)` for patches of images, or `(features,)` for rows.
        contrast: Removes each patch's mean and contrast, or None.
        whiten: Decorrelates the features, or None.
        scale: Centres the result, and brings it to a mean variance of 1.
        columns: The names of a table's features, in order.
        column_scale: A `State` `(features,)` that rows are divided by, to bring columns to one scale.
        origin: A number for each feature, which is subtracted first, in float64. Such rows as Unix times would lose
            their differences in float32. Outside `jit`, results are then float64 NumPy arrays.
        fill: Fills empty cells (NaN), outside `jit`. `fit` makes one for a table.

    Example:
        >>> rows = jnp.array([[0.0, 10.0], [2.0, 24.0]])
        >>> preprocess = Preprocessor((2,), None, None, sn.unsup.standardization(rows))
        >>> bool(jnp.allclose(preprocess(rows), jnp.array([[-1, -7], [1, 7]]) / 5))
        True
    """

    def __init__(
        self,
        sample_shape: tuple[int, ...],
        contrast: PatchNorm | None,
        whiten: Whitening | None,
        scale: Standardize,
        *,
        columns: Sequence[str] | None = None,
        column_scale: State | None = None,
        origin: Sequence[float] | None = None,
        fill: GapFiller | None = None,
    ) -> None:
        features = math.prod(sample_shape)
        for name, values in {"columns": columns, "origin": origin}.items():
            if values is not None and len(values) != features:
                raise ValueError(f"Preprocessor: {features} features need as many {name}, not {len(values)}.")
        if column_scale is not None and column_scale.shape != (features,):
            raise ValueError(f"Preprocessor: column_scale must have shape ({features},), not {column_scale.shape}.")
        self.sample_shape = tuple(sample_shape)
        self.contrast = contrast
        self.whiten = whiten
        self.scale = scale
        self.columns = None if columns is None else tuple(columns)
        self.column_scale = column_scale
        self.origin = None if origin is None else tuple(map(float, origin))
        self.fill = fill

    @classmethod
    def unchanged(cls, features: int) -> Self:
        """The preprocessing that leaves rows as they are.

        Args:
            features: The width of a row.

        Returns:
            A `Preprocessor` with a scale of 1.
        """
        return cls((features,), None, None, Standardize(None, State(1.0)))

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Prepare samples.

        Args:
            x: Raw samples `(n, *sample_shape)`, or flattened to `(n, features)`. Rows may have more leading axes.

        Returns:
            Rows `(n, features)`, in which all leading axes are one.
        """
        return self.transform(self.centered(x))

    def restore(self, y: jax.Array, x: ArrayInput) -> Any:
        """Undo the preprocessing.

        Args:
            y: Prepared samples `(n, ...)`, or a model's reconstructions of them.
            x: The raw samples, which give each patch back its brightness and contrast.

        Returns:
            `y` in the units and the shape of `x`.
        """
        x = self.as_array(x)
        rows = self.untransform(y)
        if self.contrast is not None:
            raw = self._rows(x)
            brightness = raw.mean(1, keepdims=True)
            contrast = jnp.sqrt(jnp.square(raw - brightness).sum(1, keepdims=True) + self.contrast.eps)
            rows = (brightness + contrast * rows) * self._white(x)
        return self.uncentered(rows).reshape(np.shape(x))

    # The two stages. The first needs NumPy, and the second can be compiled.

    def centered(self, x: Any) -> Any:
        x = self.as_array(x)
        if self.origin is None and (self.fill is None or is_traced(x) or not np.isnan(np.asarray(x, float)).any()):
            return x
        if np.shape(x)[-1:] != self.sample_shape:
            raise self._wrong_shape(np.shape(x))
        origin = np.array(self.origin or [0.0])
        if is_traced(x):  # In two parts, so that rounding the origin costs nothing.
            coarse = origin.astype(np.float32)
            return x - jnp.broadcast_to(coarse, x.shape) - jnp.broadcast_to(origin - coarse, x.shape)
        rows = np.asarray(x, float).reshape(-1, *self.sample_shape) - origin
        return (rows if self.fill is None else self.fill(rows)).reshape(np.shape(x))

    def uncentered(self, rows: Any) -> Any:
        if self.origin is None:
            return rows
        origin = np.array(self.origin)
        return rows + jnp.broadcast_to(origin, rows.shape) if is_traced(rows) else np.asarray(rows) + origin

    def transform(self, x: ArrayInput) -> jax.Array:
        rows = self._rows(x)
        if self.column_scale is not None:
            rows = rows / self.column_scale.value[None]
        for layer in (self.contrast, self.whiten, self.scale):
            if layer is not None:
                rows = layer(rows)
        return rows

    def untransform(self, y: jax.Array) -> jax.Array:
        # The steps that are the same for every sample.
        rows = self.scale.inverse()(y.reshape(-1, math.prod(self.sample_shape)))
        if self.whiten is not None:
            rows = self.whiten.inverse()(rows)
        return rows if self.column_scale is None else rows * self.column_scale.value[None]

    def directions(self, y: jax.Array) -> jax.Array:
        # `untransform` without its offsets.
        rows = on_device_of(y, self.scale.scale) * self.scale.scale.value
        if self.whiten is not None:
            rows = jnp.matmul(rows, self.whiten.inverse_matrix.value, precision="highest")
        return rows if self.column_scale is None else rows * self.column_scale.value[None]

    def as_array(self, x: Any) -> Any:
        if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
            return (x.astype(float) / self._white(x)).filled(np.nan)
        if sparse.issparse(x):
            return x.toarray()
        if is_frame(x) or (isinstance(x, str | os.PathLike) and len(self.sample_shape) == 1):
            x = open_data(x, rows=True, columns=self.columns, missing="keep")
        if isinstance(x, str | os.PathLike | Images):
            raise TypeError("The model needs an array of samples. To encode files of images, use `encode_file`.")
        if not isinstance(x, Rows):
            return without_torch(x)
        if self.columns and x.columns and x.columns != self.columns:
            raise DataError(f"{x.names[0]} has other columns than the model. Open it with the model's `columns=`.")
        return x.precise(slice(None))

    def _rows(self, x: ArrayInput) -> jax.Array:
        samples = on_device_of(x, self.scale.scale)
        features = math.prod(self.sample_shape)
        if len(self.sample_shape) == 1 and samples.shape[-1:] == (features,):
            samples = samples.reshape(-1, features)
        shapes = [(features,), self.sample_shape]
        if self.sample_shape[2:] == (1,):  # Grey patches need no axis for their channel.
            shapes.append(self.sample_shape[:2])
        if samples.shape[1:] not in shapes:
            raise self._wrong_shape(samples.shape)
        return widened(samples.reshape(len(samples), features)) / self._white(samples)

    def _wrong_shape(self, shape: tuple[int, ...]) -> ValueError:
        return ValueError(f"The model needs a batch of samples of shape {self.sample_shape}, got {shape}.")

    def _white(self, x: ArrayInput) -> int:
        """The value in `x` that stands for 1."""
        dtype = getattr(x, "dtype", None)
        is_pixels = len(self.sample_shape) > 1 and dtype in (jnp.uint8, jnp.uint16)
        return int(jnp.iinfo(dtype).max) if is_pixels else 1


def _statistic(values: np.ndarray) -> State:
    return State(values.astype(np.float32), full_precision=True)
