"""Minimising over the codes that are not zero, with their signs held, which is a linear system.

Coordinate descent finds nearly the right atoms quickly, but then crawls where they are correlated.
"""

from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel

MOST_ATOMS = 512
# With this on the diagonal, dependent atoms give a long step, which ends where one of them becomes zero.
_RIDGE = 1e-5


class Support(NamedTuple):
    """Some atoms, with the inverse of their Gram matrix. There are `size[0]` of them.

    `codes`, `step` and `column` have a value for each, and `is_member` one for each atom of the dictionary.
    """

    size: np.ndarray
    atoms: np.ndarray
    is_member: np.ndarray
    inverse: np.ndarray
    codes: np.ndarray
    step: np.ndarray
    column: np.ndarray


def empty_support(count: int) -> Support:
    """For a dictionary of `count` atoms."""
    room = min(count, MOST_ATOMS)
    members = np.zeros(1, np.int64), np.empty(room, np.int64), np.zeros(count, bool)
    # Rows of a power of two in length would compete for one place in the cache.
    return Support(*members, np.empty((room, room + 8)), *np.zeros((3, room)))


@inner_kernel
def add(support: Support, atom: int, products: np.ndarray) -> None:
    """`products` is the atom's row of the Gram matrix."""
    size, inverse, column = support.size[0], support.inverse, support.column
    for i in range(size):
        support.step[i] = products[support.atoms[i]]
    pivot = 1 + _RIDGE - times_inverse(support, support.step, column)
    scale = 1 / max(pivot, _RIDGE)
    _add_outer_product(support, size, scale)
    for i in range(size):
        inverse[i, size] = inverse[size, i] = -scale * column[i]
    inverse[size, size] = scale
    support.atoms[size], support.is_member[atom], support.size[0] = atom, True, size + 1


@inner_kernel
def remove(support: Support, place: int) -> None:
    """The last atom takes its place. `step` becomes the best step of the others."""
    last, inverse, column, step = support.size[0] - 1, support.inverse, support.column, support.step
    scale, lost = -1 / inverse[place, place], step[place]
    for i in range(last + 1):
        column[i] = inverse[place, i]
        step[i] += scale * lost * column[i]
    for i in range(last + 1):
        inverse[place, i] = inverse[last, i]
    for i in range(last):
        inverse[i, place] = inverse[i, last]
    support.is_member[support.atoms[place]] = False
    support.atoms[place], support.codes[place] = support.atoms[last], support.codes[last]
    column[place], step[place], support.size[0] = column[last], step[last], last
    _add_outer_product(support, last, scale)


@inner_kernel
def minimise(support: Support) -> None:
    """Move `codes` by `step`. A code that reaches zero on the way is removed, and the others go on without it."""
    codes, step = support.codes, support.step
    while True:
        share, first = 1.0, -1
        for i in range(support.size[0]):
            if codes[i] * (codes[i] + share * step[i]) < 0:
                share, first = -codes[i] / step[i], i
        for i in range(support.size[0]):
            codes[i] += share * step[i]
            step[i] *= 1 - share
        if first < 0:
            return
        remove(support, first)


@inner_kernel
def times_inverse(support: Support, vector: np.ndarray, result: np.ndarray) -> float:
    """Returns the product of the two vectors."""
    size, along = support.size[0], 0.0
    for i in range(size):
        row, total = support.inverse[i], 0.0
        for j in range(size):
            total += row[j] * vector[j]
        result[i] = total
        along += total * vector[i]
    return along


@inner_kernel
def _add_outer_product(support: Support, size: int, scale: float) -> None:
    column = support.column
    for i in range(size):
        row, factor = support.inverse[i], scale * column[i]
        for j in range(size):
            row[j] += factor * column[j]
