"""Orthogonal matching pursuit: checking the input, choosing the device and differentiating the result."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import is_traced
from sennit.core.errors import require_sizes
from sennit.core.types import ArrayInput
from sennit.unsup.solvers.arguments import AnyArray, as_rows, cast, library_of, real_array, samples_and_mask
from sennit.unsup.solvers.convergence import warn_unless
from sennit.unsup.solvers.derivative import change_on_support
from sennit.unsup.solvers.dispatch import at_home, prepared, require_sound, varying_like_samples
from sennit.unsup.solvers.kernel_calls import call_kernel, is_under_jit, may_use_kernel
from sennit.unsup.solvers.omp_cpu import pursue_on_host
from sennit.unsup.solvers.omp_jax import pursue_in_jax
from sennit.unsup.solvers.operators import DenseOperator
from sennit.unsup.solvers.problem import Problem, per_sample

# The energy that is left is known to about this share of a sample's.
_RESOLUTION = 1e-9


class OMPInfo(NamedTuple):
    """How `omp` fared. Each field has one entry for each sample.

    Attributes:
        iterations: How many atoms the sample took.
        error: Its squared residual, ‖mask ⊙ (x − zD)‖².
        converged: Whether it reached `error` or was allowed to stop at `k`, and met no NaN.
    """

    iterations: AnyArray
    error: AnyArray
    converged: AnyArray


def omp(
    x: ArrayInput,
    dictionary: ArrayInput,
    *,
    k: int | None = None,
    error: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    return_info: bool = False,
) -> Any:
    """Codes with few atoms, by orthogonal matching pursuit: add the atom that best matches the residual, and refit.

    Each code minimises ‖mask ⊙ (x − zD)‖² on the atoms that it uses, so unlike the lasso's it is not shrunk. Atoms may
    have any length, and zero and duplicate atoms do no harm. A sample that is fitted exactly takes no further atoms.

    On the CPU it runs in Numba, and elsewhere in JAX. It works under `jit`, `vmap`, `grad` and `jax.export`; the
    derivative is that of the fit on the chosen atoms.

    Args:
        x: The samples, `(..., features)`. The masked entries of a `np.ma` array count as missing.
        dictionary: D, `(atoms, features)`.
        k: The most atoms for a sample.
        error: Stop once a sample's squared residual is at most this: one number, or one for each sample. With `k`
            too, the first to be reached counts. Without, an error that the atoms cannot reach gives a
            `ConvergenceWarning`.
        mask: Weights of the shape of `x` or of one sample. Where one is 0, `x` may hold anything, NaN too.
        return_info: Also return how the pursuit fared. Compiled code then gives no warning, which would call the host.

    Returns:
        The codes, `(..., atoms)`, or with `return_info` the pair of them and an `OMPInfo`.

    Example:
        >>> sn.unsup.omp(jnp.array([[0.0, -4.0, 3.0]]), jnp.eye(3), k=1).round(3).tolist()
        [[0.0, -4.0, 0.0]]
    """
    require_stopping_rule("omp", k, error)
    samples, weights = samples_and_mask(x, mask, sample_rank=1)
    atoms, batch = real_array(dictionary, "the dictionary"), samples.shape[:-1]
    samples = as_rows(samples, atoms, "omp")
    weights = None if weights is None else weights.reshape(samples.shape)
    problem, _ = prepared(Problem(samples, DenseOperator(atoms), 1.0, mask=weights), None)
    # On its support, the fit is a lasso with no penalty.
    problem = dataclasses.replace(problem, lam=np.zeros((), problem.x.dtype))
    errors = _errors(error, batch, problem.x.dtype)
    limit = int(min(*atoms.shape, k or len(atoms)))

    left: AnyArray
    if samples.shape[0] == 0:
        codes, left = at_home(np.zeros(problem.code_shape, problem.x.dtype), problem), np.zeros(0)
    else:
        codes, left = _pursue_anywhere(problem, errors, limit, warns=not return_info)
    is_reached = ~library_of(left).isnan(left)
    if k is None and samples.shape[0] != 0:
        is_reached &= _has_reached(problem, errors, left)
    message = "omp could not reach the error with these atoms for every sample, or met NaN under jit or grad."
    if not (return_info and is_traced(is_reached)):
        codes = warn_unless(is_reached.all(), message, codes)
    result = (codes, _report(problem, codes, is_reached)) if return_info else codes
    return jax.tree.map(lambda array: array.reshape(batch + array.shape[1:]), result)


def _report(problem: Problem, codes: AnyArray, is_reached: AnyArray) -> OMPInfo:
    with jax.default_matmul_precision("highest"):
        residual = problem.x - codes @ problem.operator.atoms
    if problem.mask is not None:
        residual *= problem.mask
    return OMPInfo((codes != 0).sum(1, dtype=np.int32), (residual**2).sum(1), library_of(codes).asarray(is_reached))


def require_stopping_rule(user: str, k: int | None, error: ArrayInput | None) -> None:
    """Refuse a `k` and an `error` that give the pursuit no place to stop."""
    if k is None and error is None:
        raise ValueError(f"{user} needs k=, the most atoms for a sample, or error=, the squared residual to stop at.")
    if k is not None:
        require_sizes(user, k=k)
    if error is not None:
        errors = real_array(error, "error")
        if not is_traced(errors) and not (np.asarray(errors) >= 0).all():
            raise ValueError(f"{user}: error must be zero or positive, got {error}.")


def _errors(error: ArrayInput | None, batch: tuple[int, ...], dtype: np.dtype) -> AnyArray:
    """One goal for each sample, in a row."""
    errors = cast(real_array(0 if error is None else error, "error"), dtype)
    if errors.shape not in ((), batch):
        raise ValueError(f"error must be one number, or one for each sample, {batch}, but has shape {errors.shape}.")
    is_symbolic = not all(isinstance(length, int) for length in batch)
    library = jnp if is_traced(errors) or is_symbolic else np
    return library.broadcast_to(errors, batch).reshape(-1)


def _pursue_anywhere(problem: Problem, errors: AnyArray, limit: int, warns: bool) -> tuple[Array, AnyArray]:
    """The codes, and the share of each sample's energy that they leave."""
    is_for_host = may_use_kernel(problem)
    if any(map(is_traced, jax.tree.leaves((problem, errors)))) or (not is_for_host and is_under_jit()):
        return _pursue_traced(limit, warns, varying_like_samples(problem), errors)
    require_sound(problem, None)
    if not is_for_host:
        return pursue_in_jax(at_home(problem, problem), errors, limit)
    codes, left = pursue_on_host(jax.tree.map(np.asarray, problem), np.asarray(errors), limit)
    return at_home(codes, problem), left


def _has_reached(problem: Problem, errors: AnyArray, left: AnyArray) -> AnyArray:
    """Whether the squared residual is at most the error, but for rounding."""
    x, mask = problem.x, problem.mask
    if isinstance(left, np.ndarray):
        x, mask = jax.tree.map(np.asarray, (x, mask))
    with np.errstate(all="ignore"):
        energy = per_sample((x if mask is None else mask * x) ** 2)
        return (left <= _RESOLUTION) | (left * energy <= 1.001 * errors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _pursue_traced(limit: int, warns: bool, problem: Problem, errors: Array) -> tuple[Array, Array]:
    in_jax = functools.partial(pursue_in_jax, limit=limit)
    if not may_use_kernel(problem):
        return in_jax(problem, errors)
    like = jax.ShapeDtypeStruct(problem.code_shape, problem.x.dtype), errors
    return call_kernel(functools.partial(pursue_on_host, limit=limit), in_jax, like, problem, errors)


@_pursue_traced.defjvp
def _pursue_with_derivative(
    limit: int, warns: bool, primals: tuple[Problem, Array], tangents: tuple[Problem, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    codes, left = _pursue_traced(limit, warns, *primals)
    with jax.default_matmul_precision("highest"):
        change = change_on_support(primals[0], tangents[0], codes, warns)
    return (codes, left), (change, jnp.zeros_like(left))
