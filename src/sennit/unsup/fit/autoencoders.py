"""`--model tied`."""

import jax

from sennit.layers.dense import Dense
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.pipeline import Preprocessor
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Settings
from sennit.unsup.sae.autoencoders import SparseAutoEncoder


class TiedRecipe(Recipe):
    """A ReLU autoencoder with one matrix, and an L1 penalty weighted by the filters' norms."""

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        encoder = Dense(dataset.features, settings.atoms, jax.nn.relu, key=jax.random.key(settings.seed))
        return SparseAutoEncoder(encoder, lam=settings.lam, normalize=False)
