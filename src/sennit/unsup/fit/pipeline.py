"""A sparse model together with the preprocessing that it was trained behind."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.unsup.coding.atoms import atom_norms
from sennit.unsup.coding.coding import SparseCoder
from sennit.unsup.coding.psd import PSD
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.whitening import Standardize, Whitening
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.solvers.arguments import checked_mask
from sennit.unsup.solvers.lassos import lasso

SparseModel: TypeAlias = SparseAutoEncoder | SparseCoder


class Preprocessor(Module):
    """Raw samples to what a model sees: contrast normalisation, whitening, then scaling.

    Pixels of 8 or 16 bits are first scaled to run from 0 to 1, as they are when read from a file.

    Args:
        sample_shape: `(h, w, c)` for patches of images, or `(features,)` for rows.
        contrast: Removes each patch's mean and contrast, or None.
        whiten: Decorrelates the features, or None.
        scale: Centres the result, and brings it to a mean variance of 1.
        columns: The names of a table's features, in order.
        column_scale: A `State` `(features,)` that rows are divided by before all else, to bring columns to one scale.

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
    ) -> None:
        self.sample_shape = tuple(sample_shape)
        self.contrast = contrast
        self.whiten = whiten
        self.scale = scale
        features = math.prod(sample_shape)
        # A model may lack these two fields, as every file of the first release does.
        if columns is not None:
            if len(columns) != features:
                raise ValueError(f"Preprocessor: {features} features need as many columns, not {len(columns)}.")
            self.column_names = tuple(columns)
        if column_scale is not None:
            if column_scale.shape != (features,):
                raise ValueError(f"Preprocessor: column_scale must have shape ({features},), not {column_scale.shape}.")
            self.column_scale = column_scale

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The name of each feature, for a model of a table."""
        return getattr(self, "column_names", None)

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Prepare samples.

        Args:
            x: Raw samples `(n, *sample_shape)`, or flattened to `(n, features)`. Rows may have more leading axes.

        Returns:
            Rows `(n, features)`, in which all leading axes are one.
        """
        rows = self._rows(x)
        if hasattr(self, "column_scale"):
            rows = rows / self.column_scale.value[None]
        for layer in (self.contrast, self.whiten, self.scale):
            if layer is not None:
                rows = layer(rows)
        return rows

    def restore(self, y: jax.Array, x: ArrayInput) -> jax.Array:
        """Undo the preprocessing.

        Args:
            y: Prepared samples `(n, ...)`, or a model's reconstructions of them.
            x: The raw samples, which give each patch back its brightness and contrast.

        Returns:
            `y` in the units and the shape of `x`.
        """
        raw = self._rows(x)
        rows = self._unscaled(y)
        if self.contrast is not None:
            brightness = raw.mean(1, keepdims=True)
            contrast = jnp.sqrt(jnp.square(raw - brightness).sum(1, keepdims=True) + self.contrast.eps)
            rows = brightness + contrast * rows
        return rows.reshape(np.shape(x)) * self._white(x)

    def _unscaled(self, y: jax.Array) -> jax.Array:
        """Undo the steps that are the same for every sample."""
        rows = self.scale.inverse()(y.reshape(-1, math.prod(self.sample_shape)))
        if self.whiten is not None:
            rows = self.whiten.inverse()(rows)
        if hasattr(self, "column_scale"):
            rows = rows * self.column_scale.value[None]
        return rows

    def _rows(self, x: ArrayInput) -> jax.Array:
        samples = on_device_of(x, self.scale.scale)
        features = math.prod(self.sample_shape)
        if self._are_sequences(samples) and samples.shape[-1] == features:
            samples = samples.reshape(-1, features)
        shapes = [(features,), self.sample_shape]
        if self.sample_shape[2:] == (1,):  # Grey patches need no axis for their channel.
            shapes.append(self.sample_shape[:2])
        if samples.shape[1:] not in shapes:
            raise ValueError(f"The model needs a batch of samples of shape {self.sample_shape}, got {samples.shape}.")
        return samples.reshape(len(samples), features) / self._white(samples)

    def _are_sequences(self, x: ArrayInput) -> bool:
        return len(self.sample_shape) == 1 and np.ndim(x) > 2

    def _arranged_as(self, results: jax.Array, x: ArrayInput) -> jax.Array:
        """A result for each row, with the leading axes that the rows had."""
        return results.reshape(*np.shape(x)[:-1], results.shape[-1]) if self._are_sequences(x) else results

    def _white(self, x: ArrayInput) -> int:
        """The value in `x` that stands for 1."""
        dtype = getattr(x, "dtype", None)
        is_pixels = len(self.sample_shape) > 1 and dtype in (jnp.uint8, jnp.uint16)
        return int(jnp.iinfo(dtype).max) if is_pixels else 1


class Pipeline(Module):
    """What `sennit train` saves: a model behind its preprocessing, so that every method takes raw samples.

    A model of rows also takes `(sequences, positions, features)`, and its codes and outputs keep those leading axes.

    Args:
        preprocess: From raw samples to those that the model was trained on.
        model: A `SparseAutoEncoder`, or a `SparseCoder` such as a `Dictionary` or a `PSD`.

    Example:
        >>> rows = 500 + 100 * jax.random.normal(jax.random.key(0), (20, 4))
        >>> preprocess = Preprocessor((4,), None, None, sn.unsup.standardization(rows))
        >>> pipeline = Pipeline(preprocess, sn.unsup.SparseAutoEncoder(sn.Dense(4, 8, jax.nn.relu)))
        >>> pipeline.encode(rows).shape, pipeline(rows).shape
        ((20, 8), (20, 4))
    """

    def __init__(self, preprocess: Preprocessor, model: SparseModel) -> None:
        self.preprocess = preprocess
        self.model = model

    def prepare(self, x: ArrayInput) -> jax.Array:
        """The samples as the model sees them.

        Args:
            x: Raw samples `(n, *sample_shape)`, or flattened to `(n, features)`.

        Returns:
            Rows `(n, features)`, or patches `(n, h, w, c)` for a convolutional model.
        """
        rows = self.preprocess(x)
        if self.model.decoder.weight.ndim == 2:
            return rows
        return rows.reshape(len(rows), *self.preprocess.sample_shape)

    def encode(self, x: ArrayInput) -> jax.Array:
        """The codes, from the encoder if the model has one.

        Args:
            x: Raw samples, as for `prepare`.

        Returns:
            Codes `(n, atoms)`, or maps `(n, rows, columns, atoms)` for a convolutional model.
        """
        return self.preprocess._arranged_as(self.model.encode(self.prepare(x)), x)

    def infer(self, x: ArrayInput, *, known: ArrayInput | None = None) -> jax.Array:
        """The codes z that minimise ½‖y − d(z)‖² + λ‖z‖₁ for each prepared sample y, from the solver.

        Args:
            x: Raw samples, as for `prepare`.
            known: For rows `(n, features)`, which entries to fit. The others may hold anything, and `decode` fills
                them in.

        Returns:
            Codes of the shape that `encode` gives.

        Raises:
            ValueError: If the model has no L1 penalty, or has a top-k rule. With `known`, also if its preprocessing
                mixes the features.
        """
        if known is not None and self.preprocess._are_sequences(known):
            known = jnp.broadcast_to(jnp.asarray(known), np.shape(x)).reshape(-1, np.shape(x)[-1])
        return self.preprocess._arranged_as(self._solved(self.prepare(x), known), x)

    def _solved(self, samples: jax.Array, known: ArrayInput | None) -> jax.Array:
        model = self.model
        mask = None if known is None else self._mask(known, samples)
        if mask is not None and isinstance(model, SparseCoder):
            model = model._masked(mask)
        if isinstance(model, PSD):
            return model.infer(samples, joint=False)
        if isinstance(model, SparseCoder):
            return model.infer(samples)
        return _best_codes(model, samples, mask)

    def _mask(self, known: ArrayInput, samples: jax.Array) -> jax.Array:
        if self.preprocess.whiten is not None or self.preprocess.contrast is not None:
            raise ValueError(
                "Whitening and contrast normalisation spread a missing value over every feature. Use a model of rows "
                "that was trained without --whiten."
            )
        return on_device_of(checked_mask(known, samples.shape, samples.ndim - 1), samples) != 0

    def decode(self, codes: ArrayInput) -> jax.Array:
        """The rows that codes stand for.

        Args:
            codes: `(n, atoms)`, as from `encode` or `infer`.

        Returns:
            Rows `(n, features)` in the data's own units.

        Raises:
            ValueError: For a model of images, since a patch's brightness and contrast are not in its code.
        """
        if self.preprocess.contrast is not None:
            raise ValueError(
                "A patch's brightness and contrast are not in its code. To take them from raw patches x, use "
                "preprocess.restore(model.decoder(codes), x)."
            )
        return self.preprocess._arranged_as(self.preprocess._unscaled(self.model.decoder(codes)), codes)

    def loss(self, x: ArrayInput) -> jax.Array:
        """What training lowers.

        Args:
            x: Raw samples, as for `prepare`.

        Returns:
            The model's mean loss on the prepared samples.
        """
        return self.model.loss(self.prepare(x))

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Encode and decode.

        Args:
            x: Raw samples, as for `prepare`.

        Returns:
            The reconstructions, in the units and the shape of `x`.
        """
        return self.preprocess.restore(self.model(self.prepare(x)), x)


def _best_codes(model: SparseAutoEncoder, samples: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The codes that the encoder was trained to approach: non-negative, and each penalised by its atom's norm."""
    if not model.lam or model.k is not None:
        raise ValueError(
            "Only a model with an L1 penalty of its own and no top-k rule has an exact solver, which --exact and "
            "--missing need. A sparsifier's penalty does not count, and a folder of SAELens or sparsify holds none."
        )
    norms = atom_norms(model.decoder)
    norms = jnp.where(norms > 0, norms, 1)
    if model.decoder.bias is not None:
        samples = samples - model.decoder.bias[None]
    return lasso(samples, model.atoms / norms[:, None], model.lam, mask=mask, nonnegative=True) / norms[None]
