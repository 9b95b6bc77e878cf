"""A sparse model together with the preprocessing that it was trained behind."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.module import Module
from sennit.devices.placement import on_device_of
from sennit.unsup.models.atoms import atom_norms
from sennit.unsup.models.coding import SparseCoder
from sennit.unsup.models.psd import PSD
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.whitening import Standardize, Whitening
from sennit.unsup.solvers.lassos import lasso


class Preprocessor(Module):
    """Raw samples of shape `sample_shape` to what a model sees: contrast normalisation, whitening, then scaling.

    A sample is an image patch `(h, w, c)`, or a row `(features,)`, and may be flattened. Pixels of 8 or 16 bits are
    scaled to run from 0 to 1, as they are when read from a file.
    """

    def __init__(
        self, sample_shape: tuple[int, ...], contrast: PatchNorm | None, whiten: Whitening | None, scale: Standardize
    ) -> None:
        self.sample_shape, self.contrast, self.whiten, self.scale = tuple(sample_shape), contrast, whiten, scale

    def __call__(self, x: Any) -> jax.Array:
        y = self._rows(x)
        for layer in (self.contrast, self.whiten, self.scale):
            y = y if layer is None else layer(y)
        return y

    def restore(self, y: jax.Array, x: Any) -> jax.Array:
        """`y` in the units and the shape of the raw samples `x`, whose brightness and contrast it is given."""
        rows, y = self._rows(x), self.scale.inverse()(y.reshape(len(y), -1))
        y = y if self.whiten is None else self.whiten.inverse()(y)
        if self.contrast is not None:
            mean = rows.mean(1, keepdims=True)
            y = mean + y * jnp.sqrt(((rows - mean) ** 2).sum(1, keepdims=True) + self.contrast.eps)
        return y.reshape(np.shape(x)) * self._unit(x)

    def _rows(self, x: Any) -> jax.Array:
        x, features = on_device_of(x, self.scale.scale), math.prod(self.sample_shape)
        if (
            x.ndim < 2
            or math.prod(x.shape[1:]) != features
            or x.shape[1:] not in ((features,), self.sample_shape[: x.ndim - 1])
        ):
            raise ValueError(f"The model needs a batch of samples of shape {self.sample_shape}, got {x.shape}.")
        return x.reshape(len(x), features) / self._unit(x)

    def _unit(self, x: Any) -> int:
        is_pixels = len(self.sample_shape) > 1 and getattr(x, "dtype", None) in (jnp.uint8, jnp.uint16)
        return int(jnp.iinfo(x.dtype).max) if is_pixels else 1


class Pipeline(Module):
    """What `sennit train` saves: a `.model` behind its `.preprocess`. Every method takes raw samples."""

    def __init__(self, preprocess: Preprocessor, model: Any) -> None:
        self.preprocess, self.model = preprocess, model

    def prepare(self, x: Any) -> jax.Array:
        """The samples as the model sees them."""
        rows = self.preprocess(x)
        return rows if self.model.decoder.weight.ndim == 2 else rows.reshape(len(rows), *self.preprocess.sample_shape)

    def encode(self, x: Any) -> jax.Array:
        """The codes, from the encoder if the model has one."""
        return self.model.encode(self.prepare(x))

    def infer(self, x: Any) -> jax.Array:
        """The codes that minimise the reconstruction error plus the L1 penalty, from the solver."""
        model, y = self.model, self.prepare(x)
        if isinstance(model, SparseCoder):
            return model.infer(y, joint=False) if isinstance(model, PSD) else model.infer(y)
        if not model.lam or model.k is not None:
            raise ValueError("Only a model with an L1 penalty and no top-k rule has an exact solver for its codes.")
        norms = atom_norms(model.decoder)
        norms = jnp.where(norms > 0, norms, 1)[None]
        return lasso(y - model.decoder.bias[None], model.atoms / norms.T, model.lam, nonnegative=True) / norms

    def loss(self, x: Any) -> jax.Array:
        """The model's loss on the prepared samples."""
        return self.model.loss(self.prepare(x))

    def __call__(self, x: Any) -> jax.Array:
        """The reconstruction of `x`, in its own units."""
        return self.preprocess.restore(self.model(self.prepare(x)), x)
