"""Flattening a model and rebuilding it."""

from typing import Any

import jax
import numpy as np
import torch
from jax.flatten_util import ravel_pytree
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sennit as sn
from benchmarks import peers
from benchmarks.timing import race


def compare(layers: int, width: int) -> tuple[dict[str, float], dict[str, float]]:
    rng = np.random.default_rng(0)
    weights = [sn.Param(rng.normal(size=(99, width))) for _ in range(layers)]
    model = sn.Chain(*map(sn.Dense.from_weights, weights))
    tree = jax.tree.leaves(model)
    parameters = [torch.nn.Parameter(peers.tensor(leaf)) for leaf in tree]
    expected = np.concatenate([np.ravel(leaf) for leaf in tree])
    title = f"{len(tree):,} leaves, {expected.size:,} parameters"

    def check(results: dict[str, Any]) -> None:
        for result in results.values():
            leaves = [
                getattr(leaf, "data", leaf) if torch.is_tensor(leaf) else leaf for leaf in jax.tree.leaves(result)
            ]
            joined = np.concatenate([np.ravel(leaf.cpu() if torch.is_tensor(leaf) else leaf) for leaf in leaves])
            np.testing.assert_array_equal(joined, expected)

    flatten = {
        "Sennit destructure": lambda: sn.destructure(model)[0],
        "Sennit, a plain list of arrays": lambda: sn.destructure(tree)[0],
        "ravel_pytree": lambda: ravel_pytree(tree)[0],
        "PyTorch parameters_to_vector": torch.no_grad()(lambda: parameters_to_vector(parameters)),
    }
    flattening = race(f"S4. Model to vector: {title}", flatten, check, calls=20)

    (vector, rebuild), unravel, flat = sn.destructure(model), ravel_pytree(tree)[1], peers.tensor(expected)
    rebuilds = {
        "Sennit rebuild": lambda: rebuild(vector),
        "ravel_pytree's unravel": lambda: unravel(vector),
        "PyTorch vector_to_parameters": lambda: vector_to_parameters(flat, parameters) or parameters,
    }
    return flattening, race(f"S4. Vector to model: {title}", rebuilds, check, calls=20)


def growth() -> None:
    usual, more_leaves, more_of_both = compare(100, 100), compare(1000, 10), compare(1000, 100)
    print(f"\n{'Growth in time at ten times the leaves':40}{'same parameters':>16}{'ten times those too':>22}")
    for small, leaves, both in zip(usual, more_leaves, more_of_both):
        for name in small:
            print(f"  {name:38}{leaves[name] / small[name]:>16.1f}{both[name] / small[name]:>22.1f}")


PARTS = {"usual": lambda: compare(100, 100), "growth": growth}
