"""The training rule that turns the Gauss-Newton diagonal into a rate for each parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sennit.core.traversal import flatten
from sennit.core.types import PyTree
from sennit.solve.diagonal import Residuals, diagonal_by_slot


class _Rates(NamedTuple):
    steps: jax.Array
    diagonal: PyTree


@dataclass(frozen=True, eq=False)
class Curvature:
    """The rule of Torch7's `unsup` trainer, as `Trainer(..., curvature=Curvature())`.

    Each update is divided, entry by entry, by the clipped `diag_hessian`. With `optax.sgd(η)` that is
    θ ← θ − η ∇E / h.

    Args:
        every: Estimate before the first step, and again after this many steps.
        clip: The least and the greatest curvature that is used.
        anneal: δ in η / (1 + δ k), where k counts the periods of `every` steps that have passed.
        samples: A batch (an array or a tuple) to estimate on. The default is the step's own batch.
        residuals: As for `diag_hessian`.
    """

    every: int = 100
    clip: tuple[float, float] = (0.02, 50.0)
    anneal: float = 0.0
    samples: PyTree = None
    residuals: Residuals | None = None

    def __post_init__(self) -> None:
        if self.every < 1 or self.anneal < 0 or not 0 < self.clip[0] <= self.clip[1]:
            raise ValueError(f"Curvature needs every ≥ 1, anneal ≥ 0 and 0 < clip[0] ≤ clip[1], got {self}.")

    def estimate(self, model: PyTree, batch: Sequence[PyTree], indices: list[int], key: jax.Array) -> list[jax.Array]:
        """The diagonal, before clipping.

        Args:
            model: The model being trained.
            batch: The step's batch, which is used unless there are `samples`.
            indices: The slots of the trained arrays.
            key: For the random probes.

        Returns:
            An array for each slot.
        """
        if self.samples is not None:
            batch = self.samples if isinstance(self.samples, tuple) else (self.samples,)
        return diagonal_by_slot(flatten(model), indices, batch, self.residuals, exact=None, probes=1, key=key)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The rule, to follow an optimiser.

        Returns:
            An Optax transformation whose update takes `diagonal_fn`, a function from a key to the diagonal.
        """

        def init(params: PyTree) -> _Rates:
            return _Rates(jnp.zeros((), jnp.int32), jax.tree.map(lambda leaf: jnp.ones_like(leaf.real), params))

        def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, _Rates]:
            def estimate() -> PyTree:
                diagonal = extra["diagonal_fn"](jax.random.key(state.steps))
                return jax.tree.map(lambda h: jnp.clip(h, *self.clip), diagonal)

            diagonal = jax.lax.cond(state.steps % self.every == 0, estimate, lambda: state.diagonal)
            slowing = 1 + self.anneal * (state.steps // self.every)
            scaled = jax.tree.map(lambda update, h: update / (h * slowing), updates, diagonal)
            return scaled, _Rates(state.steps + 1, diagonal)

        return optax.GradientTransformationExtraArgs(init, update)
