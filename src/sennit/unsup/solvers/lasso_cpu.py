"""The CPU solvers for an L1 penalty: turning a `Problem` into what the Numba kernels take.

Everything here takes and returns NumPy arrays. The kernels work in units of λ, so the data's own units do not matter.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from sennit.core.arrays import host_buffer
from sennit.cpu.threads import one_blas_thread, share_out
from sennit.unsup.solvers.arguments import AnyArray
from sennit.unsup.solvers.convergence import is_within
from sennit.unsup.solvers.penalties import WeightedL1
from sennit.unsup.solvers.problem import SINGLE_PRECISION_REACH, Problem, SolverInfo

if TYPE_CHECKING:
    from sennit.unsup.solvers.cpu_kernels.conv_windows import Filters

# Once λ is this many times the largest correlation, all codes are zero. A greater λ would only cause underflow.
_DECISIVE_LAMBDA = 1e6
# A start this many times the length of its sample is dropped.
_WILD_START = 10
# The whole Gram matrix costs next to nothing up to the first number of atoms, and too much memory past the second.
FEW_ATOMS, MOST_ATOMS_FOR_GRAM = 512, 8192
# How much one thread takes at a time.
ROWS_AT_ONCE, _CODES_AT_ONCE = 256, 1 << 17


class _Settings(NamedTuple):
    """`real` is the type in which to compute. `report` gets each sample's iterations, objective and gap."""

    real: type[np.floating]
    tol: float
    max_iter: int
    report: np.ndarray


def has_kernel(problem: Problem) -> bool:
    """Whether the kernels can solve this problem."""
    return problem.is_l1 and problem.has_atoms and problem.operator.atoms.ndim <= 4


def solve_descent(problem: Problem, start: AnyArray | None, tol: float, max_iter: int) -> tuple[np.ndarray, SolverInfo]:
    """Coordinate descent, until each sample's gap is within `tol`."""
    problem = jax.tree.map(np.asarray, problem)
    start = None if start is None else np.asarray(start)
    peak = _peak(problem)
    if not (_has_sound_settings(problem) and math.isfinite(peak) and (start is None or np.isfinite(start).all())):
        return _solve_sound_samples(problem, start, tol, max_iter)
    dtype, lam = problem.x.dtype, float(problem.lam)
    if peak > 0:
        lam = min(lam, _DECISIVE_LAMBDA * peak)
    fits_single = dtype == np.float32 and peak > 0 and tol * lam >= SINGLE_PRECISION_REACH * peak
    settings = _Settings(np.float32 if fits_single else np.float64, float(tol), max_iter, np.zeros((len(problem.x), 3)))
    solve = _on_gram if problem.is_dense and problem.mask is None else _on_working_set
    with one_blas_thread():
        codes = solve(dataclasses.replace(problem, lam=lam), start, settings)
    iterations, objective, gap = settings.report.T
    converged = is_within(tol, objective, gap)
    with np.errstate(over="ignore"):
        objective, gap = ((values * lam * lam).astype(dtype) for values in (objective, gap))
    return codes.astype(dtype, copy=False), SolverInfo(iterations.astype(np.int32), objective, gap, converged)


def _has_sound_settings(problem: Problem) -> bool:
    has_weights = not isinstance(problem.penalty, WeightedL1) or np.isfinite(problem.penalty.weights).all()
    return bool(problem.lam > 0 and has_weights and (problem.beta is None or 0 <= problem.beta < np.inf))


def _solve_sound_samples(
    problem: Problem, start: np.ndarray | None, tol: float, max_iter: int
) -> tuple[np.ndarray, SolverInfo]:
    """Under `jit`, bad input cannot be refused. It gives NaN for the samples that it touches."""
    count, dtype = len(problem.x), problem.x.dtype
    is_sound = np.full(count, _has_sound_settings(problem))
    for array in jax.tree.leaves((problem.x, problem.mask, problem.anchor, start)):
        is_sound &= np.isfinite(array).reshape(count, -1).all(1)
    codes = np.full(problem.code_shape, np.nan, dtype)
    objective, gap = np.full((2, count), np.nan, dtype)
    result = codes, SolverInfo(np.zeros(count, np.int32), objective, gap, np.zeros(count, bool))
    # If no sample is to blame, the atoms are.
    if is_sound.any() and not is_sound.all():
        solved = solve_descent(problem.rows(is_sound), None if start is None else start[is_sound], tol, max_iter)
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(solved)):
            whole[is_sound] = part
    return result


def _peak(problem: Problem) -> float:
    """About the largest correlation that the solver will meet. It is finite only if the problem is."""
    x, atoms = problem.x, problem.operator.atoms
    if problem.is_dense:
        peak = _longest_row(x) * _longest_row(atoms)
    else:
        peak = float(np.abs(x).max()) * _longest_row(atoms.reshape(-1, atoms.shape[-1]).T)
    if problem.mask is not None:
        peak *= float(np.abs(problem.mask).max()) ** 2
    if problem.anchor is not None:
        peak += float(problem.beta) * float(np.abs(problem.anchor).max())
    return peak


def _longest_row(rows: np.ndarray) -> float:
    """Or a bound on it, if its square is out of range."""
    square = float(np.einsum("nf,nf->n", rows, rows).max())
    if 1e-30 < square < 1e30:
        return math.sqrt(square)
    return float(np.abs(rows).max()) * math.sqrt(rows.shape[1])


def _atom_weights(problem: Problem, real: type[np.floating]) -> np.ndarray:
    if isinstance(problem.penalty, WeightedL1):
        return np.asarray(problem.penalty.weights, real)
    return np.ones(problem.code_shape[-1], real)


def _on_gram(problem: Problem, start: np.ndarray | None, settings: _Settings) -> np.ndarray:
    """The codes are scaled so that the Gram matrix, with β added to its diagonal, has ones there."""
    from sennit.unsup.solvers.cpu_kernels.gram import empty_gram, whole_gram
    from sennit.unsup.solvers.cpu_kernels.gram_descent import Task, solve_samples
    from sennit.unsup.solvers.cpu_kernels.support_solve import empty_support

    real, tol, max_iter, report = settings
    lam = real(problem.lam)
    beta = real(0 if problem.beta is None else problem.beta)
    atoms = problem.operator.atoms.astype(real, order="C")
    scales = np.sqrt(np.einsum("kf,kf->k", atoms, atoms) + beta)
    is_zero = scales == 0
    scales[is_zero] = 1
    atoms /= scales[:, None]
    shared_gram = None if _needs_few_rows(problem, start) else whole_gram(atoms)
    upper = _atom_weights(problem, real) / scales
    lower = np.full_like(upper, -np.finfo(real).max / 4) if problem.penalty.nonnegative else -upper
    task = Task(lower, upper, lam / scales, tol, max_iter)
    all_codes = host_buffer(problem.code_shape, real)

    def times_gram(codes: np.ndarray) -> np.ndarray:
        if shared_gram is not None:
            return codes @ shared_gram.rows[:, : len(atoms)]
        return codes @ atoms @ atoms.T + codes * (beta / scales**2)

    def solve(part: slice) -> None:
        x, codes = problem.x[part] / lam, all_codes[part]
        correlations = x @ atoms.T
        energies = np.einsum("nf,nf->n", x, x)
        if problem.anchor is not None:
            anchor = problem.anchor[part] / lam
            correlations += anchor * (beta / scales)
            energies += beta * np.einsum("nk,nk->n", anchor, anchor)
        if start is None:
            slopes = correlations[:0]
        else:
            codes[:] = start[part] * (scales / lam)
            # The kernel only updates its slopes, so the rounding errors of a wild start would never leave them.
            codes[np.einsum("nk,nk->n", codes, codes) > _WILD_START**2 * energies] = 0
            # A zero atom's 1 on the diagonal is not in the product of the atoms.
            codes[:, is_zero] = 0
            slopes = correlations - times_gram(codes)
        gram, support = shared_gram or empty_gram(atoms), empty_support(len(atoms))
        solve_samples(gram, support, task, correlations, slopes, energies, codes, report[part])

    share_out(solve, len(all_codes), ROWS_AT_ONCE)
    return all_codes


def _needs_few_rows(problem: Problem, start: np.ndarray | None) -> bool:
    """Whether it is better to compute a row of the Gram matrix when its atom first moves than to compute them all."""
    count = len(problem.operator.atoms)
    if problem.anchor is not None:
        return False
    if count > MOST_ATOMS_FOR_GRAM:
        return True
    # A sample seldom moves more atoms than it has features.
    stays_sparse = start is None or np.count_nonzero(start) <= problem.x.size
    return bool(stays_sparse and count > max(problem.x.size, FEW_ATOMS))


class _Images(NamedTuple):
    """Some samples as the convolutional kernels take them: `(n, h, w × c)`, and codes `(n, rows, columns, atoms)`."""

    images: np.ndarray
    weights: np.ndarray
    anchors: np.ndarray
    codes: np.ndarray


def _on_working_set(problem: Problem, start: np.ndarray | None, settings: _Settings) -> np.ndarray:
    from sennit.unsup.solvers.cpu_kernels.working_set import descend

    real, tol, max_iter, report = settings
    nonnegative = problem.penalty.nonnegative
    # The kernel sees each code times its weight in the penalty, and so needs a β for each atom.
    betas = float(problem.beta or 0) / _atom_weights(problem, np.float64) ** 2

    def run(filters: "Filters", arrays: _Images, part: slice) -> None:
        descend(filters, betas.astype(real), nonnegative, tol, max_iter, *arrays, report[part])

    return _as_images(problem, start, real, run)


def conv_fista_steps(problem: Problem, start: np.ndarray, rates: np.ndarray, steps: int) -> np.ndarray:
    """`fista_steps` for the valid boundary and a plain L1 penalty. `rates` is `(samples, atoms)`."""
    from sennit.unsup.solvers.cpu_kernels.conv_fista import take_steps

    nonnegative = problem.penalty.nonnegative

    def run(filters: "Filters", arrays: _Images, part: slice) -> None:
        take_steps(filters, float(problem.beta or 0), nonnegative, int(steps), rates[part].copy(), *arrays)

    lam = min(float(problem.lam), _DECISIVE_LAMBDA * _peak(problem) or math.inf)
    return _as_images(dataclasses.replace(problem, lam=lam), start, start.dtype.type, run)


def _as_images(
    problem: Problem,
    start: np.ndarray | None,
    real: type[np.floating],
    run: Callable[["Filters", _Images, slice], None],
) -> np.ndarray:
    """Run a convolutional kernel. A signal is an image of one row, and a dense sample an image of one pixel."""
    from sennit.unsup.solvers.cpu_kernels.conv_windows import packed_filters

    def with_four_axes(array: np.ndarray) -> np.ndarray:
        return np.expand_dims(array, tuple(range(1, 5 - array.ndim)))

    def as_rows(samples: np.ndarray) -> np.ndarray:
        images = with_four_axes(np.array(samples, real, order="C"))
        return images.reshape(*images.shape[:2], -1)

    lam, atom_weights = real(problem.lam), _atom_weights(problem, real)
    code_unit = lam / atom_weights if isinstance(problem.penalty, WeightedL1) else lam
    atoms = problem.operator.atoms.T if problem.is_dense else problem.operator.atoms
    filters = packed_filters(np.array(atoms / atom_weights, real, ndmin=4))
    all_codes = host_buffer(problem.code_shape, real)

    def solve(part: slice) -> None:
        codes = all_codes[part]
        codes[:] = 0 if start is None else start[part] / code_unit
        images = as_rows(problem.x[part] / lam)
        weights = np.ones_like(images) if problem.mask is None else as_rows(problem.mask[part] ** 2)
        if problem.anchor is None:
            anchors = np.zeros(codes.shape, real)
        else:
            anchors = np.array(problem.anchor[part] / code_unit, real, order="C")
        run(filters, _Images(images, weights, with_four_axes(anchors), with_four_axes(codes)), part)
        codes *= code_unit

    share_out(solve, len(all_codes), _CODES_AT_ONCE // all_codes[0].size)
    return all_codes
