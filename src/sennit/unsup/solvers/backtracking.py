"""FISTA with backtracking, for any smooth loss and any proximal step."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sennit.core.arrays import is_traced
from sennit.core.types import PyTree
from sennit.cpu.threads import require_jax
from sennit.unsup.solvers.arguments import masked_entries
from sennit.unsup.solvers.convergence import MOST_ITERATIONS, repeat_while, warn_unless
from sennit.unsup.solvers.fista import Momentum, accelerate

# A step that is too long raises the Lipschitz constant by this factor, at most this many times in a row.
_GROWTH, _MOST_GROWTHS = 1.5, 200
# The first guess for a loss that shows no curvature at the start.
_FLAT_GUESS = 1e-3

Loss: TypeAlias = Callable[[PyTree], Array]
Prox: TypeAlias = Callable[[PyTree, Array], PyTree]


class FistaResult(NamedTuple):
    """What `fista` found.

    Attributes:
        x: The last proximal iterate, with the structure and the dtypes of the start.
        iterations: How many steps were taken.
        converged: Whether `tol` was reached.
        lipschitz: The last estimate of the Lipschitz constant, with which to start a similar problem.
    """

    x: PyTree
    iterations: Array
    converged: Array
    lipschitz: Array


def fista(
    loss: Loss,
    prox: Prox,
    start: PyTree,
    *,
    tol: float = 1e-4,
    max_iter: int = 10_000,
    lipschitz: float | Array | None = None,
) -> FistaResult:
    """Minimise `loss(x) + g(x)`, where the loss is smooth and g is known by its proximal map.

    Matrix products in `loss` and `prox` run at full precision, also on a GPU.

    Args:
        loss: A function from `x` to a real scalar.
        prox: `prox(v, step)` is the x that minimises g(x) + ‖x − v‖² / (2 step).
        start: The first `x`: an array or a tree of arrays, real or complex.
        tol: With no dual to consult, it stops when the proximal gradient has fallen to `tol` times its first size.
        max_iter: If it needs more steps, there is a `ConvergenceWarning`.
        lipschitz: A first guess at the Lipschitz constant of the loss's gradient, which backtracking raises. By
            default it is measured at the start.

    Returns:
        The solution, and how the search went.

    Example:
        >>> result = sn.unsup.fista(lambda x: (x - 3) ** 2 / 2, sn.soft_shrink, jnp.array(0.0))
        >>> round(float(result.x), 3), bool(result.converged)
        (2.0, True)
    """
    require_jax("fista")
    is_guess_usable = lipschitz is None or is_traced(lipschitz) or 0 < lipschitz < np.inf
    if not (tol > 0 and max_iter >= 0 and is_guess_usable):
        raise ValueError(
            f"fista: tol and lipschitz must be positive and max_iter not negative, got {tol}, {lipschitz}, {max_iter}."
        )
    if any(masked_entries(leaf) is not None for leaf in jax.tree.leaves(start)):
        raise ValueError("fista: start is a masked array, whose mask cannot be honoured. Fill it in with .filled(0).")
    result = run_fista(loss, prox, start, tol, int(min(max_iter, MOST_ITERATIONS)), lipschitz)
    message = f"fista did not reach tol={tol:g} in {max_iter} iterations. Raise max_iter or tol."
    return warn_unless(result.converged, message, result)


class _Search(NamedTuple):
    momentum: Momentum
    lipschitz: Array
    iterations: Array
    rejections: Array
    first_slope: Array
    is_settled: Array


def run_fista(
    loss: Loss, prox: Prox, start: PyTree, tol: float, max_iter: int, guess: float | Array | None = None
) -> FistaResult:
    """`fista`, without its checks and its warning."""
    start = jax.tree.map(_floating_copy, start)
    real = jnp.finfo(jnp.result_type(*jax.tree.leaves(start), jnp.float32)).dtype

    def goes_on(search: _Search) -> Array:
        return ~search.is_settled & (search.iterations < max_iter) & (search.rejections < _MOST_GROWTHS)

    def attempt(search: _Search) -> _Search:
        return _choose(goes_on(search), _try_step(loss, prox, tol, search), search)

    with jax.default_matmul_precision("highest"):
        lipschitz = jnp.asarray(_least_curvature(loss, start) if guess is None else guess, real)
        zero, one = jnp.int32(0), jnp.ones((), real)
        search = _Search(Momentum(start, start, one), lipschitz, zero, zero, one, is_settled=jnp.array(False))
        search = repeat_while(goes_on, attempt, search)
    return FistaResult(search.momentum.x, search.iterations, search.is_settled, search.lipschitz)


def _try_step(loss: Loss, prox: Prox, tol: float, search: _Search) -> _Search:
    """Take a step if the loss stays below its quadratic bound, and otherwise raise the Lipschitz constant."""
    tree, lipschitz = optax.tree, search.lipschitz
    x, ahead, _ = search.momentum
    rounding = 4 * max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))

    value, gradient = jax.value_and_grad(loss)(ahead)
    gradient = tree.conj(gradient)  # JAX's complex gradient is the conjugate of the uphill direction.
    new = jax.tree.map(_shaped_like, prox(tree.add_scale(ahead, -1 / lipschitz, gradient), 1 / lipschitz), x)
    move = tree.sub(new, ahead)
    distance = _length(move).astype(lipschitz.dtype)
    bound = value + tree.vdot(gradient, move).real + lipschitz / 2 * distance**2
    is_accepted = loss(new) <= bound + rounding * jnp.abs(value)

    slope = lipschitz * distance
    first_slope = jnp.where(search.iterations == 0, slope, search.first_slope)
    is_settled = (slope <= tol * first_slope) | (distance <= rounding * _length(new))
    is_uphill = tree.vdot(move, tree.sub(new, x)).real < 0
    momentum = accelerate(search.momentum, new, is_uphill)
    accepted = _Search(momentum, lipschitz, search.iterations + 1, jnp.int32(0), first_slope, is_settled)
    rejected = search._replace(lipschitz=lipschitz * _GROWTH, rejections=search.rejections + 1)
    return _choose(is_accepted & jnp.isfinite(slope), accepted, rejected)


def _least_curvature(loss: Loss, x: PyTree) -> Array:
    """A lower bound on the Lipschitz constant, so that backtracking only ever has to raise it."""
    gradient, times_hessian = jax.vjp(jax.grad(loss), x)
    steepness = _length(gradient)
    direction = jax.tree.map(lambda leaf: jnp.where(steepness > 0, leaf / steepness, 1).astype(leaf.dtype), gradient)
    curvature = _length(times_hessian(direction)[0]) / _length(direction)
    return jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, _FLAT_GUESS)


def _length(tree: PyTree) -> Array:
    """The Euclidean norm, without squares that would overflow or vanish."""
    sizes = [jnp.abs(leaf).astype(jnp.result_type(leaf.real, jnp.float32)) for leaf in jax.tree.leaves(tree)]
    largest = functools.reduce(jnp.maximum, [size.max(initial=0) for size in sizes])
    unit = jnp.where(largest > 0, largest, 1)
    return unit * jnp.sqrt(sum(jnp.sum((size / unit) ** 2) for size in sizes))


def _floating_copy(leaf: Array | np.ndarray | float) -> Array:
    """JAX may adopt a NumPy buffer, which its owner could go on to change."""
    return jnp.asarray(np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, jnp.result_type(leaf, 1.0))


def _shaped_like(found: Array, expected: Array) -> Array:
    if jnp.shape(found) != expected.shape:
        raise ValueError(f"fista: prox gave shape {jnp.shape(found)} for an array of shape {expected.shape}.")
    return jnp.asarray(found).astype(expected.dtype)


def _choose(condition: Array, chosen: _Search, otherwise: _Search) -> _Search:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)
