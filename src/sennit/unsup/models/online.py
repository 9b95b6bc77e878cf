"""Online dictionary learning (Mairal, Bach, Ponce and Sapiro, 2010): the quickest way to a dictionary on a CPU."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.param import Param
from sennit.layers.dense import Dense
from sennit.training.batches import DataLoader
from sennit.unsup.models.atoms import sampled_atoms
from sennit.unsup.models.coding import SparseCoder
from sennit.unsup.solvers.descent import solve_descent
from sennit.unsup.solvers.problem import Problem

# The statistics of step s count (s / t) to this power at step t, since early codes came from a poor dictionary.
_FORGETTING = 10
# An atom is replaced when it is used less than this share of the average, once it has had this many steps.
_RARE, _PATIENCE = 0.01, 10
_MAX_ITER = 20


def learn_dictionary(
    data: Any,
    n_code: int,
    lam: float,
    *,
    steps: int = 200,
    batch_size: int = 512,
    nonnegative: bool = False,
    tol: float = 0.05,
    seed: int = 0,
) -> SparseCoder:
    """Fit `n_code` unit atoms to the rows of `data`, which may be a memory map. It needs no learning rate.

    Each step codes a batch to `tol`, then refits every atom to running sums over all batches so far. It runs on the
    CPU; for another device, checkpoints or a convolutional dictionary, give a `SparseCoder` to `train`.
    """
    from sennit.unsup.solvers.kernels.atoms import accumulate, refit

    require_sizes("learn_dictionary", n_code=n_code, steps=steps, batch_size=batch_size)
    data = np.asarray(data) if isinstance(data, list) or hasattr(data, "to_numpy") else data
    if len(data.shape) != 2 or not min(data.shape):
        raise ValueError(f"learn_dictionary needs a matrix with a sample in each row, got shape {data.shape}.")
    if not (0 < lam < np.inf and tol > 0):
        raise ValueError(f"learn_dictionary: lam and tol must be positive, got {lam} and {tol}.")
    dtype, rng = jnp.result_type(float), np.random.default_rng(seed)
    loader = DataLoader(data, batch_size=min(batch_size, len(data)), shuffle=True, seed=seed, drop_last=True)
    atoms = sampled_atoms(data, n_code, rng).astype(dtype)
    code_products, data_products, born = np.zeros((n_code, n_code), dtype), np.zeros_like(atoms), np.zeros(n_code)
    for step, batch in zip(range(1, steps + 1), itertools.chain.from_iterable(itertools.repeat(loader))):
        x = np.array(batch, dtype, order="C") / dtype.type(lam)  # In units of λ, the sums cannot overflow.
        codes, info = solve_descent(Problem(x, atoms, 1.0, nonnegative=nonnegative), None, tol, _MAX_ITER)
        if not np.isfinite(info.objective).all():
            raise ValueError("learn_dictionary: the data holds NaN or infinity.")
        code_products *= (1 - 1 / step) ** _FORGETTING
        data_products *= (1 - 1 / step) ** _FORGETTING
        accumulate(x, codes, code_products, data_products)
        refit(atoms, code_products, data_products)
        use = code_products.diagonal()
        rare = np.flatnonzero((use < _RARE * np.median(use)) & (step - born >= _PATIENCE))
        if len(rare) and step < 0.8 * steps:
            atoms[rare], born[rare] = sampled_atoms(x, len(rare), rng), step
            code_products[rare] = code_products[:, rare] = data_products[rare] = 0
    return SparseCoder(Dense.from_weights(Param(atoms), bias=False), lam=lam, tol=tol, nonnegative=nonnegative)
