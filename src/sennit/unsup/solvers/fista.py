"""FISTA (Beck and Teboulle, 2009): proximal gradient steps, each taken from a point ahead of the last."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.types import PyTree
from sennit.unsup.solvers.problem import Problem, per_sample


class Momentum(NamedTuple):
    """`x` is the last iterate, `ahead` the point from which to step next, and `t` sets how far ahead that is."""

    x: PyTree
    ahead: PyTree
    t: Array


def accelerate(state: Momentum, new: PyTree, restart: Array) -> Momentum:
    """FISTA's update for one problem, given the proximal gradient step `new` from `state.ahead`.

    `restart` drops the momentum, which pays when it points uphill (O'Donoghue and Candès, 2015).
    """
    t = jnp.where(restart, 1, state.t)
    next_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
    ahead = jax.tree.map(lambda now, last: (now + (t - 1) / next_t * (now - last)).astype(now.dtype), new, state.x)
    return Momentum(new, ahead, next_t)


class Fista:
    """FISTA for a `Problem`, with a fixed step for each atom, and momentum for each sample apart."""

    def __init__(self, problem: Problem, *, restarts: bool = True) -> None:
        self.problem = problem
        self.restarts = restarts
        self.steps = problem.step_sizes()

    def begin(self, codes: Array) -> Momentum:
        return Momentum(codes, codes, jnp.ones(codes.shape[0], codes.dtype))

    def advance(self, state: Momentum, count: int, done: Array | int) -> Momentum:
        return jax.lax.fori_loop(0, count, lambda _, state: self._iterate(state), state)

    def _iterate(self, state: Momentum) -> Momentum:
        new = self.problem.prox(state.ahead + self.steps * self.problem.slope(state.ahead), self.steps)
        is_uphill = per_sample((state.ahead - new) * (new - state.x) / self.steps) > 0
        return jax.vmap(accelerate)(state, new, is_uphill if self.restarts else jnp.zeros_like(is_uphill))


def fista_steps(problem: Problem, start: Array, steps: int) -> Array:
    """A fixed number of plain FISTA steps, with no test of convergence."""
    fista = Fista(problem, restarts=False)
    return fista.advance(fista.begin(start), steps, done=0).x
