"""Flattening a model and rebuilding it."""

import itertools
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import sennit as sn
from benchmarks import peers
from benchmarks.families import between, generator, optional, summarise
from benchmarks.timing import race

torch = optional("torch")


def round_trip(rng: np.random.Generator, leaves: int, parameters: int) -> dict[str, float]:
    """Dense layers of several widths. `ravel_pytree` gets their arrays in a plain list, which it walks fastest."""
    layers = leaves // 2
    widths = np.maximum(1, rng.uniform(0.5, 1.5, layers + 1) * (parameters / layers) ** 0.5).astype(int)
    model = sn.Chain(*(sn.Dense.from_weights(sn.Param(rng.normal(size=shape))) for shape in itertools.pairwise(widths)))
    arrays = jax.tree.leaves(model)
    expected = np.concatenate(arrays, axis=None)

    def there_and_back(flatten: Any, tree: Any) -> tuple[Any, Any]:
        vector, rebuild = flatten(tree)
        return vector, rebuild(vector)

    def check(results: dict[str, Any]) -> None:
        for vector, rebuilt in results.values():
            np.testing.assert_array_equal(vector, expected)
            np.testing.assert_array_equal(np.concatenate(jax.tree.leaves(rebuilt), axis=None), expected)

    contenders = {
        "Sennit destructure and rebuild": lambda: there_and_back(sn.destructure, model),
        "ravel_pytree": lambda: there_and_back(ravel_pytree, arrays),
    }
    if torch and jax.default_backend() == "cpu":
        tensors = list(map(peers.tensor, arrays))

        def in_torch() -> tuple[Any, Any]:
            vector = torch.nn.utils.parameters_to_vector(tensors)
            torch.nn.utils.vector_to_parameters(vector, tensors)
            return vector, tensors

        contenders["PyTorch, in place"] = in_torch
    return race(f"S4. To a vector and back, {len(arrays)} leaves, {expected.size:,} parameters", contenders, check)


def family(cases: int = 8) -> None:
    rng = generator()
    shapes = [(between(rng, 20, 500), between(rng, 10**4, 10**7)) for _ in range(cases)]
    summarise("S4. Time over Sennit's", [round_trip(rng, *shape) for shape in shapes])


PARTS = {"round-trip": family}
