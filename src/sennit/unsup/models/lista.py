"""LISTA: a few steps of iterative shrinkage, with learned matrices."""

from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Param, value_of
from sennit.layers.activations import soft_shrink
from sennit.layers.dense import Dense


class LISTA(Module):
    """An encoder that repeats z ← shrink(xW + zS, θ) from z = 0, every step with the same W, S and θ.

    It starts as `steps` steps of ISTA for the `(atoms, features)` dictionary and `lam`, and is not tied to them.

    >>> sn.unsup.LISTA(jnp.eye(2), 1.0, steps=3)(jnp.array([[3.0, 0.5]])).tolist()
    [[2.0, 0.0]]
    """

    def __init__(self, dictionary: Any, lam: float, *, steps: int = 3) -> None:
        require_sizes("LISTA", steps=steps)
        atoms = jnp.asarray(value_of(dictionary), float)
        if atoms.ndim != 2 or not lam >= 0:
            raise ValueError(f"LISTA needs a dictionary (atoms, features) and lam ≥ 0, got {atoms.shape} and {lam}.")
        largest = jnp.linalg.norm(atoms, 2) ** 2
        rate = 1 / jnp.where(largest > 0, largest, 1)
        self.drive = Dense.from_weights(Param(rate * atoms.T), bias=False)
        self.lateral = Dense.from_weights(Param(jnp.eye(len(atoms)) - rate * atoms @ atoms.T), bias=False)
        self.threshold = Param(jnp.full(len(atoms), rate * lam))
        self.steps = steps

    def __call__(self, x: Any) -> jax.Array:
        drive = self.drive(x)
        threshold = jnp.broadcast_to(jnp.abs(self.threshold.value), drive.shape)
        codes = soft_shrink(drive, threshold)
        for _ in range(self.steps - 1):
            codes = soft_shrink(drive + self.lateral(codes), threshold)
        return codes
