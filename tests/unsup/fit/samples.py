"""Data with a known answer, and the samples that `fit` would draw from it."""

import numpy as np

from sennit.unsup.fit.defaults import choose
from sennit.unsup.fit.training_data import open_inputs


def chosen(data, **options):
    """The recipe, the settings and the sampler that `fit` would use."""
    sampler = open_inputs({"data": data}, options, None).training
    return *choose(options, sampler), sampler


def dataset_of(data, **options):
    _, settings, sampler = chosen(data, **options)
    return sampler.dataset(settings)


def planted_rows(count=2000, seed=0):
    """Centred rows of 16 features, each a sum of 3 of 32 unit atoms."""
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(32, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    chosen = np.argsort(rng.random((count, 32)), axis=1)[:, :3]
    rows = np.einsum("nk,nkf->nf", rng.normal(size=(count, 3)), atoms[chosen])
    return np.float32(rows - rows.mean(0))
