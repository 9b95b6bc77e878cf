"""The dense lasso on the Gram matrix.

A short list of atoms solves most samples. Greedy coordinate descent finishes the others, with exact solves where it
is slow.
"""

from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import BLOCK, aligned_zeros, copy, float_bits
from sennit.unsup.solvers.cpu_kernels.gram import Gram, Point, objective_and_gap, place_of
from sennit.unsup.solvers.cpu_kernels.shortlist import empty_shortlist, improve
from sennit.unsup.solvers.cpu_kernels.support_solve import MOST_ATOMS, Support, add, minimise, remove, times_inverse

# Going past each coordinate's minimum halves the number of updates on learned dictionaries.
_RELAXATION = 1.5
# For rough codes, such as a dictionary is learned from, greedy updates alone are quicker.
_ROUGH_TOL = 0.02


class Task(NamedTuple):
    """For each sample, to minimise ½ zᵀ gram z − zᵀ correlation + ½ energy + Σ upper |z|, and return z × `units`.

    `lower` is −`upper`, or hugely negative where codes may not be. An iteration is as many updates as there are atoms.
    """

    lower: np.ndarray
    upper: np.ndarray
    units: np.ndarray
    tol: float
    max_iter: int


@kernel
def solve_samples(
    gram: Gram,
    support: Support,
    task: Task,
    correlations: np.ndarray,
    slopes: np.ndarray,
    energies: np.ndarray,
    codes: np.ndarray,
    report: np.ndarray,
) -> None:
    """Fill in `codes`, and in each row of `report` the iterations, the objective and the gap.

    To start from `codes`, give their `slopes`: correlations − codes gram. With no rows of those, the start is zero.
    """
    atoms, padded, real = len(gram.atoms), gram.rows.shape[1], codes.dtype.type
    z, slope, correlation = aligned_zeros(padded, real), aligned_zeros(padded, real), aligned_zeros(padded, real)
    lower, upper, indices = aligned_zeros(padded, real), aligned_zeros(padded, real), aligned_zeros(padded, np.int32)
    lower[:atoms], upper[:atoms], indices[:atoms] = task.lower, task.upper, np.arange(atoms)
    lower[atoms:], upper[atoms:] = -1, 1
    is_cold, most = not len(slopes), task.max_iter * atoms
    point, short = Point(z, slope, correlation, lower, upper), empty_shortlist(gram.rows, task.upper)
    # A dictionary of one block is a short list already, and greedy updates end nearer to its solution.
    uses_list = gram.used[0] == atoms and atoms > BLOCK and task.tol < _ROUGH_TOL
    for sample in range(len(codes)):
        copy(correlations[sample], correlation)
        updates, objective, gap = 0, 0.0, 1.0
        if is_cold:
            z.fill(0)
            copy(correlation, slope)
        else:
            copy(codes[sample], z)
            copy(slopes[sample], slope)
        if uses_list:
            updates, objective, gap = improve(gram.rows, short, point, indices, energies[sample], task.tol, most)
        if gap > task.tol * (objective - gap) or _clear_strays(gram, z, slope, lower, upper):
            updates, objective, gap = _descend(gram, support, point, indices, energies[sample], task.tol, updates, most)
        result, units = codes[sample], task.units
        for j in range(atoms):
            result[j] = z[j] * units[j]
        report[sample, 0], report[sample, 1], report[sample, 2] = -(-updates // atoms), objective, max(gap, 0)


@inner_kernel
def _descend(
    gram: Gram, support: Support, point: Point, indices: np.ndarray, energy: float, tol: float, updates: int, most: int
) -> tuple[int, float, float]:
    """Improve one sample's codes. Returns the count of updates, which goes on from `updates`, the objective and gap."""
    z, slope, _, lower, upper = point
    atoms, real = len(gram.atoms), z.dtype.type
    # The index rides in the low bits of each size, so that one integer maximum, which vectorises, finds both.
    index_bits = np.int32((1 << int(np.ceil(np.log2(atoms + 1)))) - 1)
    size_bits = np.int32(0x7FFFFFFF ^ index_bits)
    _clear_strays(gram, z, slope, lower, upper)
    support.is_member.fill(False)
    support.size[0], active = 0, 0
    for j in range(len(z)):
        active += z[j] != 0
    k, move, check_below = 0, real(0), np.inf
    solved_at, before_solving = updates, np.inf
    while True:
        # One pass applies the last move to every slope, and finds the code that would move furthest next.
        best, row = np.int32(0), gram.rows[place_of(gram, k)]
        for j in range(len(z)):
            value = slope[j] - move * row[j]
            slope[j] = value
            size = float_bits(np.float32(value - min(max(value + z[j], lower[j]), upper[j])))
            best = max(best, np.int32((size & size_bits) | indices[j]))
        k = best & index_bits  # type: ignore[assignment]
        free = slope[k] + z[k]
        new = free - min(max(free, lower[k]), upper[k])
        move = new - z[k]

        is_last = updates >= most or move == 0
        if is_last or abs(move) <= check_below:
            objective, gap = objective_and_gap(point, energy)
            if is_last:
                break
            if gap > tol * (objective - gap):
                # The gap shrinks in proportion to the moves, which says when it is worth taking again.
                check_below = abs(move) * min(0.8, max(1.2 * tol * objective / gap, 0.01))
            elif _clear_strays(gram, z, slope, lower, upper):
                move, check_below, updates = real(0), np.inf, updates + 1
                continue
            else:
                break

        # A solve waits until the updates have cost as much, so it never wastes more than half of the time.
        if updates - solved_at > _cost_of_solving(active, support.size[0], atoms):
            objective = objective_and_gap(point, energy)[0]
            if objective < before_solving:
                _solve_on_support(gram, support, z, slope, lower, upper)
                solved_at, before_solving, active = updates, objective, support.size[0]
                move, check_below, updates = real(0), np.inf, updates + 1
                continue
            solved_at = most  # Rounding has spoilt the last one.

        relaxed = z[k] + real(_RELAXATION) * move
        if relaxed * new > 0 and z[k] != 0:
            new = relaxed
        active += int(new != 0) - int(z[k] != 0)
        move, z[k] = new - z[k], new
        updates += 1
    return updates, objective, gap


@inner_kernel
def _cost_of_solving(active: int, known: int, atoms: int) -> float:
    """In updates, as fitted to timings. `known` atoms are in the inverse already."""
    if not 0 < active <= MOST_ATOMS:
        return np.inf
    on_inverse = 0.7 * (abs(active - known) + 4) * active * (active + 30)
    return (on_inverse + (2 * active + 8) * atoms) / (atoms + 100)


@inner_kernel
def _solve_on_support(
    gram: Gram, support: Support, z: np.ndarray, slope: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> None:
    """Minimise over the codes that are not zero. Afterwards `support` has those that still are not."""
    for place in range(support.size[0] - 1, -1, -1):
        if z[support.atoms[place]] == 0:
            remove(support, place)
    for k in range(len(z)):
        if z[k] != 0 and not support.is_member[k]:
            add(support, k, gram.rows[place_of(gram, k)])
    for place in range(support.size[0]):
        k = support.atoms[place]
        support.codes[place], support.column[place] = z[k], slope[k] - (upper[k] if z[k] > 0 else lower[k])
    times_inverse(support, support.column, support.step)
    minimise(support)
    for k in range(len(z)):
        if z[k] != 0 and not support.is_member[k]:
            _set_code(gram, z, slope, k, 0.0)
    for place in range(support.size[0]):
        _set_code(gram, z, slope, support.atoms[place], support.codes[place])


@inner_kernel
def _set_code(gram: Gram, z: np.ndarray, slope: np.ndarray, k: int, code: float) -> None:
    row, old = gram.rows[place_of(gram, k)], z[k]
    z[k] = code
    move = z[k] - old
    for j in range(len(z)):
        slope[j] -= move * row[j]


@inner_kernel
def _clear_strays(gram: Gram, z: np.ndarray, slope: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> bool:
    """Zero the codes that should be zero, and say if there were any. The greedy choice overlooks small ones."""
    found = False
    for k in range(len(z)):  # This loop vectorises, and there are seldom any.
        found |= (z[k] != 0) & (lower[k] <= slope[k] + z[k]) & (slope[k] + z[k] <= upper[k])
    for k in range(len(z) if found else 0):
        code = z[k]
        if code != 0 and lower[k] <= slope[k] + code <= upper[k]:
            _set_code(gram, z, slope, k, 0.0)
    return found
