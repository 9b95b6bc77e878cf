"""Products and inverses of small float32 matrices, in Numba. At this size BLAS spends most of its time on packing.

Every side is a multiple of `LANES`. Only the left factor of a product may be a view with gaps or a transpose.
"""

import numpy as np
from numpy import float32

from sennit.cpu.compiling import inner_kernel
from sennit.cpu.simd import LANES, fma, load, multiply, splat, store


@inner_kernel
def product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out ← left @ right."""
    out[:] = 0
    _add_product(left, right, out, False)


@inner_kernel
def symmetric_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """`product` where the result is known to be symmetric."""
    out[:] = 0
    _add_product(left, right, out, True)
    for i in range(LANES, len(out)):
        for j in range(i // LANES * LANES):
            out[i, j] = out[j, i]


@inner_kernel
def subtract_product(left: np.ndarray, scale: float32, right: np.ndarray, out: np.ndarray) -> None:
    """out ← out − scale · left @ right. It overwrites `left`, which must have no gaps."""
    for at in range(0, left.size, LANES):
        store(left, at, multiply(splat(left, -scale), load(left, at)))
    _add_product(left, right, out, False)


@inner_kernel
def transpose(matrix: np.ndarray, out: np.ndarray) -> None:
    """out ← matrix.T."""
    for j in range(len(out)):
        for i in range(0, len(matrix), 4):
            out[j, i], out[j, i + 1] = matrix[i, j], matrix[i + 1, j]
            out[j, i + 2], out[j, i + 3] = matrix[i + 2, j], matrix[i + 3, j]


@inner_kernel
def _add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray, upper_only: bool) -> None:
    """Each tile of 8×8 is summed in registers."""
    n = out.shape[1]
    for i in range(0, len(out), LANES):
        rows = left[i : i + LANES]
        for j in range(i if upper_only else 0, n, LANES):
            at = i * n + j
            a, b, c, d = load(out, at), load(out, at + n), load(out, at + 2 * n), load(out, at + 3 * n)
            e, f, g, h = load(out, at + 4 * n), load(out, at + 5 * n), load(out, at + 6 * n), load(out, at + 7 * n)
            for k in range(len(right)):
                row = load(right, k * n + j)
                a, b = fma(splat(out, rows[0, k]), row, a), fma(splat(out, rows[1, k]), row, b)
                c, d = fma(splat(out, rows[2, k]), row, c), fma(splat(out, rows[3, k]), row, d)
                e, f = fma(splat(out, rows[4, k]), row, e), fma(splat(out, rows[5, k]), row, f)
                g, h = fma(splat(out, rows[6, k]), row, g), fma(splat(out, rows[7, k]), row, h)
            for m, sums in enumerate((a, b, c, d, e, f, g, h)):
                store(out, at + m * n, sums)


@inner_kernel
def invert(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """Gauss-Jordan elimination in place, eight rows at a time, with `(8, n)` and `(n, 8)` as working space.

    The matrix is positive definite, so no rows need to be swapped.
    """
    n = len(matrix)
    zero, minus_one = splat(matrix, float32(0)), splat(matrix, float32(-1))
    for k in range(0, n, LANES):
        for at in range(0, LANES * n, LANES):
            store(rows, at, load(matrix, k * n + at))
        _eliminate_among(rows, k, columns[0])
        for i in range(n):
            store(columns, i * LANES, multiply(minus_one, load(matrix, i * n + k)))
            store(matrix, i * n + k, zero)
        _add_product(columns, rows, matrix, False)
        for at in range(0, LANES * n, LANES):
            store(matrix, k * n + at, load(rows, at))


@inner_kernel
def _eliminate_among(rows: np.ndarray, first_column: int, factors: np.ndarray) -> None:
    n = rows.shape[1]
    for a in range(LANES):
        for b in range(LANES):
            factors[b] = -rows[b, first_column + a]
            rows[b, first_column + a] = a == b
        inverse = splat(rows, float32(-1) / factors[a])
        for j in range(0, n, LANES):
            pivot = multiply(inverse, load(rows, a * n + j))
            for b in range(LANES):
                store(rows, b * n + j, fma(splat(rows, factors[b]), pivot, load(rows, b * n + j)))
            store(rows, a * n + j, pivot)


@inner_kernel
def trace(matrix: np.ndarray) -> float:
    """The sum of the diagonal."""
    total = 0.0
    for i in range(len(matrix)):
        total += matrix[i, i]
    return total
