"""Data with a known answer, and the samples that the command line would draw from it."""

import numpy as np

from sennit.data import open_data
from sennit.unsup.fit.samplers import sampler_for
from sennit.unsup.fit.settings import VERSION
from sennit.unsup.fit.table import choose


def dataset_of(path, **options):
    sampler = sampler_for(open_data(path, rows=options.get("rows")))
    _, settings = choose({"version": VERSION, **options}, sampler)
    return sampler.dataset(settings)


def planted_rows(count=2000, seed=0):
    """Centred rows of 16 features, each a sum of 3 of 32 unit atoms."""
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(32, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    chosen = np.argsort(rng.random((count, 32)), axis=1)[:, :3]
    rows = np.einsum("nk,nkf->nf", rng.normal(size=(count, 3)), atoms[chosen])
    return np.float32(rows - rows.mean(0))
