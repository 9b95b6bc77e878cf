"""Many small linear systems, each in another block of one positive definite matrix."""

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel


@kernel
def solve_blocks(
    matrix: np.ndarray, targets: np.ndarray, chosen: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row of `targets`, solve in the block of `matrix` at that row's `chosen` columns.

    Returns the solutions, which are zero elsewhere, each block's log determinant, and the weighted sum of the blocks'
    inverses. A row with the columns of the row before it reuses its work.
    """
    n, width = targets.shape
    solutions, log_determinants, inverses = np.zeros((n, width)), np.zeros(n), np.zeros((width, width))
    factor, scratch = np.empty((width, width)), np.empty((width, width))
    columns, y = np.empty(width, np.uintp), np.empty(width)
    count, weight, log_determinant = 0, 0.0, 0.0
    for row in range(n):
        if row == 0 or not _same(chosen[row], chosen[row - 1]):
            count = 0
            for column in range(width):
                columns[count] = column
                count += chosen[row, column]
            log_determinant = _factorise(matrix, columns, count, factor)
        log_determinants[row] = log_determinant

        for i in range(count):
            y[i] = (targets[row, columns[i]] - _dot(factor[i], y, 0, i)) * factor[i, i]
        for i in range(count - 1, -1, -1):
            solutions[row, columns[i]] = value = y[i] * factor[i, i]
            for k in range(i):
                y[k] -= factor[i, k] * value

        weight += weights[row]
        if weight > 0 and (row == n - 1 or not _same(chosen[row], chosen[row + 1])):
            _add_inverse(factor, columns, count, weight, scratch, inverses)
            weight = 0.0
    for i in range(width):
        for j in range(i):
            inverses[j, i] = inverses[i, j]
    return solutions, log_determinants, inverses


@inner_kernel
def _factorise(matrix: np.ndarray, columns: np.ndarray, count: int, factor: np.ndarray) -> float:
    """The block's lower Cholesky factor, with reciprocals on the diagonal. Returns the block's log determinant."""
    log_determinant = 0.0
    for i in range(count):
        for j in range(i):
            factor[i, j] = (matrix[columns[i], columns[j]] - _dot(factor[i], factor[j], 0, j)) * factor[j, j]
        diagonal = matrix[columns[i], columns[i]]
        pivot = max(diagonal - _dot(factor[i], factor[i], 0, i), 1e-14 * diagonal)
        factor[i, i] = 1 / np.sqrt(pivot)
        log_determinant += np.log(pivot)
    return log_determinant


@inner_kernel
def _add_inverse(
    factor: np.ndarray, columns: np.ndarray, count: int, weight: float, upper: np.ndarray, total: np.ndarray
) -> None:
    """Add to the lower triangle of `total`. `upper` gets the factor's inverse, transposed."""
    for i in range(count):
        upper[i, i] = factor[i, i]
        for j in range(i):
            upper[j, i] = -_dot(factor[i], upper[j], j, i) * factor[i, i]
    for i in range(count):
        for j in range(i + 1):
            total[columns[i], columns[j]] += weight * _dot(upper[i], upper[j], i, count)


@inner_kernel
def _dot(a: np.ndarray, b: np.ndarray, start: int, stop: int) -> float:
    total = 0.0
    for k in range(np.uintp(start), np.uintp(stop)):  # An index that cannot be negative lets the loop be vectorised.
        total += a[k] * b[k]
    return total


@inner_kernel
def _same(a: np.ndarray, b: np.ndarray) -> bool:
    differences = 0
    for k in range(len(a)):
        differences += a[k] != b[k]
    return differences == 0
