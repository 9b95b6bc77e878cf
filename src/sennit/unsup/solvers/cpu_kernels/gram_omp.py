"""Orthogonal matching pursuit on the Gram matrix, which never forms a residual.

The chosen atoms are orthonormalised one by one. All that is kept of each basis vector is its product with every atom,
which also holds the Cholesky factor of the chosen atoms' Gram matrix.
"""

from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import float_bits


class Atoms(NamedTuple):
    """Unit atoms as `columns`, `(features, atoms)`, with their Gram matrix, or with no rows of it."""

    columns: np.ndarray
    gram: np.ndarray


class Samples(NamedTuple):
    """A row for each sample. `weights` and `scales` may instead have one row for all.

    `weights` are the factors on the squared residuals, and `scales` bring each atom to length 1 under them.
    `correlations` are the weighted products with the unit atoms, and `energies` the weighted squared lengths.
    """

    correlations: np.ndarray
    energies: np.ndarray
    errors: np.ndarray
    weights: np.ndarray
    scales: np.ndarray


class Limits(NamedTuple):
    """When to stop, for a sample of length 1.

    It stops at `atoms` atoms, or when no correlation exceeds `correlation`. It gives up, in doubt, when the energy
    left is within `energy` of the goal, or the square of an atom's part outside the others' span is below `pivot`.
    """

    atoms: int
    correlation: float
    energy: float
    pivot: float


@kernel
def pursue(
    atoms: Atoms, samples: Samples, limits: Limits, codes: np.ndarray, left: np.ndarray, in_doubt: np.ndarray
) -> None:
    """Write each sample's codes over the zeros in `codes`, and the share of its energy that is `left`."""
    real, count = codes.dtype.type, codes.shape[1]
    features = len(atoms.columns)
    products = np.empty((limits.atoms, count), codes.dtype)
    correlation = np.empty(count, codes.dtype)
    chosen = np.empty(limits.atoms, np.intp)
    amounts = np.empty(limits.atoms, np.float64)
    factors = np.empty(max(features, limits.atoms), codes.dtype)
    seen, in_order = np.empty(features, np.intp), np.arange(limits.atoms)
    for sample in range(len(codes)):
        left[sample], in_doubt[sample] = 0, False
        if samples.energies[sample] == 0:
            continue
        own = min(sample, len(samples.weights) - 1)
        weights, scales = samples.weights[own], samples.scales[own]
        length = np.sqrt(samples.energies[sample])
        goal = samples.errors[sample] / samples.energies[sample]
        for j in range(count):
            correlation[j] = samples.correlations[sample, j] * scales[j] * real(1 / length)

        taken, energy = 0, 1.0
        while taken < limits.atoms:
            if abs(energy - goal) < limits.energy:
                in_doubt[sample] = True
                break
            if energy <= goal:
                break
            k = _largest(correlation)
            if abs(correlation[k]) <= limits.correlation:
                break
            row = products[taken]
            _gram_row(atoms, weights, scales, k, seen, factors, row)
            for i in range(taken):
                factors[i] = -products[i, k]
            _add_rows(row, products, in_order, factors, taken)
            if row[k] < limits.pivot:
                in_doubt[sample] = True
                break
            shrink = real(1 / np.sqrt(row[k]))
            amount = correlation[k] * shrink
            for j in range(count):
                row[j] *= shrink
                correlation[j] -= amount * row[j]
            correlation[k] = 0
            chosen[taken], amounts[taken] = k, amount
            energy -= amounts[taken] ** 2
            taken += 1

        # With every atom that it could take, a sample reports whether the goal is within reach at all.
        if taken == min(features, count) and abs(energy - goal) < limits.energy:
            in_doubt[sample] = True

        # Back substitution turns amounts of the basis vectors into amounts of the atoms.
        for i in range(taken - 1, -1, -1):
            for later in range(i + 1, taken):
                amounts[i] -= products[i, chosen[later]] * amounts[later]
            amounts[i] /= products[i, chosen[i]]
            codes[sample, chosen[i]] = amounts[i] * length * scales[chosen[i]]
        left[sample] = energy


@inner_kernel
def _largest(values: np.ndarray) -> int:
    """The first index of the largest magnitude. Two maxima of integers vectorise, and one search would not."""
    best = np.int32(0)
    for j in range(len(values)):
        best = max(best, float_bits(np.float32(abs(values[j]))))
    from_end = np.int32(0)
    for j in range(len(values)):
        is_best = float_bits(np.float32(abs(values[j]))) == best
        from_end = max(from_end, np.int32(len(values) - j) if is_best else np.int32(0))
    return len(values) - int(from_end)


@inner_kernel
def _gram_row(
    atoms: Atoms,
    weights: np.ndarray,
    scales: np.ndarray,
    k: int,
    seen: np.ndarray,
    factors: np.ndarray,
    row: np.ndarray,
) -> None:
    """Set `row` to the products of atom `k` with every atom. `seen` and `factors` are room to work in."""
    if len(atoms.gram):
        for j in range(len(row)):
            row[j] = atoms.gram[k, j]
        return
    count = 0
    for feature in range(len(weights)):
        seen[count], factors[count] = feature, weights[feature] * atoms.columns[feature, k] * scales[k]
        count += weights[feature] != 0
    row.fill(0)
    _add_rows(row, atoms.columns, seen, factors, count)
    for j in range(len(row)):
        row[j] *= scales[j]


@inner_kernel
def _add_rows(total: np.ndarray, matrix: np.ndarray, indices: np.ndarray, factors: np.ndarray, count: int) -> None:
    """Add `factors[i] × matrix[indices[i]]` for each i below `count`. Four at a time saves loads and stores."""
    in_fours = count - count % 4
    for i in range(0, in_fours, 4):
        a, b, c, d = matrix[indices[i]], matrix[indices[i + 1]], matrix[indices[i + 2]], matrix[indices[i + 3]]
        p, q, r, s = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        for j in range(len(total)):
            total[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for i in range(in_fours, count):
        a, p = matrix[indices[i]], factors[i]
        for j in range(len(total)):
            total[j] += p * a[j]
