"""Knowing when to stop, and telling the user that a solver stopped short, also from compiled code."""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_traced
from sennit.core.stateful import is_in_a_step
from sennit.cpu.bridge import call_for_target
from sennit.cpu.primitives import Target
from sennit.unsup.solvers.arguments import AnyArray

# Iterations are counted in 32 bits, so a greater limit means none.
MOST_ITERATIONS = 10**9
_ROUND_LENGTH = 5
_is_for_training = contextvars.ContextVar("is_for_training", default=False)

Values = TypeVar("Values", float, jax.Array)
Tree = TypeVar("Tree")


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance."""


def duality_gap(energy: Values, penalty: Values, alignment: Values, scale: Values, conjugate: Values) -> Values:
    """How far the objective at z can be above its minimum. Plain arithmetic, which JAX and Numba both compile.

    The dual point is the residual times `scale`.

    Args:
        energy: The smooth part of the objective.
        penalty: The penalty at z.
        alignment: The product of z and the slope, which is minus the gradient of the smooth part.
        scale: A factor that brings the slope to where the penalty's convex conjugate is finite.
        conjugate: That conjugate, at the scaled slope.
    """
    return (1 - scale) ** 2 * energy + penalty + conjugate - scale * alignment


def is_within(tol: float | jax.Array, objective: AnyArray, gap: AnyArray) -> AnyArray:
    """Whether the relative error is certainly at most `tol`: objective − gap is a lower bound on the minimum."""
    return gap <= tol * (objective - gap)


def repeat_while(goes_on: Callable[[Tree], jax.Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`jax.lax.while_loop` for a `step` that does no harm once the work is done.

    A GPU waits for the host at every test of a loop's condition, but runs a loop of known length by itself.
    """

    def take_round(state: Tree) -> Tree:
        return jax.lax.fori_loop(0, _ROUND_LENGTH, lambda _, state: step(state), state)

    if jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, whatever will come to differ between devices must have that type from the start.
        state = depending_on(goes_on(step(state)), state)
    return jax.lax.while_loop(goes_on, take_round, state)


def depending_on(flag: jax.Array, tree: Tree) -> Tree:
    """The same arrays, which JAX takes to depend on the scalar `flag`. XLA sees through that, so it costs nothing."""
    return jax.tree.map(lambda array: jnp.where(flag, array, array), tree)


@contextlib.contextmanager
def for_training() -> Iterator[None]:
    """Solvers in this block belong to a training step, even to one that is written by hand."""
    token = _is_for_training.set(True)
    try:
        yield
    finally:
        _is_for_training.reset(token)


def warn_unless(converged: AnyArray | np.bool_, message: str, result: Tree) -> Tree:
    """Give a `ConvergenceWarning` if `converged` is false, and return `result`.

    A compiled program warns only if it uses what this returns. An exported one cannot call Python, and is silent.
    So is a training step on a GPU, which must not wait for the host. Its guard still stops the run at a NaN.
    """
    check = _checker(message)
    if not is_traced(converged):
        check(converged)
        return result

    is_training = is_in_a_step() or _is_for_training.get()

    def report(target: Target, converged: jax.Array) -> jax.Array:
        if not target.is_exported and (target.is_cpu or not is_training):
            jax.debug.callback(check, converged)
        return converged

    # JAX would drop a report that nothing uses.
    return depending_on(call_for_target(report, converged, converged), result)


def _checker(message: str) -> Callable[[AnyArray | np.bool_], None]:
    """Python shows a warning once for each line, so it must name the user's line and not one of ours."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("sennit", "jax"):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    module = frame.f_globals.get("__name__", "")
    already_shown = frame.f_globals.setdefault("__warningregistry__", {})

    def check(converged: AnyArray | np.bool_) -> None:
        if not converged:
            warnings.warn_explicit(message, ConvergenceWarning, file, line, module, already_shown)

    return check
