"""Running an algorithm in JAX until the duality gap certifies every sample."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.admm import Admm
from sennit.unsup.solvers.convergence import depending_on, is_within
from sennit.unsup.solvers.fista import Fista
from sennit.unsup.solvers.problem import (
    Problem,
    SolverInfo,
    finite_samples,
    for_samples,
    largest_per_sample,
    where_samples,
)

# The gap costs as much as an iteration, and a GPU waits for the host to read it. So it is taken only this often.
_CHECK_EVERY = 10

Solution: TypeAlias = tuple[Array, SolverInfo]


class Algorithm(Protocol):
    """An iteration for one `Problem`. Its state is a named tuple that holds the codes as `x`."""

    def begin(self, codes: Array) -> Any:
        """The state from which to start."""

    def advance(self, state: Any, count: int, done: Array | int) -> Any:
        """The state `count` iterations later, after `done` earlier ones."""


ALGORITHMS: dict[str, Callable[[Problem], Algorithm]] = {"fista": Fista, "admm": Admm}


def jax_solver(problem: Problem, method: str, tol: float, max_iter: int) -> Callable[[Problem, Array | None], Solution]:
    """A compiled solver for problems like this one. It takes the problem, and codes to start from or None."""
    compiled = _compiled_solve
    if not (problem.has_atoms and problem.has_built_in_penalty):
        # A user's methods may read values that have changed since the last call, so they are traced anew.
        compiled = jax.jit(functools.partial(_solve), static_argnames=_STATIC)
    return functools.partial(compiled, method=method, tol=tol, max_iter=max_iter, odd=max_iter % _CHECK_EVERY)


def _solve(problem: Problem, start: Array | None, *, method: str, tol: Array, max_iter: Array, odd: int) -> Solution:
    """Each sample is solved in its own units, since an objective that underflowed would pass for a solved problem.

    A sample that is not finite gets NaN, and does not touch the others.
    """
    if start is None:
        start = jnp.zeros(problem.code_shape, problem.x.dtype)
    is_sound = finite_samples(problem.x, problem.mask, problem.anchor, start) & (problem.lam > 0)
    if problem.beta is not None:
        is_sound &= problem.beta >= 0
    unit = _units(problem)

    def in_units(array: Array) -> Array:
        return where_samples(is_sound, array / for_samples(unit, array), jnp.nan)

    x, anchor, start = jax.tree.map(in_units, (problem.x, problem.anchor, start))
    limits = jnp.finfo(x.dtype)
    lam = jnp.minimum(problem.lam / unit, limits.max**0.5)
    problem = dataclasses.replace(problem, x=x, anchor=anchor, lam=lam, unit=unit)
    with jax.default_matmul_precision("highest"):
        # A vanishing step only moves the start to where the penalty is finite.
        start = problem.prox(start, for_samples(limits.tiny**0.5 / jnp.maximum(lam, 1), start))
        codes, info = _until_certified(problem, ALGORITHMS[method](problem), start, tol, max_iter, odd)
    codes = where_samples(~jnp.isnan(info.objective), codes * for_samples(unit, codes), jnp.nan)
    return codes, info._replace(objective=info.objective * unit * unit, gap=info.gap * unit * unit)


_STATIC = ("method", "odd")
_compiled_solve = jax.jit(_solve, static_argnames=_STATIC)


def _units(problem: Problem) -> Array:
    """For each sample, a power of two near its size, so that dividing by it rounds nothing."""
    size = largest_per_sample(problem.x)
    if problem.anchor is not None:
        size = jnp.maximum(size, largest_per_sample(problem.anchor))
    _, exponent = jnp.frexp(jnp.where(size > 0, size, problem.lam))
    limits = jnp.finfo(size.dtype)
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent, limits.minexp, -limits.minexp))


class _Progress(NamedTuple):
    iterations: Array
    state: Any
    codes: Array
    info: SolverInfo


def _until_certified(
    problem: Problem, algorithm: Algorithm, start: Array, tol: Array, max_iter: Array, odd: int
) -> Solution:
    """Iterate until every sample's gap has been small enough. Each keeps the first codes for which it was.

    The `odd` iterations that do not fill a round come first, so that every loop between two checks has a fixed length.
    """

    def certify(codes: Array, iterations: Array) -> SolverInfo:
        objective, gap = problem.objective_and_gap(codes)
        return SolverInfo(jnp.full(gap.shape, iterations), objective, gap, is_within(tol, objective, gap))

    def goes_on(progress: _Progress) -> Array:
        is_open = ~progress.info.converged & ~jnp.isnan(progress.info.objective)
        return (progress.iterations < max_iter) & is_open.any()

    def take_round(progress: _Progress, length: int = _CHECK_EVERY) -> _Progress:
        state = algorithm.advance(progress.state, length, progress.iterations)
        iterations = progress.iterations + length
        keep_certified = functools.partial(where_samples, progress.info.converged)
        codes, info = jax.tree.map(
            keep_certified, (progress.codes, progress.info), (state.x, certify(state.x, iterations))
        )
        return _Progress(iterations, state, codes, info)

    progress = _Progress(jnp.int32(0), algorithm.begin(start), start, certify(start, jnp.int32(0)))
    # Under `shard_map`, whatever will come to differ between devices must have that type from the start.
    progress = depending_on(goes_on(progress), progress)
    if odd:
        progress = take_round(progress, odd)
    progress = jax.lax.while_loop(goes_on, take_round, progress)
    return progress.codes, progress.info
