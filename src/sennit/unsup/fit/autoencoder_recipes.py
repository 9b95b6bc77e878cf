"""The models of `fit` that are autoencoders, or with a `target` transcoders."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.param import Param
from sennit.core.surgery import replace
from sennit.layers.dense import Dense
from sennit.training.trainer import Trainer
from sennit.unsup.coding.atoms import unit_atoms
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.scaling import fit_preprocessor
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.sae import sparsifiers
from sennit.unsup.sae.autoencoders import SparseAutoEncoder, sparse_autoencoder
from sennit.unsup.sae.calibration import calibrated

_ATOMS_PER_FEATURE_OF_A_TOKEN = 4
_ATOMS_PER_ACTIVE_UNIT = 16
_MOST_ACTIVE_UNITS_OF_A_TOKEN = 32
# Units that start alike fire together, so each should claim less than all of its sample.
_GAIN = 0.5
_MOST_DECORRELATED_FEATURES = 4096
_ROWS_TO_SET_THE_GAIN = 256
_WIDE = 144
# In the mean of the weights, step t counts as about this power of t, so the last tenth of a run has three fifths.
_AVERAGING_POWER = 8


class TiedRecipe(Recipe):
    """A ReLU autoencoder with one matrix, and an L1 penalty weighted by the filters' norms."""

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        weight = np.asarray(Dense(dataset.features, settings.atoms, key=jax.random.key(settings.seed)).weight)
        x = np.asarray(preprocess.transform(_some(dataset.fitting)))
        gain = _best_gain(np.maximum(x @ weight, 0) @ weight.T, x)
        encoder = Dense.from_weights(Param(weight * math.sqrt(gain)), activation=jax.nn.relu)
        return SparseAutoEncoder(encoder, lam=settings.lam, penalty=settings.penalty, normalize=False)


class SparsifierRecipe(Recipe):
    """`sparse_autoencoder`, started from the data, and ended with a mean of its late weights.

    Args:
        sparsifier: A class that takes `lam=` and `penalty=`, and `k=` if `lam` is 0 here.
        lam: The default weight of the penalty, or 0 for a sparsifier that counts units.
        table_lam: That for a table.
        takes_k: Whether one with a penalty takes `k=` too, and then finds the weight that gives that L0.
    """

    matrices = 2
    averages = True

    def __init__(
        self, sparsifier: Callable[..., Any], lam: float = 0, table_lam: float = 0, *, takes_k: bool = False
    ) -> None:
        self._sparsifier = sparsifier
        self.defaults = {**Recipe.defaults, "lam": float(lam), "rate": 0.01}
        self.table_lam = float(table_lam)
        self.needs_penalty = bool(lam)
        self.code_copies = 8 if lam else 4
        self.own_options = ("rate", "target", "validation_target", "skip", *(("k",) if takes_k or not lam else ()))

    def defaults_for(self, sampler: Sampler, given: Options) -> Options:
        defaults = dict(super().defaults_for(sampler, given))
        if given.get("rows"):
            defaults["atoms"] = _ATOMS_PER_FEATURE_OF_A_TOKEN * sampler.width
        if not self.needs_penalty:
            atoms = given.get("atoms", defaults["atoms"])
            k = math.ceil(atoms / _ATOMS_PER_ACTIVE_UNIT)
            if sampler.kind == "table":
                k = min(atoms, math.ceil(sampler.width / 2))
            defaults["k"] = min(k, _MOST_ACTIVE_UNITS_OF_A_TOKEN) if given.get("rows") else k
        return defaults

    def require_sound(self, settings: Settings) -> None:
        super().require_sound(settings)
        if settings.k and settings.k > settings.atoms:
            raise ValueError(f"`k=` is {settings.k}, but there are only {settings.atoms} atoms.")

    def pipeline(self, settings: Settings, dataset: Dataset) -> Pipeline:
        if dataset.target is None:
            return super().pipeline(settings, dataset)
        preprocess, target = fit_preprocessor(dataset, settings), _target_preprocessor(settings, dataset.target)
        return TranscoderPipeline(preprocess, self.build(settings, preprocess, dataset), target)

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        count = {"k": settings.k} if settings.k else {}
        model = sparse_autoencoder(
            dataset.features,
            settings.atoms,
            self._sparsifier(**count, lam=settings.lam, penalty=settings.penalty),
            n_out=dataset.target.features if dataset.target else None,
            skip=bool(settings.skip),
            key=jax.random.key(settings.seed),
        )
        x = targets = np.asarray(preprocess.transform(dataset.fitting))
        if dataset.target:
            targets = np.asarray(_target_preprocessor(settings, dataset.target).transform(dataset.target.fitting))
        filters, atoms = filters_and_atoms(x, targets, settings.atoms, settings.seed)
        model = self._started(replace(model, "decoder.weight", Param(jnp.asarray(atoms))), settings)
        # Where many units fire at once, they would together overshoot their sample.
        trial = replace(model, "encoder.weight", Param(filters).T)
        output = jax.jit(SparseAutoEncoder.__call__)(
            calibrated(trial, _some(x)) if self.needs_penalty else trial, _some(x)
        )
        # Wide filters have small entries, which Adam soon corrects. Smaller still, they would leave many units dead.
        leeway = max(1, dataset.features / _WIDE)
        gain = min(1, leeway * _best_gain(np.asarray(output), _some(targets)))
        return replace(model, "encoder.weight", Param(gain * filters).T)

    def optimizer(self, settings: Settings, sample_shape: tuple[int, ...]) -> optax.GradientTransformation:
        return optax.chain(super().optimizer(settings, sample_shape), keep_average())

    def trained(self, settings: Settings, trainer: Trainer[Pipeline]) -> Pipeline:
        mean = trainer.model_from(lambda state, _: state[-1].params)
        return replace(mean, "model.decoder.weight", Param(unit_atoms(mean.model.decoder)))

    def _started(self, model: SparseAutoEncoder, settings: Settings) -> SparseAutoEncoder:
        return model


class GatedRecipe(SparsifierRecipe):
    """The gates start as shrunk as the penalty wants them, and the codes do not. Adam would be slow to get there."""

    def _started(self, model: SparseAutoEncoder, settings: Settings) -> SparseAutoEncoder:
        if settings.k:  # Its gates are then shrunk by the cutoff.
            return model
        shrinkage = jnp.full(settings.atoms, _GAIN * settings.lam, float)
        return replace(replace(model, "encoder.bias", Param(-shrinkage)), "sparsifier.shift", Param(shrinkage))


AUTOENCODERS: dict[str, Recipe] = {
    "tied": TiedRecipe(),
    "topk": SparsifierRecipe(sparsifiers.TopK),
    "batch-topk": SparsifierRecipe(sparsifiers.BatchTopK),
    "jumprelu": SparsifierRecipe(sparsifiers.JumpReLU, lam=2.0, table_lam=0.1, takes_k=True),
    "gated": GatedRecipe(sparsifiers.Gated, lam=2.5, table_lam=0.3, takes_k=True),
    "relu": SparsifierRecipe(sparsifiers.ReLU, lam=1.2, table_lam=0.1),
}


def filters_and_atoms(x: np.ndarray, targets: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`(count, n_in)` and `(count, n_out)`: each unit looks for one prepared sample of `x`, and gives its target.

    Random weights would leave a third of the units dead after a short run on activations.
    """
    rng = np.random.default_rng(seed)
    chosen = np.resize(rng.permutation(len(x)), count)
    partners = rng.integers(len(x), size=max(0, count - len(x)))
    noise_seed = rng.integers(2**32)

    def directions(rows: np.ndarray) -> np.ndarray:
        # The noise gives a direction to samples that are zero, and parts those that are equal.
        result = 0.05 * np.random.default_rng(noise_seed).standard_normal((count, rows.shape[1]), np.float32)
        result += rows[chosen]
        result[len(x) :] += rows[partners]
        return result / np.linalg.norm(result, axis=1, keepdims=True)

    sought = filters = directions(x)
    if x.shape[1] <= _MOST_DECORRELATED_FEATURES:
        # Otherwise every filter would answer mostly to the few directions in which the data varies most.
        covariance = (x.T @ x / len(x)).astype(float)
        filters = sought @ np.linalg.inv(covariance + np.eye(x.shape[1])).astype(np.float32)
    filters = _GAIN * filters / np.einsum("ij,ij->i", filters, sought)[:, None]
    return filters, directions(targets)


class Average(NamedTuple):
    steps: jax.Array
    params: optax.Params


def keep_average() -> optax.GradientTransformation:
    """For the end of an `optax.chain`. The mean is as good as a rate that falls to zero, and needs no last step."""

    def init(params: optax.Params) -> Average:
        return Average(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params))

    def update(updates: optax.Updates, state: Average, params: optax.Params) -> tuple[optax.Updates, Average]:
        share = (_AVERAGING_POWER + 1) / (state.steps + _AVERAGING_POWER + 1)
        mean = optax.incremental_update(optax.apply_updates(params, updates), state.params, share)
        return updates, Average(state.steps + 1, mean)

    return optax.GradientTransformation(init, update)


def _some(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / _ROWS_TO_SET_THE_GAIN)]


def _best_gain(output: np.ndarray, target: np.ndarray) -> float:
    """The factor that brings `output` nearest to `target`, so that a model starts no worse than the mean."""
    product, square = float(np.vdot(output, target)), float(np.vdot(output, output))
    return product / square if product > 0 else 1.0


def _target_preprocessor(settings: Settings, target: Dataset) -> Preprocessor:
    """The error that is lowered and reported is that of the target as it stands, so it is never whitened."""
    return fit_preprocessor(target, settings.replace(whiten=False))
