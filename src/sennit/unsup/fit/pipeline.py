"""A fitted model: a sparse model together with the preprocessing that it was trained behind."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.unsup.coding.coding import SparseCoder
from sennit.unsup.coding.psd import PSD
from sennit.unsup.fit.folding import folded
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.sae.autoencoders import AutoEncoder, SparseAutoEncoder, nonzero_entries
from sennit.unsup.sae.exchange.conversion import weights_of
from sennit.unsup.sae.exchange.weights import Weights
from sennit.unsup.sae.sparse_codes import SparseCodes
from sennit.unsup.solvers.arguments import checked_mask

SparseModel: TypeAlias = SparseAutoEncoder | SparseCoder


class Pipeline(Module):
    """What `fit` gives and `sennit train` saves: a model behind its preprocessing, which works in the data's units.

    | Trained on | Takes | Codes |
    |---|---|---|
    | Rows | `(..., features)`, a data frame or a path. A table's model fills in NaN | `(..., atoms)` |
    | Images | Patches `(n, h, w, c)`, or flattened | `(n, atoms)`, or maps `(n, rows, columns, atoms)` |
    | A signal | `(time,)`, `(time, channels)` or `(n, time, channels)`, of any length | `(..., positions, atoms)` |

    Args:
        preprocess: From raw samples to those that the model was trained on.
        model: A `SparseAutoEncoder`, or a `SparseCoder` such as a `Dictionary` or a `PSD`.

    Attributes:
        peaks: For a model of activations, each unit's largest code on a sample of its training rows; or else None.

    Example:
        >>> rows = 500 + 100 * jax.random.normal(jax.random.key(0), (20, 4))
        >>> preprocess = Preprocessor((4,), None, None, sn.unsup.standardization(rows))
        >>> pipeline = Pipeline(preprocess, sn.unsup.SparseAutoEncoder(sn.Dense(4, 8, jax.nn.relu)))
        >>> pipeline.encode(rows).shape, pipeline(rows).shape, pipeline.atoms.shape
        ((20, 8), (20, 4), (8, 4))
    """

    def __init__(self, preprocess: Preprocessor, model: SparseModel) -> None:
        self.preprocess = preprocess
        self.model = model
        self.peaks: State | None = None

    @property
    def output(self) -> Preprocessor:
        """The preprocessing of what the model puts out. Only a transcoder's differs from `preprocess`."""
        return self.preprocess

    @property
    def is_for_signals(self) -> bool:
        """Whether the model's filters slide along time."""
        return self.model.decoder.weight.ndim == 3

    @property
    def atoms(self) -> jax.Array:
        """What a code of 1 adds to the reconstruction, in the data's units, in the shape of `model.atoms`.

        For images they are those of a patch whose contrast is 1. A filter is that at the middle of a patch, cut to its
        own size, since undoing the whitening spreads it a little.
        """
        atoms, output = self.model.atoms, self.output
        if atoms.ndim == 2:
            return output.directions(atoms)
        filters = patches = jnp.moveaxis(atoms, -1, 0)
        starts = [0] * filters.ndim
        if not self.is_for_signals:
            shape = (len(filters), *output.sample_shape)
            starts = [(whole - part) // 2 for whole, part in zip(shape, filters.shape)]
            patches = jax.lax.dynamic_update_slice(jnp.zeros(shape, filters.dtype), filters, starts)
        raw = output.directions(patches.reshape(-1, math.prod(output.sample_shape))).reshape(patches.shape)
        return jnp.moveaxis(jax.lax.dynamic_slice(raw, starts, filters.shape), 0, -1)

    def prepare(self, x: ArrayInput) -> jax.Array:
        """The samples as the model sees them.

        Args:
            x: Raw samples.

        Returns:
            Rows `(n, features)`; for a convolutional model, patches `(n, h, w, c)` or signals `(n, time, channels)`.
        """
        return self.prepare_centered(self.preprocess.centered(self._samples(x)))

    def encode(self, x: ArrayInput) -> jax.Array:
        """The codes, from the encoder if the model has one.

        Args:
            x: Raw samples.

        Returns:
            Dense codes.
        """
        x = self._samples(x)
        return self._arranged(self.model.encode(self.prepare(x)), x)

    def encode_sparse(self, x: ArrayInput) -> SparseCodes:
        """The same codes as a list of entries, which `decode` takes too.

        Args:
            x: Raw samples.

        Returns:
            The codes without their zeros.
        """
        x = self._samples(x)
        if not (isinstance(self.model, AutoEncoder) and self.model.decoder.weight.ndim == 2):
            return nonzero_entries(self.encode(x))
        codes = self.model.encode_sparse(self.prepare(x))
        return SparseCodes(codes.rows, codes.units, codes.values, (*self._leading_axes(x), codes.shape[-1]))

    def infer(self, x: ArrayInput, *, known: ArrayInput | None = None) -> jax.Array:
        """The codes z that minimise ½‖y − d(z)‖² + λ‖z‖₁ for each prepared sample y, from the solver.

        Args:
            x: Raw samples.
            known: For rows, which entries to fit. The others may hold anything, and `decode` fills them in.

        Returns:
            Codes of the shape that `encode` gives.

        Raises:
            ValueError: If it is not a penalty alone that makes the model sparse. With `known`, also if its
                preprocessing mixes the features.
        """
        x, model = self._samples(x), self.model
        samples = self.prepare(x)
        mask = None if known is None else self._mask(known, x, samples)
        if isinstance(model, AutoEncoder):
            return self._arranged(model.infer(samples, known=mask), x)
        if mask is not None:
            model = model._masked(mask)
        return self._arranged(model.infer(samples, joint=False) if isinstance(model, PSD) else model.infer(samples), x)

    def decode(self, codes: ArrayInput | SparseCodes, x: ArrayInput | None = None) -> Any:
        """What codes stand for, in the data's units.

        Args:
            codes: As from `encode`, `encode_sparse` or `infer`, or a SciPy sparse matrix.
            x: The raw samples that they were made from. Images need them, since a patch's brightness and contrast are
                not in its code. Without them a transcoder's skip connection is left out.

        Returns:
            Rows `(..., features)`, signals `(..., time, channels)`, or patches in the shape of `x`.
        """
        model, output = self.model, self.output
        if output.contrast is not None and x is None:
            raise ValueError("A patch's brightness and contrast are not in its code. Pass the raw patches too, as x.")
        if not isinstance(codes, SparseCodes):
            dense: Any = codes
            codes = on_device_of(dense.toarray() if sparse.issparse(dense) else dense, model.decoder.weight)
        elif not isinstance(model, AutoEncoder):
            codes = codes.todense()
        is_one_signal = self.is_for_signals and len(codes.shape) == 2
        if isinstance(model, AutoEncoder):
            needs_input = x is not None and (model.skip is not None or model.row_scaling is not None)
            y = model.decode(codes, self.prepare(x).reshape(*codes.shape[:-1], -1) if needs_input else None)  # type: ignore[arg-type]
        else:
            y = model.decoder(codes[None])[0] if is_one_signal else model.decoder(codes)  # type: ignore[index]
        if output.contrast is not None:
            return output.restore(y, x)  # type: ignore[arg-type]
        return output.uncentered(output.untransform(y)).reshape(y.shape)

    def loss(self, x: ArrayInput) -> jax.Array:
        """What training lowers.

        Args:
            x: Raw samples.

        Returns:
            The model's mean loss on the prepared samples.
        """
        return self.model.loss(self.prepare(x))

    def __call__(self, x: ArrayInput) -> Any:
        """Encode and decode.

        Args:
            x: Raw samples.

        Returns:
            The reconstructions, in the units and the shape of `x`.
        """
        x = self.preprocess.as_array(x)
        return self.preprocess.restore(self.model(self.prepare(x)), x)

    def prepare_centered(self, x: ArrayInput) -> jax.Array:
        # `prepare`, for samples that have been through `preprocess.centered`.
        rows = self.preprocess.transform(x)
        if self.is_for_signals:
            return rows.reshape(-1, *np.shape(x)[-2:])
        return rows if self.model.decoder.weight.ndim == 2 else rows.reshape(len(rows), *self.preprocess.sample_shape)

    def folded_weights(self) -> Weights:
        # For `save_sae`.
        return folded(weights_of(self.model), self.preprocess, None if self.output is self.preprocess else self.output)

    def _samples(self, x: ArrayInput) -> Any:
        x = self.preprocess.as_array(x)
        return np.reshape(x, (-1, 1)) if self.is_for_signals and np.ndim(x) == 1 else x  # type: ignore[arg-type]

    def _leading_axes(self, x: ArrayInput) -> tuple[int, ...]:
        shape = np.shape(x)
        return shape[:1] if len(self.preprocess.sample_shape) > 1 else shape[: -2 if self.is_for_signals else -1]

    def _arranged(self, results: jax.Array, x: ArrayInput) -> jax.Array:
        return results.reshape(*self._leading_axes(x), *results.shape[1:])

    def _mask(self, known: ArrayInput, x: ArrayInput, samples: jax.Array) -> jax.Array:
        if self.preprocess.whiten is not None or self.preprocess.contrast is not None:
            raise ValueError(
                "Whitening and contrast normalisation spread a missing value over every feature. Use a model of rows "
                "that was trained with `whiten=False`."
            )
        if np.ndim(known) > 2 or self.is_for_signals:
            known = jnp.broadcast_to(jnp.asarray(self._samples(known)), np.shape(x)).reshape(samples.shape)
        return on_device_of(checked_mask(known, samples.shape, samples.ndim - 1), samples) != 0


class TranscoderPipeline(Pipeline):
    """What `fit` gives with `target=`. It takes raw rows, and gives rows in the target's own units.

    Args:
        preprocess: From raw rows to those that the model takes.
        model: A transcoder.
        target: From raw targets to those that the model predicts. Its inverse is applied to the model's output.

    Example:
        >>> x, y = jnp.eye(4), 500 + 100 * jnp.eye(4, 3)
        >>> into, out = (sn.unsup.Preprocessor(a.shape[1:], None, None, sn.unsup.standardization(a)) for a in (x, y))
        >>> pipeline = TranscoderPipeline(into, sn.unsup.sparse_autoencoder(4, 8, sn.unsup.TopK(2), n_out=3), out)
        >>> pipeline.encode(x).shape, pipeline(x).shape
        ((4, 8), (4, 3))
    """

    model: SparseAutoEncoder

    def __init__(self, preprocess: Preprocessor, model: SparseAutoEncoder, target: Preprocessor) -> None:
        if target.contrast is not None:
            raise ValueError("TranscoderPipeline: a target's contrast cannot be restored. Give it no contrast layer.")
        super().__init__(preprocess, model)
        self.target = target

    @property
    def output(self) -> Preprocessor:
        """The preprocessing of the target."""
        return self.target

    def loss(self, x: ArrayInput, target: ArrayInput | None = None) -> jax.Array:
        """What training lowers.

        Args:
            x: Raw rows `(n, features)`.
            target: Their raw targets `(n, n_out)`. They must be given.

        Returns:
            The model's mean loss on the prepared rows and targets.
        """
        if target is None:
            raise TypeError("A transcoder's loss needs the targets too: call loss(x, target).")
        if np.shape(x)[:-1] != np.shape(target)[:-1]:
            raise ValueError(f"The input has shape {np.shape(x)}, but the target {np.shape(target)}.")
        return self.model.loss(self.prepare(x), self.target(target))

    def __call__(self, x: ArrayInput) -> Any:
        """Predict the targets.

        Args:
            x: Raw rows `(n, features)`.

        Returns:
            Rows `(n, n_out)` in the target's own units.
        """
        x = self._samples(x)
        return self.target.uncentered(self._arranged(self.target.untransform(self.model(self.prepare(x))), x))
