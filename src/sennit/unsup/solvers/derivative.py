"""The derivative of a lasso problem's solution."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sennit.unsup.solvers.convergence import warn_unless
from sennit.unsup.solvers.problem import Problem, for_samples, per_sample

_MOST_ITERATIONS = 10_000
Linear = Callable[[jax.Array], jax.Array]


def change_in_codes(problem: Problem, tangent: Problem, codes: jax.Array) -> jax.Array:
    """On the support, the slope stays at λ sign(z) as the problem changes: a linear system for the change in z."""
    support = codes != 0

    def imbalance(problem: Problem, codes: jax.Array) -> jax.Array:
        return jnp.where(support, problem.downhill(codes)[0] - problem.lam * jnp.sign(codes), 0)

    def stiffness(change: jax.Array) -> jax.Array:
        pull = jax.jvp(functools.partial(imbalance, problem), (codes,), (jnp.where(support, change, 0),))[1]
        return jnp.where(support, -pull, change)

    def invert(_: Any, push: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jnp.where(support, _least_change(problem, support, push), push)

    push = jax.jvp(lambda problem: imbalance(problem, codes), (problem,), (tangent,))[1]
    change = jax.lax.custom_linear_solve(stiffness, push, invert, symmetric=True)
    # The system sees only which codes are not zero, and would give a finite answer for NaN.
    return change * jnp.where(jnp.isnan(codes), codes, 1)


def change_in_objective(problem: Problem, tangent: Problem, codes: jax.Array) -> jax.Array:
    """At the minimum, the change in z does not move the objective."""

    def objective(problem: Problem) -> jax.Array:
        return problem.downhill(codes)[1] + problem.lam * per_sample(jnp.abs(codes))

    return jax.jvp(objective, (problem,), (tangent,))[1]


def _least_change(problem: Problem, support: jax.Array, push: jax.Array) -> jax.Array:
    """The pseudo-inverse of the stiffness AᵀA, times `push`.

    Duplicate atoms, or more active atoms than features, make the stiffness singular, and plain conjugate gradients
    then diverge. Least squares with Aᵀ and then with A do not.
    """
    norms = problem.atom_norms()

    def forward(change: jax.Array) -> jax.Array:
        change = jnp.where(support, change / norms, 0)
        signal = problem.synthesise(change)
        parts = [signal if problem.mask is None else problem.mask * signal]
        parts += [] if problem.anchor is None else [jnp.sqrt(problem.beta) * change]
        return jnp.concatenate([part.reshape(len(part), -1) for part in parts], 1)

    pull_back = jax.vjp(forward, jnp.zeros_like(push))[1]

    def adjoint(signal: jax.Array) -> jax.Array:
        return pull_back(signal)[0]

    signal = _least_squares(adjoint, forward, jnp.where(support, push / norms, 0))
    return _least_squares(forward, adjoint, signal) / norms


def _least_squares(forward: Linear, adjoint: Linear, target: jax.Array) -> jax.Array:
    """For each sample apart, the shortest v that minimises ‖forward(v) − target‖, by the CGLS iteration."""
    unit = jnp.abs(target).max(tuple(range(1, target.ndim)))
    target /= for_samples(jnp.where(unit > 0, unit, 1), target)
    rounding = (2 * jnp.finfo(target.dtype).eps) ** 2 * per_sample(target**2)

    def iterate(state: Any) -> Any:
        count, is_open, solution, residual, direction, size, gain = state
        image = forward(direction)
        step = jnp.where(is_open, size / per_sample(image**2), 0)
        solution += for_samples(step, solution) * direction
        residual -= for_samples(step, residual) * image
        slope = adjoint(residual)
        new_size = per_sample(slope**2)
        direction = slope + for_samples(jnp.where(is_open, new_size / size, 0), slope) * direction
        # The largest 1 / step estimates ‖forward‖², which says how small rounding lets the slope become.
        gain = jnp.where(is_open, jnp.maximum(gain, 1 / step), gain)
        return count + 1, is_open & (new_size > rounding * gain), solution, residual, direction, new_size, gain

    slope = adjoint(target)
    size = per_sample(slope**2)
    state = (0, size > 0, 0 * slope, target, slope, size, jnp.zeros_like(size))
    _, is_open, solution, *_ = jax.lax.while_loop(lambda s: (s[0] < _MOST_ITERATIONS) & s[1].any(), iterate, state)
    warn_unless(~is_open.any(), "The derivative of the codes did not converge: the active atoms are nearly dependent.")
    return solution * for_samples(unit, solution)
