"""`--model tied`."""

import jax

from sennit.layers.dense import Dense
from sennit.recipes.datasets import Dataset
from sennit.recipes.recipe import Recipe
from sennit.recipes.settings import Settings
from sennit.unsup.models.autoencoders import SparseAutoEncoder
from sennit.unsup.models.pipeline import Preprocessor


class TiedRecipe(Recipe):
    """A ReLU autoencoder with one matrix, and an L1 penalty weighted by the filters' norms."""

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        encoder = Dense(dataset.features, settings.atoms, jax.nn.relu, key=jax.random.key(settings.seed))
        return SparseAutoEncoder(encoder, lam=settings.lam, normalize=False)
