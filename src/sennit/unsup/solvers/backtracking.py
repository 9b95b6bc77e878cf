"""FISTA with backtracking, for any smooth loss and any proximal step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sennit.core.arrays import is_traced
from sennit.unsup.solvers.convergence import MOST_ITERATIONS, warn_unless

_GROWTH, _MOST_GROWTHS = 1.5, 200


class FistaResult(NamedTuple):
    """`x` is the last proximal iterate, and `lipschitz` the last estimate, with which to start a similar problem."""

    x: Any
    iterations: jax.Array
    converged: jax.Array
    lipschitz: jax.Array


def fista(
    loss: Callable[[Any], jax.Array],
    prox: Callable[[Any, jax.Array], Any],
    start: Any,
    *,
    tol: float = 1e-4,
    max_iter: int = 10_000,
    lipschitz: float | None = None,
) -> FistaResult:
    """Minimise `loss(x) + g(x)` over an array or a tree, where `prox(v, step)` is argmin g(x) + ‖x − v‖² / (2 step).

    With no dual to consult, it stops when the proximal gradient has fallen to `tol` times its first size.
    `lipschitz` is a first guess, which backtracking raises; by default it is measured along the first gradient.

    >>> result = sn.unsup.fista(lambda x: (x - 3) ** 2 / 2, lambda v, step: sn.soft_shrink(v, step), jnp.array(0.0))
    >>> round(float(result.x), 3), bool(result.converged)
    (2.0, True)
    """
    if not (tol > 0 and max_iter >= 0 and (lipschitz is None or is_traced(lipschitz) or lipschitz > 0)):
        raise ValueError(
            f"fista: tol and lipschitz must be positive and max_iter not negative, got {tol}, {lipschitz}, {max_iter}."
        )
    result = run_fista(loss, prox, start, tol, min(max_iter, MOST_ITERATIONS), lipschitz)
    warn_unless(result.converged, f"fista did not reach tol={tol:g} in {max_iter} iterations. Raise max_iter or tol.")
    return result


def run_fista(
    loss: Callable[[Any], jax.Array], prox: Callable[..., Any], start: Any, tol: float, max_iter: int, guess: Any = None
) -> FistaResult:
    tree, value_and_gradient = optax.tree, jax.value_and_grad(loss)
    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, 1.0)), start)
    dtype = jnp.finfo(jnp.result_type(*jax.tree.leaves(start), jnp.float32)).dtype
    rounding = 4 * max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(start))

    def like_start(values: Any) -> Any:
        return jax.tree.map(lambda leaf, model: jnp.asarray(leaf).astype(model.dtype), values, start)

    def iterate(state: Any) -> Any:
        count, x, ahead, t, lipschitz, first, _ = state
        value, gradient = value_and_gradient(ahead)
        gradient = tree.conj(gradient)  # JAX's complex gradient is the conjugate of the uphill direction.

        def propose(lipschitz: jax.Array, tries: Any) -> Any:
            new = like_start(prox(tree.add_scale(ahead, -1 / lipschitz, gradient), 1 / lipschitz))
            move = tree.sub(new, ahead)
            bound = value + tree.vdot(gradient, move).real + lipschitz / 2 * tree.norm(move, squared=True)
            return lipschitz, new, loss(new) <= bound + rounding * jnp.abs(value), tries + 1

        lipschitz, new, is_accepted, _ = jax.lax.while_loop(
            lambda trial: ~trial[2] & (trial[3] < _MOST_GROWTHS),
            lambda trial: propose(trial[0] * _GROWTH, trial[3]),
            propose(lipschitz, 0),
        )
        new = tree.where(is_accepted, new, x)
        move, change = tree.sub(ahead, new), tree.sub(new, x)
        slope = (lipschitz * tree.norm(move)).astype(dtype)
        first = jnp.where(count == 0, slope, first)
        is_settled = (slope <= tol * first) | (tree.norm(move) <= rounding * tree.norm(new))
        t = jnp.where(tree.vdot(move, change).real > 0, 1, t)
        next_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        status = jnp.where(is_accepted, is_settled, -1).astype(jnp.int32)
        ahead = like_start(tree.add_scale(new, (t - 1) / next_t, change))
        return count + 1, new, ahead, next_t, lipschitz, first, status

    one = jnp.ones((), dtype)
    guess = _curvature_along_gradient(loss, start) if guess is None else guess
    state = (jnp.int32(0), start, start, one, jnp.asarray(guess, dtype), one, jnp.int32(0))
    count, x, _, _, lipschitz, _, status = jax.lax.while_loop(lambda s: (s[0] < max_iter) & (s[6] == 0), iterate, state)
    return FistaResult(x, count, status == 1, lipschitz)


def _curvature_along_gradient(loss: Callable[[Any], jax.Array], x: Any) -> jax.Array:
    """A lower bound on the Lipschitz constant, so that backtracking only ever has to raise it."""
    gradient, pull_back = jax.vjp(jax.grad(loss), x)
    curvature = optax.tree.norm(pull_back(gradient)[0]) / optax.tree.norm(gradient)
    return jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, 1e-3)
