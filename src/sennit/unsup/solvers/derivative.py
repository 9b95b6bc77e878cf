"""How a problem's solution changes with the problem, from the conditions that hold at the minimum."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.conjugate_gradients import least_squares, solve_symmetric
from sennit.unsup.solvers.problem import Problem, for_samples, per_sample


def changes_at_minimum(problem: Problem, tangent: Problem, codes: Array, warns: bool) -> tuple[Array, Array]:
    """The changes in the optimal `codes` and in each sample's objective, as the problem moves along `tangent`.

    If a sample's linear system cannot be solved, there is a warning, or without `warns` its change is NaN.
    """

    def objective(problem: Problem) -> Array:
        return problem.slope_and_energy(codes)[1] + problem.charge(codes)

    with jax.default_matmul_precision("highest"):
        # At a minimum, the change in the codes does not move the objective, unless a constraint moves with them.
        _, objective_change = jax.jvp(objective, (problem,), (tangent,))
        if problem.is_l1:
            return change_on_support(problem, tangent, codes, warns), objective_change
        code_change = _change_of_fixed_point(problem, tangent, codes, warns)
        if not problem.has_built_in_penalty:
            objective_change += per_sample(_force_on_constraints(problem, codes) * code_change)
        return code_change, objective_change


def change_on_support(problem: Problem, tangent: Problem, codes: Array, warns: bool) -> Array:
    """For L1. Where z is not zero, the slope stays at λ sign(z): a linear system for the change in z."""
    support = codes != 0
    signs = jnp.sign(codes)

    def imbalance(problem: Problem, codes: Array) -> Array:
        weights = problem.penalty._weights_like(codes)
        return jnp.where(support, problem.slope(codes) - problem.lam * (weights * signs), 0)

    def stiffness(change: Array) -> Array:
        _, pull = jax.jvp(functools.partial(imbalance, problem), (codes,), (jnp.where(support, change, 0),))
        return jnp.where(support, -pull, change)

    def invert(_: object, push: Array) -> Array:
        return jnp.where(support, _least_change(problem, support, push, warns), push)

    _, push = jax.jvp(lambda problem: imbalance(problem, codes), (problem,), (tangent,))
    return _keeping_nan(jax.lax.custom_linear_solve(stiffness, push, invert, symmetric=True), codes)


def _least_change(problem: Problem, support: Array, push: Array, warns: bool) -> Array:
    """The pseudo-inverse of the stiffness AᵀA, times `push`.

    Duplicate atoms, or more active atoms than features, make the stiffness singular, and plain conjugate gradients
    then diverge. Least squares with Aᵀ and then with A do not.
    """
    lengths = problem.atom_lengths()

    def forward(change: Array) -> Array:
        change = jnp.where(support, change / lengths, 0)
        signals = problem.synthesise(change)
        parts = [signals if problem.mask is None else problem.mask * signals]
        if problem.beta is not None:
            parts.append(jnp.sqrt(problem.beta) * change)
        return jnp.concatenate([part.reshape(part.shape[0], math.prod(part.shape[1:])) for part in parts], 1)

    _, transpose = jax.vjp(forward, jnp.zeros_like(push))

    def adjoint(signals: Array) -> Array:
        return transpose(signals)[0]

    signals = least_squares(adjoint, forward, jnp.where(support, push / lengths, 0), warns)
    return least_squares(forward, adjoint, signals, warns) / lengths


def _change_of_fixed_point(problem: Problem, tangent: Problem, codes: Array, warns: bool) -> Array:
    """For any penalty. The codes are a fixed point of the proximal gradient step, z = prox(z + t slope(z)).

    Let P be the derivative of prox, Q that of the gradient step, and b the change in the right side at fixed z. Then
    dz = b + PQ dz. With dz = b + Pw, that is (P − PQP) w = PQ b, which is symmetric in units of √t.
    """
    steps = jax.lax.stop_gradient(problem.step_sizes())
    unit = jnp.sqrt(steps)

    def descend(problem: Problem, codes: Array) -> Array:
        return codes + steps * problem.slope(codes)

    points, through_descent = jax.linearize(functools.partial(descend, problem), codes)
    _, through_prox = jax.linearize(lambda points: problem.prox(points, steps), points)

    def matrix(weights: Array) -> Array:
        change = through_prox(weights * unit)
        return (change - through_prox(through_descent(change))) / unit

    _, direct = jax.jvp(lambda problem: problem.prox(descend(problem, codes), steps), (problem,), (tangent,))
    target = through_prox(through_descent(direct)) / unit
    invert = functools.partial(solve_symmetric, warns=warns)
    weights = jax.lax.custom_linear_solve(matrix, target, invert, symmetric=True)
    return _keeping_nan(direct + through_prox(weights * unit), codes)


def _force_on_constraints(problem: Problem, codes: Array) -> Array:
    """The gradient of the objective. It has no part along the change in the codes, unless a constraint holds them."""
    charge_slope = jax.vmap(jax.grad(problem.penalty.value))(codes)
    # A norm has no gradient at zero, but there the codes do not change.
    charge_slope = jnp.where(jnp.isfinite(charge_slope), charge_slope, 0)
    return for_samples(problem.lam, codes) * charge_slope - problem.slope(codes)


def _keeping_nan(change: Array, codes: Array) -> Array:
    """The linear systems may see only which codes are zero, and would then give a finite answer for NaN."""
    return change * jnp.where(jnp.isnan(codes), codes, 1)
