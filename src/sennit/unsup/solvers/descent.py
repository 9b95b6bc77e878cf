"""The CPU solvers: preparing a `Problem` for the kernels, and sharing its samples among threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import host_buffer
from sennit.unsup.solvers.problem import SINGLE_PRECISION_REACH, Problem, SolverInfo, is_within

# With λ this many times a sample's size, its square in units of λ would underflow float32.
_SINGLE_PRECISION_RANGE = 1e10
# A start this many times the length of its sample is dropped.
_WILD_START = 10
# The whole Gram matrix costs next to nothing up to the first number of atoms, and too much memory past the second.
_FEW_ATOMS, MOST_ATOMS_FOR_GRAM = 512, 8192


def solve_descent(problem: Problem, start: Any, tol: Any, max_iter: Any) -> tuple[np.ndarray, SolverInfo]:
    """Takes and returns NumPy arrays. Everything is divided by λ, so that the data's units do not matter."""
    problem, lam, tol = jax.tree.map(np.asarray, problem), float(problem.lam), float(tol)
    dtype, report = problem.x.dtype, np.zeros((len(problem.x), 3))
    peak = _peak(problem)
    if not np.isfinite(peak) or not lam > 0:  # Only under jit, where it could not be refused.
        codes, report = np.full(problem.code_shape, np.nan), report + np.array([0, np.nan, np.nan])
    else:
        fits_single = SINGLE_PRECISION_REACH * peak / tol <= lam <= _SINGLE_PRECISION_RANGE * peak
        real = np.float32 if dtype == np.float32 and fits_single else np.float64
        solve = _on_gram if problem.boundary is None and problem.mask is None else _on_working_set
        # The samples are shared among threads already, and BLAS's own would go on spinning beside them.
        with _thread_pools().limit(limits=1, user_api="blas"):
            codes = solve(problem, None if start is None else np.asarray(start), real, tol, int(max_iter), report)
    iterations, objective, gap = report.T
    in_units = (lam**2 * objective).astype(dtype), (lam**2 * gap).astype(dtype)
    return codes.astype(dtype, copy=False), SolverInfo(
        iterations.astype(np.int32), *in_units, is_within(tol, objective, gap)
    )


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _peak(problem: Problem) -> float:
    """A bound on the correlations that the solver will meet."""
    x, atoms = problem.x, problem.atoms
    if problem.boundary is None:
        peak = np.sqrt(np.einsum("nf,nf->n", x, x).max()) * np.sqrt(np.einsum("kf,kf->k", atoms, atoms).max())
    else:
        peak = np.abs(x).max() * np.sqrt((atoms**2).sum((0, 1, 2)).max())
    peak = float(peak) * (1 if problem.mask is None else float(np.abs(problem.mask).max()) ** 2)
    return peak + (0 if problem.anchor is None else float(problem.beta * np.abs(problem.anchor).max()))


def _on_gram(problem: Problem, start: Any, real: Any, tol: float, max_iter: int, report: np.ndarray) -> np.ndarray:
    from sennit.unsup.solvers.kernels.gram import descend, empty_gram, whole_gram

    lam, atoms = real(problem.lam), problem.atoms.astype(real, order="C")
    beta = real(0 if problem.anchor is None else problem.beta)
    scales = np.sqrt(np.einsum("kf,kf->k", atoms, atoms) + beta)
    is_zero = scales == 0
    scales[is_zero] = 1
    atoms /= scales[:, None]
    shared = None if _needs_few_rows(problem, start) else whole_gram(atoms)
    upper = 1 / scales
    lower = np.full_like(upper, -np.finfo(real).max) if problem.nonnegative else -upper
    codes = host_buffer(problem.code_shape, real)

    def solve(part: slice) -> None:
        x = problem.x[part] / lam
        correlations, energies = x @ atoms.T, np.einsum("nf,nf->n", x, x)
        if problem.anchor is not None:
            anchor = problem.anchor[part] / lam
            correlations += anchor * (beta / scales)
            energies += beta * np.einsum("nk,nk->n", anchor, anchor)
        codes[part] = 0 if start is None else start[part] * (scales / lam)
        slopes = correlations
        if start is not None:
            # The kernel only updates its slopes, so the rounding errors of a wild start would never leave them.
            codes[part][np.linalg.norm(codes[part], axis=1) > _WILD_START * np.sqrt(energies)] = 0
            # A zero atom's 1 on the diagonal is not in the product of the atoms.
            codes[part][:, is_zero] = 0
            slopes = correlations - (codes[part] @ shared.rows if shared else codes[part] @ atoms @ atoms.T)
        gram = shared or empty_gram(atoms)
        descend(gram, lower, upper, tol, max_iter, correlations, slopes, energies, codes[part], report[part])
        codes[part] *= lam / scales

    _share_out(solve, len(codes), 256)
    return codes


def _needs_few_rows(problem: Problem, start: Any) -> bool:
    """Whether it is better to compute a row of the Gram matrix when its atom first moves than to compute them all."""
    if problem.anchor is not None:
        return False
    if len(problem.atoms) > MOST_ATOMS_FOR_GRAM:
        return True
    # A sample seldom moves more atoms than it has features.
    stays_sparse = start is None or np.count_nonzero(start) <= problem.x.size
    return stays_sparse and len(problem.atoms) > max(problem.x.size, _FEW_ATOMS)


def _on_working_set(
    problem: Problem, start: Any, real: Any, tol: float, max_iter: int, report: np.ndarray
) -> np.ndarray:
    from sennit.unsup.solvers.kernels.working_set import descend

    def run(part: slice, setting: tuple[Any, ...], arrays: tuple[Any, ...]) -> None:
        descend(*setting, tol, max_iter, *arrays, report[part])

    return _on_canvas(problem, start, real, run)


def conv_fista_steps(problem: Problem, start: Any, rates: Any, steps: Any) -> np.ndarray:
    """`proximal.fista_steps` for the valid boundary, in NumPy arrays."""
    from sennit.unsup.solvers.kernels.stepping import take_steps

    problem, start = jax.tree.map(np.asarray, (problem, start))
    rates = np.broadcast_to(np.asarray(rates)[:, 0, 0], (len(start), start.shape[-1])).copy()

    def run(part: slice, setting: tuple[Any, ...], arrays: tuple[Any, ...]) -> None:
        take_steps(*setting, int(steps), rates[part], *arrays)

    return _on_canvas(problem, start, start.dtype.type, run)


def _on_canvas(problem: Problem, start: Any, real: Any, run: Callable[..., None]) -> np.ndarray:
    from sennit.unsup.solvers.kernels.canvas import ATOM_BLOCK, Filters
    from sennit.unsup.solvers.kernels.simd import LANES

    # A dense problem is an image of one pixel with a channel for each feature.
    lam, is_dense = real(problem.lam), problem.boundary is None
    kernel = (problem.atoms.T[None, None] if is_dense else problem.atoms).astype(real)
    kh, kw, channels, atoms = kernel.shape
    rows = _padded(np.moveaxis(kernel, -1, 0).reshape(atoms, kh, -1), LANES)
    filters = Filters(rows, rows**2, _padded(kernel.reshape(-1, atoms), ATOM_BLOCK), kw, channels)
    codes = host_buffer(problem.code_shape, real)
    planes = codes[:, None, None] if is_dense else codes
    beta = 0.0 if problem.anchor is None else float(problem.beta)

    def solve(part: slice) -> None:
        def as_rows(images: np.ndarray) -> np.ndarray:
            return np.array(images, real, order="C").reshape(len(images), 1 if is_dense else images.shape[1], -1)

        images = as_rows(problem.x[part] / lam)
        weights = np.ones_like(images) if problem.mask is None else as_rows(problem.mask[part] ** 2)
        anchors = (
            np.array(problem.anchor[part] / lam, real, order="C").reshape(planes[part].shape) if beta else planes[part]
        )
        codes[part] = 0 if start is None else start[part] / lam
        run(part, (filters, beta, problem.nonnegative), (images, weights, anchors, planes[part]))
        codes[part] *= lam

    _share_out(solve, len(codes), max(1, (1 << 17) // codes[0].size))
    return codes


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.ascontiguousarray(np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)]))


def _share_out(solve: Callable[[slice], None], count: int, most: int) -> None:
    """Threads of our own: Numba's `parallel` would abort if two solvers ran at once, and does not survive a fork."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = min(most, -(-count // cores))
    list(_workers(os.getpid(), cores).map(solve, [slice(first, first + size) for first in range(0, count, size)]))


@functools.cache
def _workers(process: int, count: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits none of its threads."""
    return ThreadPoolExecutor(count, "sennit")
