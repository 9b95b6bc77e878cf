"""The models of `fit` that are autoencoders, or with a `target` transcoders."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.param import Param
from sennit.core.stateful import trainmode
from sennit.core.surgery import replace
from sennit.devices.meshes import cut_last_axis, drawn, made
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
from sennit.unsup.solvers.sparse_products import rows_of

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

    sparsifier = sparsifiers.Penalized

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        def model_for(x: jax.Array) -> SparseAutoEncoder:
            weight = Dense(dataset.features, settings.atoms, key=jax.random.key(settings.seed)).weight.value
            gain = _best_gain(cut_last_axis(jax.nn.relu(x @ weight)) @ weight.T, x)
            encoder = Dense.from_weights(Param(weight * jnp.sqrt(gain)), activation=jax.nn.relu)
            return SparseAutoEncoder(encoder, lam=settings.lam, penalty=settings.penalty, normalize=False)

        return made(model_for, np.asarray(preprocess.transform(_some(dataset.fitting))))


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
        self.sparsifier = sparsifier
        self.defaults = {**Recipe.defaults, "lam": float(lam), "rate": 0.01}
        self.table_lam = float(table_lam)
        self.needs_penalty = bool(lam)
        self.code_copies = 8 if lam else 4
        counts = ("k",) if takes_k or not lam else ()
        self.own_options = (*Recipe.own_options, "target", "validation_target", "skip", *counts)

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
        def model_of(filters: jax.Array, atoms: jax.Array) -> SparseAutoEncoder:
            model = sparse_autoencoder(
                dataset.features,
                settings.atoms,
                self.sparsifier(
                    **({"k": settings.k} if settings.k else {}), lam=settings.lam, penalty=settings.penalty
                ),
                n_out=dataset.target.features if dataset.target else None,
                skip=bool(settings.skip),
                key=jax.random.key(settings.seed),
            )
            model = replace(replace(model, "encoder.weight", Param(filters).T), "decoder.weight", Param(atoms))
            return self._started(model, settings)

        def with_gain(model: SparseAutoEncoder, trial: SparseAutoEncoder, x: jax.Array, targets: jax.Array) -> Any:
            # Where many units fire at once, they would together overshoot their sample.
            output = (trial if self.needs_penalty else trainmode(trial))(x)
            # Wide filters have small entries, which Adam soon corrects. Smaller still, they would leave many dead.
            gain = jnp.minimum(1, max(1, dataset.features / _WIDE) * _best_gain(output, targets))
            return replace(model, "encoder.weight", Param(gain * model.encoder.weight.T.value).T)

        x = targets = np.asarray(preprocess.transform(dataset.fitting))
        if dataset.target:
            targets = np.asarray(_target_preprocessor(settings, dataset.target).transform(dataset.target.fitting))
        model = made(model_of, *filters_and_atoms(x, targets, settings.atoms, settings.seed))
        trial = calibrated(model, _some(x)) if self.needs_penalty else model
        return made(with_gain, model, trial, _some(x), _some(targets))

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


AUTOENCODERS: dict[str, TiedRecipe | SparsifierRecipe] = {
    "tied": TiedRecipe(),
    "topk": SparsifierRecipe(sparsifiers.TopK),
    "batch-topk": SparsifierRecipe(sparsifiers.BatchTopK),
    "jumprelu": SparsifierRecipe(sparsifiers.JumpReLU, lam=2.0, table_lam=0.1, takes_k=True),
    "gated": GatedRecipe(sparsifiers.Gated, lam=2.5, table_lam=0.3, takes_k=True),
    "relu": SparsifierRecipe(sparsifiers.ReLU, lam=1.2, table_lam=0.1),
}


def filters_and_atoms(x: np.ndarray, targets: np.ndarray, count: int, seed: int) -> tuple[jax.Array, jax.Array]:
    """`(count, n_in)` and `(count, n_out)`: each unit looks for one prepared sample of `x`, and gives its target.

    Random weights would leave a third of the units dead after a short run on activations.
    """
    rng = np.random.default_rng(seed)
    chosen = np.resize(rng.permutation(len(x)), count)
    partners = np.pad(
        rng.integers(len(x), size=max(0, count - len(x))), (min(count, len(x)), 0), constant_values=len(x)
    )
    noise_seed = rng.integers(2**32)
    # The noise gives a direction to samples that are zero, and parts those that are equal.
    noise = {width: drawn(count, width, np.random.default_rng(noise_seed)) for width in {x.shape[1], targets.shape[1]}}
    inverse = None
    if x.shape[1] <= _MOST_DECORRELATED_FEATURES:
        # Otherwise every filter would answer mostly to the few directions in which the data varies most.
        inverse = np.linalg.inv((x.T @ x / len(x)).astype(float) + np.eye(x.shape[1])).astype(np.float32)
    return made(_from_samples, x, targets, np.stack([chosen, partners]), noise, inverse)


def _from_samples(
    x: jax.Array, targets: jax.Array, picks: jax.Array, noise: dict[int, jax.Array], inverse: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`picks` names two rows for each unit. One past the end stands for none."""
    chosen, partners = cut_last_axis(picks)

    def directions(rows: jax.Array) -> jax.Array:
        result = 0.05 * noise[rows.shape[1]] + rows[chosen] + rows_of(rows, partners)
        return result / jnp.linalg.norm(result, axis=1, keepdims=True)

    sought = directions(x)
    filters = sought if inverse is None else jnp.matmul(sought, inverse, precision="highest")
    return _GAIN * filters / (filters * sought).sum(1, keepdims=True), directions(targets)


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


def _best_gain(output: jax.Array, target: jax.Array) -> jax.Array:
    """The factor that brings `output` nearest to `target`, so that a model starts no worse than the mean."""
    product, square = (output * target).sum(), (output * output).sum()
    return jnp.where(product > 0, product / square, 1)


def _target_preprocessor(settings: Settings, target: Dataset) -> Preprocessor:
    """The error that is lowered and reported is that of the target as it stands, so it is never whitened."""
    return fit_preprocessor(target, settings.replace(whiten=False))
