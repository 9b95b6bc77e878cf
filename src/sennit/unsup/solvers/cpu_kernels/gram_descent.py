"""Greedy coordinate descent on the Gram matrix for the dense lasso, with exact solves where that is slow."""

from typing import NamedTuple

import numpy as np

from sennit.core.arrays import host_buffer
from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import float_bits
from sennit.unsup.solvers import convergence
from sennit.unsup.solvers.cpu_kernels.support_solve import MOST_ATOMS, Support, add, minimise, remove, times_inverse

duality_gap = inner_kernel(convergence.duality_gap)

# Going past each coordinate's minimum halves the number of updates on learned dictionaries.
_RELAXATION = 1.5
# How much of a Gram matrix that is computed row by row each thread keeps.
_KEPT_VALUES = 1 << 23
# Rows are padded with zeros to whole vectors. Ragged ends and loads across two lines of the cache cost a third.
_PADDING = 32


class Gram(NamedTuple):
    """The products of `atoms`, with ones on the diagonal. Row `k` is `rows[places[k]]`, or not yet known if that is −1.

    `used` holds the number of rows taken. A `Gram` that lacks rows is written to, so threads cannot share it.
    """

    atoms: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    used: np.ndarray


def whole_gram(atoms: np.ndarray) -> Gram:
    """Every row at once, which threads can share."""
    rows = _blank_rows(len(atoms), atoms)
    np.matmul(atoms, atoms.T, out=rows[:, : len(atoms)])
    np.fill_diagonal(rows, 1)
    return Gram(atoms, rows, np.arange(len(atoms)), np.array([len(atoms)]))


def empty_gram(atoms: np.ndarray) -> Gram:
    """A solution has no more active atoms than features, so one sample's rows fit several times over."""
    count, features = atoms.shape
    room = min(count, max(4 * features, _KEPT_VALUES // count))
    return Gram(atoms, _blank_rows(room, atoms), np.full(count, -1), np.array([0]))


def _blank_rows(count: int, atoms: np.ndarray) -> np.ndarray:
    rows = host_buffer((count, -(-len(atoms) // _PADDING) * _PADDING), atoms.dtype)
    rows[:, len(atoms) :] = 0
    return rows


@kernel
def _aligned(count: int, like: np.ndarray) -> np.ndarray:
    """Zeros that start on a line of the cache."""
    memory = np.zeros(count + 16, like.dtype)
    start = -np.intp(memory.ctypes.data) % 64 // memory.itemsize
    return memory[start : start + count]


@kernel
def descend(
    gram: Gram,
    support: Support,
    lowest: np.ndarray,
    highest: np.ndarray,
    tol: float,
    max_iter: int,
    correlations: np.ndarray,
    slopes: np.ndarray,
    energies: np.ndarray,
    codes: np.ndarray,
    report: np.ndarray,
) -> None:
    """Minimise ½ zᵀ gram z − zᵀ correlation + ½ energy + Σ highest |z| for each row of `codes`, in place.

    `lowest` is −`highest`, or hugely negative where codes may not be. `slopes` is correlations − codes gram. Each row
    of `report` gets the iterations, the objective and the gap; an iteration is as many updates as there are atoms.
    """
    rows, places = gram.rows, gram.places
    atoms, real = len(gram.atoms), codes.dtype.type
    padded = rows.shape[1]
    z, slope, correlation = _aligned(padded, codes), _aligned(padded, codes), _aligned(padded, codes)
    lower, upper = _aligned(padded, codes), _aligned(padded, codes)
    lower[:atoms], upper[:atoms], upper[atoms:] = lowest, highest, 1
    # The index rides in the low bits of each size, so that one integer maximum, which vectorises, finds both.
    index_bits = np.int32((1 << int(np.ceil(np.log2(atoms + 1)))) - 1)
    size_bits = np.int32(0x7FFFFFFF ^ index_bits)
    indices = _aligned(padded, np.zeros(1, np.int32))
    indices[:atoms] = np.arange(atoms)
    for sample in range(len(codes)):
        _copy(codes[sample], z)
        _copy(slopes[sample], slope)
        _copy(correlations[sample], correlation)
        _clear_strays(gram, z, slope, lower, upper)
        support.is_member[:] = False
        support.size[0], active = 0, 0
        for j in range(padded):
            active += z[j] != 0
        k, move, updates, check_below = 0, real(0), 0, np.inf
        solved_at, before_solving = 0, np.inf
        while True:
            # One pass applies the last move to every slope, and finds the code that would move furthest next.
            if places[k] < 0:
                _add_row(gram, k)
            best, row = np.int32(0), rows[places[k]]
            for j in range(padded):
                value = slope[j] - move * row[j]
                slope[j] = value
                size = float_bits(np.float32(value - min(max(value + z[j], lower[j]), upper[j])))
                best = max(best, np.int32((size & size_bits) | indices[j]))
            k = best & index_bits  # type: ignore[assignment]
            free = slope[k] + z[k]
            new = free - min(max(free, lower[k]), upper[k])
            move = new - z[k]

            is_last = updates >= max_iter * atoms or move == 0
            if is_last or abs(move) <= check_below:
                objective, gap = _objective_and_gap(z, slope, correlation, energies[sample], lower, upper)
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
                objective, _ = _objective_and_gap(z, slope, correlation, energies[sample], lower, upper)
                if objective < before_solving:
                    _solve_on_support(gram, support, z, slope, lower, upper)
                    solved_at, before_solving, active = updates, objective, support.size[0]
                    move, check_below, updates = real(0), np.inf, updates + 1
                    continue
                solved_at = max_iter * atoms  # Rounding has spoilt the last one.

            relaxed = z[k] + real(_RELAXATION) * move
            if relaxed * new > 0 and z[k] != 0:
                new = relaxed
            active += int(new != 0) - int(z[k] != 0)
            move, z[k] = new - z[k], new
            updates += 1
        _copy(z[:atoms], codes[sample])
        report[sample, 0], report[sample, 1], report[sample, 2] = -(-updates // atoms), objective, max(gap, 0)


@inner_kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(source)):
        target[j] = source[j]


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
            add(support, k, gram.rows[_place(gram, k)])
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
    row, old = gram.rows[_place(gram, k)], z[k]
    z[k] = code
    move = z[k] - old
    for j in range(len(z)):
        slope[j] -= move * row[j]


@inner_kernel
def _place(gram: Gram, k: int) -> int:
    """Where row `k` is, which is computed if need be."""
    if gram.places[k] < 0:
        _add_row(gram, k)
    return gram.places[k]


@inner_kernel
def _objective_and_gap(
    z: np.ndarray, slope: np.ndarray, correlation: np.ndarray, energy: float, lower: np.ndarray, upper: np.ndarray
) -> tuple[float, float]:
    """From the slopes alone, since the residual is never formed."""
    penalty = along_slope = explained = z.dtype.type(0)
    for j in range(len(z)):
        penalty += upper[j] * abs(z[j])
        along_slope += z[j] * slope[j]
        explained += z[j] * correlation[j]
    excess = np.int32(0)
    for j in range(len(z)):
        beyond = slope[j] - min(max(slope[j], lower[j]), upper[j])
        excess = max(excess, float_bits(np.float32(abs(beyond) / upper[j])))
    scale = 1 / (1 + np.float64(np.int32(excess).view(np.float32)))
    residual = max(energy - explained - along_slope, 0) / 2
    return residual + penalty, duality_gap(residual, penalty, along_slope, scale, 0.0)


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


@inner_kernel
def _add_row(gram: Gram, k: int) -> None:
    """Compute row `k`. If there is no room for it, forget all the others."""
    atoms, rows, places, used = gram
    if used[0] == len(rows):
        places.fill(-1)
        used[0] = 0
    row, atom = rows[used[0]], atoms[k]
    for j in range(len(atoms)):
        product = atoms.dtype.type(0)
        for f in range(len(atom)):
            product += atoms[j, f] * atom[f]
        row[j] = product
    row[k], places[k] = 1, used[0]
    used[0] += 1
