"""The Gram matrix of a dictionary, whole or row by row as the rows are needed."""

from typing import NamedTuple

import numpy as np

from sennit.core.arrays import host_buffer
from sennit.cpu.compiling import inlined_kernel, inner_kernel
from sennit.cpu.simd import BLOCK, float_bits
from sennit.cpu.threads import share_range
from sennit.unsup.solvers import convergence

duality_gap = inner_kernel(convergence.duality_gap)

# How much of a Gram matrix that is computed row by row each thread keeps.
_KEPT_VALUES = 1 << 23


class Gram(NamedTuple):
    """The products of `atoms`, with ones on the diagonal. Row `k` is `rows[places[k]]`, or not yet known if that is −1.

    Rows are padded with zeros to whole blocks: ragged ends and loads across two lines of the cache cost a third.
    `used` holds the number of rows taken. A `Gram` that lacks rows is written to, so threads cannot share it.
    """

    atoms: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    used: np.ndarray


class Point(NamedTuple):
    """One sample's codes, with a value of each kind for each atom. A code is 0 while its slope is within the bounds."""

    z: np.ndarray
    slope: np.ndarray
    correlation: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def whole_gram(atoms: np.ndarray) -> Gram:
    """Every row at once, which threads can share."""
    rows = _blank_rows(len(atoms), atoms)
    columns = atoms.T.copy()  # Given a matrix and its own transpose, NumPy makes half and is slow to mirror it.

    def multiply(first: int, last: int) -> None:
        np.matmul(atoms[first:last], columns, out=rows[first:last, : len(atoms)])

    share_range(multiply, len(atoms), rows.size)
    np.fill_diagonal(rows, 1)
    return Gram(atoms, rows, np.arange(len(atoms)), np.array([len(atoms)]))


def empty_gram(atoms: np.ndarray) -> Gram:
    """A solution has no more active atoms than features, so one sample's rows fit several times over."""
    count, features = atoms.shape
    room = min(count, max(4 * features, _KEPT_VALUES // count))
    return Gram(atoms, _blank_rows(room, atoms), np.full(count, -1), np.array([0]))


def _blank_rows(count: int, atoms: np.ndarray) -> np.ndarray:
    rows = host_buffer((count, -(-len(atoms) // BLOCK) * BLOCK), atoms.dtype)
    rows[:, len(atoms) :] = 0
    return rows


@inlined_kernel
def place_of(gram: Gram, k: int) -> int:
    """Where row `k` is, which is computed if need be. It may be overwritten when another is asked for."""
    if gram.places[k] < 0:
        _add_row(gram, k)
    return gram.places[k]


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


@inner_kernel
def objective_and_gap(point: Point, energy: float) -> tuple[float, float]:
    """From the slopes alone, since the residual is never formed."""
    z, slope, correlation, lower, upper = point
    penalty = along_slope = explained = z.dtype.type(0)
    excess = np.int32(0)
    for j in range(len(z)):
        penalty += upper[j] * abs(z[j])
        along_slope += z[j] * slope[j]
        explained += z[j] * correlation[j]
        beyond = slope[j] - min(max(slope[j], lower[j]), upper[j])
        excess = max(excess, float_bits(np.float32(abs(beyond) / upper[j])))
    scale = 1 / (1 + np.float64(np.int32(excess).view(np.float32)))
    residual = max(energy - explained - along_slope, 0) / 2
    return residual + penalty, duality_gap(residual, penalty, along_slope, scale, 0.0)
