"""`--model dictionary`, `psd` and `conv-psd`: the models whose codes come from a solver."""

import math
from typing import ClassVar

import jax
import numpy as np

from sennit.core.param import Param
from sennit.layers.dense import Dense
from sennit.unsup.coding.atoms import sampled_atoms
from sennit.unsup.coding.coding import SparseCoder, border_weights
from sennit.unsup.coding.psd import ConvPSD, LinearPSD
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.metrics import Measures, measures
from sennit.unsup.fit.pipeline import Pipeline, Preprocessor
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings

_DEFAULT_KERNEL = 9


class DictionaryRecipe(Recipe):
    """Atoms for the lasso, which start as samples of the data."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "steps": 2000, "lam": 1.5, "rate": 0.02}
    needs_penalty = True
    code_copies = 8

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        samples = np.asarray(preprocess(dataset.fitting))
        atoms = sampled_atoms(samples, settings.atoms, np.random.default_rng(settings.seed))
        return SparseCoder(Dense.from_weights(Param(atoms), bias=False), lam=settings.lam)


class PSDRecipe(Recipe):
    """Atoms, and an encoder that predicts their codes."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "lam": 1.5, "rate": 0.02}
    needs_penalty = True
    matrices = 2
    code_copies = 12

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        key = jax.random.key(settings.seed)
        return LinearPSD(dataset.features, settings.atoms, lam=settings.lam, beta=0.1, encoder="tanh_shrink", key=key)

    def measure(self, pipeline: Pipeline, x: jax.Array) -> Measures:
        """The encoder's outputs are never exactly zero, so sparsity is that of the solver's codes."""
        model, samples = pipeline.model, pipeline.prepare(x)
        others = {"encoder_variance_explained": model(samples)}
        return measures(samples, pipeline.infer(x), model.decoder, others, self.error_weights(pipeline))

    def error_weights(self, pipeline: Pipeline) -> np.ndarray | None:
        """How much each entry of a sample counts in the model's loss."""
        return None


class ConvPSDRecipe(PSDRecipe):
    """PSD with filters that slide over a patch."""

    defaults: ClassVar[Options] = {"steps": 2000, "atoms": 16, "patch": 25, "lam": 1.0, "batch_size": 16, "rate": 0.01}
    own_options = ("kernel",)
    needs_images = True

    def completed(self, settings: Settings) -> Settings:
        assert settings.patch is not None
        kernel = settings.kernel or min(_DEFAULT_KERNEL, settings.patch // 2 + 1)
        if kernel > settings.patch:
            raise ValueError(f"--kernel is {kernel}, larger than the patch of {settings.patch}.")
        return super().completed(settings.replace(kernel=kernel))

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        sizes = (_kernel(settings), dataset.sample_shape[-1], settings.atoms)
        key = jax.random.key(settings.seed)
        return ConvPSD(*sizes, lam=settings.lam, beta=0.1, encoder="tanh_shrink", steps=20, key=key)

    def error_weights(self, pipeline: Pipeline) -> np.ndarray:
        return border_weights(pipeline.preprocess.sample_shape[:2], pipeline.model.atoms.shape[:2])

    def atom_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        return _kernel(settings) ** 2 * sample_shape[-1]

    def code_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        positions = math.prod(side - _kernel(settings) + 1 for side in sample_shape[:2])
        return positions * settings.atoms


def _kernel(settings: Settings) -> int:
    assert settings.kernel is not None
    return settings.kernel
