"""`--model tied` and `--model topk`."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from sennit.core.param import Param
from sennit.layers.dense import Dense
from sennit.recipes.datasets import Dataset
from sennit.recipes.recipe import Recipe
from sennit.recipes.settings import Options, Settings
from sennit.unsup.models.autoencoders import SparseAutoEncoder
from sennit.unsup.models.pipeline import Preprocessor

_ATOMS_PER_ACTIVE_UNIT = 16


class TiedRecipe(Recipe):
    """A ReLU autoencoder with one matrix, and an L1 penalty weighted by the filters' norms."""

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        encoder = Dense(dataset.features, settings.atoms, jax.nn.relu, key=jax.random.key(settings.seed))
        return SparseAutoEncoder(encoder, lam=settings.lam, normalize=False)


class TopKRecipe(Recipe):
    """An untied autoencoder that keeps the `k` largest units."""

    defaults: ClassVar[Options] = {**Recipe.defaults, "lam": 0.0, "rate": 0.01}
    own_options = ("k",)
    matrices = 2

    def completed(self, settings: Settings) -> Settings:
        k = settings.k or math.ceil(settings.atoms / _ATOMS_PER_ACTIVE_UNIT)
        if k > settings.atoms:
            raise ValueError(f"--k is {k}, but there are only {settings.atoms} atoms.")
        return super().completed(settings.replace(k=k))

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        # With a bias, a few units are seldom chosen, and their filters stay noise.
        encoder = Dense(dataset.features, settings.atoms, jax.nn.relu, bias=False, key=jax.random.key(settings.seed))
        atoms = encoder.weight.value.T
        decoder = Dense.from_weights(Param(atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)))
        return SparseAutoEncoder(encoder, decoder, lam=settings.lam, k=settings.k)
