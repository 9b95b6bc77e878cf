"""Settings under which each kind of model learns clean filters, and the figures that judge the result."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.param import Param
from sennit.layers.dense import Dense
from sennit.training.batches import in_blocks
from sennit.unsup.models.atoms import sampled_atoms
from sennit.unsup.models.autoencoders import SparseAutoEncoder
from sennit.unsup.models.coding import SparseCoder, border_weights
from sennit.unsup.models.pipeline import Pipeline, Preprocessor
from sennit.unsup.models.psd import PSD, ConvPSD, LinearPSD
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.whitening import standardization, zca_whitening

MAX_WHITENED_FEATURES = 4096
# A patch whose variance is below this share of the pixels' squared range is mostly noise, and should stay small.
_FLAT = 0.1 / 144


class Recipe(NamedTuple):
    """The data is scaled to a variance of 1 in each feature, and `lam` is in those units."""

    steps: int = 3000
    atoms: int = 256
    patch: int = 12
    lam: float = 1.2
    batch_size: int = 256
    rate: float = 0.003


RECIPES = {
    "tied": Recipe(),
    "topk": Recipe(lam=0.0, rate=0.01),
    "dictionary": Recipe(steps=2000, lam=1.5, rate=0.02),
    "psd": Recipe(lam=1.5, rate=0.02),
    "conv-psd": Recipe(steps=2000, atoms=16, patch=25, lam=1.0, batch_size=16, rate=0.01),
}


def fit_preprocessor(rows: np.ndarray, sample_shape: tuple[int, ...], whiten: bool) -> Preprocessor:
    contrast = whitening = None
    if len(sample_shape) > 1:
        if not np.ptp(rows, axis=1).any():
            raise ValueError("The data is constant: every patch is flat, so there is nothing to learn.")
        span = float(np.ptp(np.quantile(rows[:: math.ceil(len(rows) / 2000)], [0.001, 0.999])) or np.ptp(rows))
        contrast = PatchNorm(_FLAT * rows.shape[1] * span**2)
        rows = np.asarray(contrast(rows))
    if whiten:
        # A smaller ridge would amplify the noise of JPEG photos until the filters learn that.
        whitening = zca_whitening(rows, ridge=1.0, relative=True)
        rows = np.asarray(whitening(rows))
    return Preprocessor(sample_shape, contrast, whitening, standardization(rows))


def pixel_range(preprocess: Preprocessor) -> float | None:
    """How widely the pixels of the training images ranged."""
    contrast = preprocess.contrast
    return None if contrast is None else math.sqrt(contrast.eps / _FLAT / math.prod(preprocess.sample_shape))


def build(
    kind: str, preprocess: Preprocessor, rows: np.ndarray, *, atoms: int, lam: float, k: int, kernel: int, seed: int
) -> Pipeline:
    """An untrained model. `rows` is some of the raw training data."""
    features, key = rows.shape[1], jax.random.key(seed)
    model: Any
    if kind == "tied":
        model = SparseAutoEncoder(Dense(features, atoms, jax.nn.relu, key=key), lam=lam, normalize=False)
    elif kind == "topk":
        # With a bias, a few units are seldom chosen, and their filters stay noise.
        encoder = Dense(features, atoms, jax.nn.relu, bias=False, key=key)
        weight = encoder.weight.value.T
        decoder = Dense.from_weights(Param(weight / jnp.linalg.norm(weight, axis=1, keepdims=True)))
        model = SparseAutoEncoder(encoder, decoder, lam=lam, k=k)
    elif kind == "dictionary":
        start = sampled_atoms(np.asarray(preprocess(rows)), atoms, np.random.default_rng(seed))
        model = SparseCoder(Dense.from_weights(Param(start), bias=False), lam=lam)
    elif kind == "psd":
        model = LinearPSD(features, atoms, lam=lam, beta=0.1, encoder="tanh_shrink", key=key)
    else:
        channels = preprocess.sample_shape[-1]
        model = ConvPSD(kernel, channels, atoms, lam=lam, beta=0.1, encoder="tanh_shrink", steps=20, key=key)
    return Pipeline(preprocess, model)


def optimizer(rate: float, features: int) -> optax.GradientTransformation:
    """The rate is for 144 features; an atom of more has smaller entries.

    Its decay does not depend on the length of the run, so that a finished run can be resumed for more steps.
    """
    rate *= min(1.0, 12 / math.sqrt(features))
    return optax.adam(lambda step: rate / (1 + step * rate / 6))


def evaluate(pipeline: Pipeline, rows: np.ndarray) -> dict[str, float]:
    """Figures for held-out rows. Variance is that of the prepared data, about the training mean.

    A PSD encoder's outputs are never exactly zero, so its sparsity is that of the solver's codes. Errors are
    weighted as in the model's loss.
    """
    is_psd = isinstance(pipeline.model, PSD)

    @jax.jit
    def measure(pipeline: Pipeline, x: jax.Array) -> dict[str, jax.Array]:
        y, codes = pipeline.prepare(x), pipeline.infer(x) if is_psd else pipeline.encode(x)
        is_active = (codes != 0).reshape(len(x), -1, codes.shape[-1])
        fits = {"error": pipeline.model.decoder(codes), "variance": 0 * y, "encoder error": pipeline.model(y)}
        is_weighted = is_psd and pipeline.model.border
        weights = border_weights(y.shape[1:3], pipeline.model.atoms.shape[:2])[None] if is_weighted else 1
        squares = {name: ((weights * (fit - y)) ** 2).reshape(len(x), -1).sum(1) for name, fit in fits.items()}
        return {**squares, "active": is_active.mean(1)}

    measured = in_blocks(functools.partial(measure, pipeline), rows, min(len(rows), 512))
    totals = {name: values.sum(0, dtype=float) for name, values in measured.items()}
    variance = max(totals["variance"], 1e-30)
    figures = {
        "variance_explained": 1 - totals["error"] / variance,
        "active_fraction": totals["active"].mean() / len(rows),
        "dead_fraction": (totals["active"] == 0).mean(),
    }
    if is_psd:
        figures["encoder_variance_explained"] = 1 - totals["encoder error"] / variance
    return {name: float(value) for name, value in figures.items()}
