"""`--model topk`, `batch-topk`, `jumprelu` and `gated`: a sparse autoencoder, or with `--target` a transcoder."""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.param import Param
from sennit.core.surgery import replace
from sennit.layers.dense import Dense
from sennit.training.trainer import Trainer
from sennit.unsup.coding.atoms import unit_atoms
from sennit.unsup.fit import preprocessing
from sennit.unsup.fit.averaging import keep_average
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.first_weights import GAIN, filters_and_atoms
from sennit.unsup.fit.metrics import Measures, measures
from sennit.unsup.fit.pipeline import Pipeline, Preprocessor
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.fit.transcoder_pipeline import TranscoderPipeline
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.sparsifiers import BatchTopK, Gated, JumpReLU, Sparsifier, TopK
from sennit.unsup.sae.usual_autoencoder import sparse_autoencoder

_ATOMS_PER_ACTIVE_UNIT = 16
_MOST_ACTIVE_UNITS_OF_A_TOKEN = 32


class SparsifierRecipe(Recipe):
    """`sparse_autoencoder`. A subclass needs only `sparsifier`."""

    atoms_per_feature = 4
    own_options: ClassVar[tuple[str, ...]] = ("target", "validation_target", "skip")
    matrices = 2
    averages = True

    @abc.abstractmethod
    def sparsifier(self, settings: Settings) -> Sparsifier:
        """The rule that makes the codes."""

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        model = sparse_autoencoder(
            dataset.features,
            settings.atoms,
            self.sparsifier(settings),
            n_out=dataset.target.features if dataset.target else None,
            skip=bool(settings.skip),
            key=jax.random.key(settings.seed),
        )
        samples = targets = np.asarray(preprocess(dataset.fitting))
        if dataset.target:
            targets = np.asarray(_target_preprocessor(settings, dataset.target)(dataset.target.fitting))
        filters, atoms = filters_and_atoms(samples, targets, settings.atoms, settings.seed)
        model = replace(model, "encoder.weight", Param(jnp.asarray(filters)).T)
        return replace(model, "decoder.weight", Param(jnp.asarray(atoms)))

    def pipeline(self, settings: Settings, dataset: Dataset) -> Pipeline:
        if dataset.target is None:
            return super().pipeline(settings, dataset)
        preprocess = self.preprocessor(settings, dataset)
        target = _target_preprocessor(settings, dataset.target)
        return TranscoderPipeline(preprocess, self.build(settings, preprocess, dataset), target)

    def optimizer(self, settings: Settings, sample_shape: tuple[int, ...]) -> optax.GradientTransformation:
        adam = super().optimizer(settings, sample_shape)
        return adam if _is_plain_top_k(settings) else optax.chain(adam, keep_average())

    def trained(self, settings: Settings, trainer: Trainer[Pipeline]) -> Pipeline:
        if _is_plain_top_k(settings):
            return trainer.model
        mean = trainer.model_from(lambda state, _: state[-1].params)
        return replace(mean, "model.decoder.weight", Param(unit_atoms(mean.model.decoder)))

    def measure(self, pipeline: Pipeline, x: jax.Array, target: jax.Array | None = None) -> Measures:
        if not isinstance(pipeline, TranscoderPipeline):
            return super().measure(pipeline, x)
        assert target is not None
        rows = pipeline.prepare(x)
        return measures(pipeline.target(target), pipeline.encode(x), lambda codes: pipeline.model.decode(codes, rows))


class BatchTopKRecipe(SparsifierRecipe):
    """Samples use `k` units on average. A `lam` adds an L1 penalty."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "lam": 0.0, "rate": 0.01}
    own_options = ("k", *SparsifierRecipe.own_options)

    def completed(self, settings: Settings) -> Settings:
        k = math.ceil(settings.atoms / _ATOMS_PER_ACTIVE_UNIT)
        if settings.rows:
            k = min(k, _MOST_ACTIVE_UNITS_OF_A_TOKEN)
        k = settings.k or k
        if k > settings.atoms:
            raise ValueError(f"--k is {k}, but there are only {settings.atoms} atoms.")
        return super().completed(settings.replace(k=k))

    def sparsifier(self, settings: Settings) -> Sparsifier:
        assert settings.k is not None
        return BatchTopK(settings.k)

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        return replace(super().build(settings, preprocess, dataset), "lam", float(settings.lam))


class TopKRecipe(BatchTopKRecipe):
    """Every sample uses at most `k` units."""

    def sparsifier(self, settings: Settings) -> Sparsifier:
        assert settings.k is not None
        return TopK(settings.k)

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        if _is_plain_top_k(settings):
            return _plain_top_k(settings, dataset)
        return super().build(settings, preprocess, dataset)


class JumpReLURecipe(SparsifierRecipe):
    """Each unit learns a threshold, and each use of one costs `lam`."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "lam": 2.0, "rate": 0.01}
    needs_penalty = True
    code_copies = 8

    def sparsifier(self, settings: Settings) -> Sparsifier:
        return JumpReLU(settings.lam)


class GatedRecipe(SparsifierRecipe):
    """An L1 penalty chooses the units, and does not shrink their codes."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "lam": 2.5, "rate": 0.01}
    needs_penalty = True
    code_copies = 8

    def sparsifier(self, settings: Settings) -> Sparsifier:
        return Gated(settings.lam)

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        # The gates start as shrunk as the penalty wants them, and the codes do not. Adam would be slow to get there.
        shrinkage = jnp.full(settings.atoms, GAIN * settings.lam, float)
        model = replace(super().build(settings, preprocess, dataset), "encoder.bias", Param(-shrinkage))
        return replace(model, "sparsifier.shift", Param(shrinkage))


def _target_preprocessor(settings: Settings, target: Dataset) -> Preprocessor:
    """The error that is lowered and reported is that of the target as it stands, so it is never whitened."""
    return preprocessing.fit(target, settings.replace(whiten=False))


def _is_plain_top_k(settings: Settings) -> bool:
    """On pictures, and in the checkpoint of any run that has no version, `topk` has no encoder bias and no average."""
    return settings.model == "topk" and (settings.patch is not None or settings.version is None)


def _plain_top_k(settings: Settings, dataset: Dataset) -> SparseAutoEncoder:
    # With a bias, a few units are seldom chosen for patches, and their filters stay noise.
    encoder = Dense(dataset.features, settings.atoms, jax.nn.relu, bias=False, key=jax.random.key(settings.seed))
    atoms = encoder.weight.value.T
    decoder = Dense.from_weights(Param(atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)))
    return SparseAutoEncoder(encoder, decoder, lam=settings.lam, k=settings.k)
