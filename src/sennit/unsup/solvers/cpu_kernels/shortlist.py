"""The dense lasso by rounds of cyclic coordinate descent on a short list of atoms.

An update on the list's own Gram matrix costs about a twentieth of a greedy one on the whole. Between rounds all slopes
are computed afresh, atoms that have fallen out of use leave the list, and the most promising others join it.
"""

from typing import NamedTuple

import numpy as np

from sennit.cpu import simd
from sennit.cpu.compiling import inlined_kernel, inner_kernel, kernel
from sennit.cpu.simd import BLOCK, LANES, add_scaled, aligned_zeros, float_bits, load, load_block, store
from sennit.unsup.solvers.cpu_kernels.gram import Point, objective_and_gap

_MOST_ATOMS = 256
# An odd number of lines of the cache keeps the rows from competing for one place in it.
_PITCH = _MOST_ATOMS + 16
# `LANES` codes move at once. That is sure to descend if no rate times the sum of its |products| with them reaches 2.
_RATE, _SAFE_SUM = 1.15, 1.95
# Shares of the greatest excess of a slope over its bound: an atom joins with the first, and a round ends when the codes
# move by the second. If they move by as little as the third, the atoms hardly interact, and greedy updates are quicker.
_TO_JOIN, _TO_END_ROUND, _TO_GIVE_UP = 0.3, 0.06, 1e-4
# At first, many atoms that are alike have slopes near the greatest, and one of them would do.
_TO_JOIN_FIRST = 0.8
# An unused atom stays while its slope is this near its bound.
_TO_STAY = 0.97
# So many mean that the atoms are nearly dependent, where exact solves do better.
_MOST_SWEEPS = 300
# The gap is not worth taking before the excess, or the moves, are within these multiples of tol times the unit.
_NEAR_EXCESS, _NEAR_MOVES = 30, 2
# The rows of `Shortlist.values`. From `_EARLIER` on lie the codes and slopes of two and of four sweeps ago, in turn.
_CODES, _SLOPES, _CORRELATIONS, _LOWER, _UPPER, _RATES, _SCRATCH, _EARLIER = range(8)
_ROWS = _EARLIER + 4


class Shortlist(NamedTuple):
    """Room to work in.

    Attributes:
        atoms: Those on the list.
        gram: Their products.
        values: Rows with a value for each of them.
        places: Whole numbers, one for each at most.
        keys: For each atom of the dictionary, the excess of its slope, with its index in the low bits.
        peaks: The greatest of those keys in each lane of a block.
        unit: The greatest of the upper bounds.
    """

    atoms: np.ndarray
    gram: np.ndarray
    values: np.ndarray
    places: np.ndarray
    keys: np.ndarray
    peaks: np.ndarray
    unit: float


@kernel
def empty_shortlist(rows: np.ndarray, upper: np.ndarray) -> Shortlist:
    """For the rows of a whole Gram matrix."""
    room = min(_MOST_ATOMS, rows.shape[1])
    return Shortlist(
        np.zeros(room, np.uint32),
        aligned_zeros(room * _PITCH, rows.dtype).reshape(room, _PITCH),
        aligned_zeros(_ROWS * _PITCH, rows.dtype).reshape(_ROWS, _PITCH),
        np.zeros(room + 4, np.intp),
        aligned_zeros(rows.shape[1], np.float32),
        aligned_zeros(BLOCK, np.float32),
        upper.max(),
    )


@inner_kernel
def improve(
    rows: np.ndarray, short: Shortlist, point: Point, indices: np.ndarray, energy: float, tol: float, most: int
) -> tuple[int, float, float]:
    """Go on until the gap is within `tol`, or this way is unsuited.

    Returns the work, as a count of updates of all the slopes that is at most `most`, the objective and the gap.
    """
    z, index_bits = point.z, np.int32((1 << int(np.ceil(np.log2(len(indices))))) - 1)
    active, size, updates, sweeps = 0, 0, 0, 0
    for k in range(len(z)):
        active += z[k] != 0
    for k in range(len(z) if 0 < active <= len(short.atoms) else 0):
        if z[k] != 0:
            _join(rows, short, k, size, size + 1)
            size += 1
    while active <= len(short.atoms):
        excess = _find_candidates(short, size, point, indices, index_bits)
        if excess <= _NEAR_EXCESS * tol * short.unit:
            objective, gap = objective_and_gap(point, energy)
            if gap <= tol * (objective - gap):
                return updates, objective, gap
        least = np.float32((_TO_JOIN if size else _TO_JOIN_FIRST) * excess)
        size = _exchange(rows, short, size, point, least, index_bits)
        cost = max(1, size * size // (2 * len(rows)))
        allowed = min(_MOST_SWEEPS - sweeps, (most - updates) // cost)
        if size <= 0 or allowed <= 0:
            break
        taken, moved = _take_round(short, size, point, energy, tol, _TO_END_ROUND * float(excess), allowed)
        updates, sweeps = updates + taken * cost, sweeps + taken
        _refresh(rows, short, size, point)
        if size > LANES and moved < _TO_GIVE_UP * excess:
            break
    objective, gap = objective_and_gap(point, energy)
    return updates, objective, gap


@inlined_kernel
def _find_candidates(
    short: Shortlist, size: int, point: Point, indices: np.ndarray, index_bits: np.int32
) -> np.float32:
    """Fill in `peaks` from the atoms that are not on the list. Returns the greatest excess, or 0."""
    keys, peaks, slope, lower, upper = short.keys, short.peaks, point.slope, point.lower, point.upper
    bits, size_bits = keys.view(np.int32), np.int32(~index_bits)
    for k in range(len(keys)):
        excess = max(slope[k] - upper[k], lower[k] - slope[k])
        bits[k] = np.int32(float_bits(np.float32(excess)) & size_bits) | indices[k]
    for place in range(size):
        keys[short.atoms[place]] = 0
    greatest = load_block(keys, 0)
    for start in range(BLOCK, len(keys), BLOCK):
        greatest = simd.maximum(greatest, load_block(keys, start))
    store(peaks, 0, greatest)
    peak = np.int32(0)
    for lane in range(len(peaks)):
        peak = max(peak, float_bits(peaks[lane]))
    return np.int32(peak).view(np.float32)


@inlined_kernel
def _exchange(
    rows: np.ndarray, short: Shortlist, size: int, point: Point, least: np.float32, index_bits: np.int32
) -> int:
    """Put the candidates above `least` in the places of unused atoms. Returns the new size, or −1 for lack of room."""
    atoms, free, peaks = short.atoms, short.places, short.peaks
    leaving, joining = 0, 0
    for place in range(size):
        k, free[leaving] = atoms[place], place
        leaving += (point.z[k] == 0) & (abs(point.slope[k]) < np.float32(_TO_STAY) * point.upper[k])
    for lane in range(BLOCK):
        peaks[joining] = peaks[lane]
        joining += peaks[lane] > least
    if size + joining - leaving > len(atoms):
        return -1
    for number in range(joining):
        place = free[number] if number < leaving else size
        size = max(size, place + 1)
        _join(rows, short, float_bits(peaks[number]) & index_bits, place, size)
    for number in range(leaving - 1, joining - 1, -1):
        size -= 1
        if free[number] < size:
            _join(rows, short, atoms[size], free[number], size)
    return size


@inlined_kernel
def _join(rows: np.ndarray, short: Shortlist, k: int, place: int, size: int) -> None:
    atoms, products, row, column = short.atoms, rows[k], short.gram[place], short.gram[:, place]
    atoms[place] = k
    for other in range(size):
        row[other] = column[other] = products[atoms[other]]


@inlined_kernel
def _take_round(
    short: Shortlist, size: int, point: Point, energy: float, tol: float, enough: float, allowed: int
) -> tuple[int, float]:
    """Sweep until the codes move by `enough`, or solve the list's own problem. Returns the sweeps and the last move."""
    values, width = short.values, -(-size // BLOCK) * BLOCK
    own = Point(
        values[_CODES, :size],
        values[_SLOPES, :size],
        values[_CORRELATIONS, :size],
        values[_LOWER, :size],
        values[_UPPER, :size],
    )
    for place in range(size):
        k = short.atoms[place]
        own.z[place], own.slope[place], own.correlation[place] = point.z[k], point.slope[k], point.correlation[k]
        own.lower[place], own.upper[place] = point.lower[k], point.upper[k]
    for place in range(size, width):
        values[_CODES, place], values[_SLOPES, place] = 0, 0
    _set_rates(short, size)
    sweeps = 0
    while True:
        if sweeps % 2 == 0:
            _extrapolate(values, width, _EARLIER + sweeps % 4, sweeps >= 4)
        moved, sweeps = _sweep(short, size, width), sweeps + 1
        if moved <= enough or sweeps == allowed:
            return sweeps, moved
        if moved <= _NEAR_MOVES * tol * short.unit and sweeps % 2 == 0:
            objective, gap = objective_and_gap(own, energy)
            if gap <= 0.9 * tol * (objective - gap):
                return sweeps, moved


@inlined_kernel
def _set_rates(short: Shortlist, size: int) -> None:
    rates, real = short.values[_RATES], short.values.dtype.type
    for first in range(0, size, LANES):
        sums = simd.splat(rates, 0)
        for place in range(first, min(size, first + LANES)):
            part = load(short.gram, place * _PITCH + first)
            sums = add_scaled(sums, 1, simd.maximum(part, simd.multiply(part, simd.splat(rates, -1))))
        store(rates, first, sums)
    for place in range(size):  # The last term is 1 for an atom that is orthogonal to those that move with it.
        rates[place] = min(real(_RATE), real(_SAFE_SUM) / rates[place], rates[place])
    for place in range(size, size + LANES):
        rates[place] = 0


@inlined_kernel
def _sweep(short: Shortlist, size: int, width: int) -> float:
    """Update each code once. Returns the root mean square of the moves."""
    gram, values = short.gram, short.values
    z, slope, lower, upper, rates, falls = (
        values[_CODES],
        values[_SLOPES],
        values[_LOWER],
        values[_UPPER],
        values[_RATES],
        values[_SCRATCH],
    )
    squares = simd.splat(z, 0)
    for first in range(0, size, LANES):
        codes, slopes, rate = load(z, first), load(slope, first), load(rates, first)
        most = simd.multiply(rate, add_scaled(load(upper, first), -1, slopes))
        least = simd.multiply(rate, add_scaled(load(lower, first), -1, slopes))
        fall = simd.maximum(simd.minimum(codes, most), least)
        store(falls, 0, fall)
        store(z, first, add_scaled(codes, -1, fall))
        squares = simd.fma(fall, fall, squares)
        # The slopes that the next codes wait for come first.
        start = (first + LANES) // BLOCK * BLOCK
        for _ in range(width // BLOCK):
            start = start if start < width else 0
            block = load_block(slope, start)
            for lane in range(LANES):
                block = add_scaled(block, falls[lane], load_block(gram, (first + lane) * _PITCH + start))
            store(slope, start, block)
            start += BLOCK
    return np.sqrt(simd.total(squares) / size)


@inlined_kernel
def _extrapolate(values: np.ndarray, width: int, earlier: int, is_known: bool) -> None:
    """Search on along the line from the codes in row `earlier`, while no sign changes. Then keep the codes there."""
    z, slope, upper, old_z, old_slope = (
        values[_CODES],
        values[_SLOPES],
        values[_UPPER],
        values[earlier],
        values[earlier + 1],
    )
    real = z.dtype.type
    gain, curvature, shrinking = real(0), real(0), np.int32(0)
    for j in range(width * is_known):
        change, sign = z[j] - old_z[j], np.copysign(real(1), z[j] if z[j] != 0 else old_z[j])
        gain += change * (slope[j] - sign * upper[j])
        curvature += change * (old_slope[j] - slope[j])
        shrinking = max(shrinking, float_bits(np.float32(-change * sign / (abs(z[j]) + real(1e-20)))))
    if gain > 0 and curvature > 0:
        step = real(1) / max(curvature / gain, np.int32(shrinking).view(np.float32))
        for j in range(width):
            z[j] += step * (z[j] - old_z[j])
            slope[j] += step * (slope[j] - old_slope[j])
    for j in range(width):
        old_z[j], old_slope[j] = z[j], slope[j]


@inlined_kernel
def _refresh(rows: np.ndarray, short: Shortlist, size: int, point: Point) -> None:
    """Take over the list's codes, and compute every atom's slope from them, four rows at a time."""
    codes, factors, starts, slope, count = short.values[_CODES], short.values[_SCRATCH], short.places, point.slope, 0
    for place in range(size):
        point.z[short.atoms[place]] = codes[place]
        factors[count], starts[count] = -codes[place], np.intp(short.atoms[place]) * len(slope)
        count += codes[place] != 0
    for place in range(count, count + 4):
        factors[place], starts[place] = 0, starts[0]
    source = point.correlation
    for first in range(0, max(count, 1), 4):
        a, b, c, d = factors[first], factors[first + 1], factors[first + 2], factors[first + 3]
        p, q, r, s = starts[first], starts[first + 1], starts[first + 2], starts[first + 3]
        for at in range(0, len(slope), BLOCK):
            block = add_scaled(load_block(source, at), a, load_block(rows, p + at))
            block = add_scaled(add_scaled(block, b, load_block(rows, q + at)), c, load_block(rows, r + at))
            store(slope, at, add_scaled(block, d, load_block(rows, s + at)))
        source = slope
