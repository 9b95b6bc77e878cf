"""Orthogonal matching pursuit on the CPU: turning a `Problem` into what the Numba kernel takes."""

import numpy as np

from sennit.core.arrays import host_buffer
from sennit.cpu.threads import one_blas_thread, share_out
from sennit.unsup.solvers.lasso_cpu import FEW_ATOMS, MOST_ATOMS_FOR_GRAM, ROWS_AT_ONCE
from sennit.unsup.solvers.problem import Problem

# A correlation below this many roundings of its sample's length is noise.
NOISE = 8


def pursue_on_host(problem: Problem, errors: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and the share of each sample's energy that they leave. Both are NaN for a sample that is not finite.

    The Gram matrix squares the effect of rounding, so the samples that float32 leaves in doubt are done again.
    """
    with one_blas_thread(), np.errstate(all="ignore"):
        codes, left, in_doubt = _pursue(problem, errors, limit, problem.x.dtype.type)
        if codes.dtype == np.float32 and in_doubt.any():
            codes[in_doubt], left[in_doubt], _ = _pursue(problem.rows(in_doubt), errors[in_doubt], limit, np.float64)
    return codes, left.astype(codes.dtype)


def _pursue(
    problem: Problem, errors: np.ndarray, limit: int, real: type[np.floating]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from sennit.unsup.solvers.cpu_kernels.gram_omp import Atoms, Limits, Samples, pursue

    (count, features), dictionary = problem.x.shape, problem.operator.atoms
    codes = host_buffer(problem.code_shape, real)
    left, in_doubt = np.empty(count), np.zeros(count, bool)
    lengths = np.sqrt(np.einsum("kf,kf->k", dictionary, dictionary, dtype=np.float64))
    if not np.isfinite(lengths).all():
        return np.full_like(codes, np.nan), np.full_like(left, np.nan), in_doubt
    inverse_lengths = _inverse(lengths).astype(real)
    columns = np.ascontiguousarray(dictionary.T * inverse_lengths)
    is_worth_gram = len(dictionary) <= min(max(FEW_ATOMS, 4 * count * limit), MOST_ATOMS_FOR_GRAM)
    gram = columns.T @ columns if problem.mask is None and is_worth_gram else np.empty((0, 0), real)
    squares = None if problem.mask is None else columns**2

    noise = NOISE * float(np.finfo(problem.x.dtype).eps)
    if real is np.float32:
        limits, safe_range = Limits(limit, noise, energy=1e-5, pivot=1e-3), 1e30
    else:
        limits, safe_range = Limits(limit, noise, energy=0.0, pivot=1e-13), np.inf

    @np.errstate(all="ignore")
    def solve(part: slice) -> None:
        x = problem.x[part].astype(real, copy=False)
        if problem.mask is None:
            weights, scales, weighted = np.ones((1, features), real), np.ones((1, len(dictionary)), real), x
        else:
            weights = np.square(problem.mask[part], dtype=real, order="C")
            scales, weighted = _inverse(np.sqrt(weights @ squares)), weights * x
        energies = np.einsum("nf,nf->n", weighted, x).astype(np.float64)
        is_in_range = (energies >= 1 / safe_range) & (energies < safe_range) & (errors[part] >= 0)
        energies[~is_in_range] = 0
        samples = Samples(weighted @ columns, energies, errors[part].astype(np.float64), weights, scales)
        codes[part] = 0
        pursue(Atoms(columns, gram), samples, limits, codes[part], left[part], in_doubt[part])
        codes[part] *= inverse_lengths
        codes[part][~is_in_range] = left[part][~is_in_range] = np.nan
        in_doubt[part] |= ~is_in_range

    share_out(solve, count, ROWS_AT_ONCE)
    return codes, left, in_doubt


def _inverse(lengths: np.ndarray) -> np.ndarray:
    """Zero for an atom of no length, which is then never chosen."""
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
