"""LISTA: a few steps of iterative shrinkage, with learned matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Param
from sennit.core.types import ArrayInput
from sennit.layers.dense import Dense
from sennit.unsup.solvers.arguments import real_array
from sennit.unsup.solvers.penalties import Penalty, StoredPenalty, chosen_penalty, require_atoms


class LISTA(Module):
    """An encoder that repeats z ← shrink(xW + zS, θ) from z = 0, every step with the same W, S and θ.

    It starts as ISTA for a lasso problem, and is not tied to that problem's dictionary.

    Args:
        dictionary: The atoms, `(atoms, features)`.
        lam: The weight of the penalty.
        penalty: A `Penalty`, whose proximal map does the shrinking. By default it is the L1 norm.
        steps: How many times it shrinks.

    Example:
        >>> sn.unsup.LISTA(jnp.eye(2), 1.0, steps=3)(jnp.array([[3.0, 0.5]])).tolist()
        [[2.0, 0.0]]
    """

    def __init__(self, dictionary: ArrayInput, lam: float, *, penalty: Penalty | None = None, steps: int = 3) -> None:
        require_sizes("LISTA", steps=steps)
        atoms = jnp.asarray(real_array(dictionary, "the dictionary"), float)
        if atoms.ndim != 2 or not lam >= 0:
            raise ValueError(f"LISTA needs a dictionary (atoms, features) and lam ≥ 0, got {atoms.shape} and {lam}.")
        penalty = chosen_penalty(penalty)
        require_atoms(penalty, len(atoms))
        largest = jnp.linalg.norm(atoms, 2) ** 2
        rate = 1 / jnp.where(largest > 0, largest, 1)
        gram = jnp.matmul(atoms, atoms.T, precision="highest")
        most = float(jnp.finfo(atoms.dtype).max)
        threshold = jnp.minimum(rate * min(lam, most), most)
        self.drive = Dense.from_weights(Param(rate * atoms.T), bias=False)
        self.lateral = Dense.from_weights(Param(jnp.eye(len(atoms)) - rate * gram), bias=False)
        self.threshold = Param(jnp.full(len(atoms) if penalty.separable else (), threshold))
        self.stored_penalty = StoredPenalty(penalty)
        self.steps = steps

    def __call__(self, x: ArrayInput) -> Array:
        """Samples `(..., features)` to codes `(..., atoms)`."""
        drive = self.drive(real_array(x, "x"))
        penalty, threshold = self.stored_penalty.unpacked(), jnp.abs(self.threshold.value)

        def shrink(points: Array) -> Array:
            rows = points.reshape(-1, points.shape[-1])
            return jax.vmap(lambda row: penalty.prox(row, threshold))(rows).reshape(points.shape).astype(points.dtype)

        codes = shrink(drive)
        for _ in range(self.steps - 1):
            codes = shrink(drive + self.lateral(codes))
        return codes
