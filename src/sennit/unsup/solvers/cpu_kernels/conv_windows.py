"""An image's residual, and the small window operations through which filters read and change it."""

from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import LANES, fma, load, multiply, splat, store, total

# Correlations are taken for this many atoms, at this many neighbouring positions, at once.
ATOM_BLOCK, RUN = 2 * LANES, 4


class Filters(NamedTuple):
    """A bank of filters in two layouts, each padded with zeros to whole vectors.

    `rows` is `(atoms, kh, kw × c)`, `squares` holds its squares, and `taps` is `(kh × kw × c, atoms)`.
    """

    rows: np.ndarray
    squares: np.ndarray
    taps: np.ndarray
    width: int
    channels: int


def packed_filters(filters: np.ndarray) -> Filters:
    """For filters `(kh, kw, c, atoms)`."""
    height, width, channels, atoms = filters.shape
    rows = _padded(np.moveaxis(filters, -1, 0).reshape(atoms, height, -1), LANES)
    taps = _padded(filters.reshape(-1, atoms), ATOM_BLOCK)
    return Filters(rows, rows**2, taps, width, channels)


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    margins = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)]
    return np.ascontiguousarray(np.pad(array, margins))


class Canvas(NamedTuple):
    """One image's weighted residual and its weights, inside a margin where both are zero.

    A filter that wraps around is applied once more, a whole image further back, and the margin absorbs the rest.
    """

    residual: np.ndarray
    weights: np.ndarray
    height: int
    width: int


@kernel
def blank_canvas(images: np.ndarray, filters: Filters) -> Canvas:
    """For images of shape `(n, h, w × c)`."""
    _, height, span = images.shape
    _, kh, padded = filters.rows.shape
    shape = (height + 2 * kh, span + 2 * padded)
    return Canvas(np.zeros(shape, images.dtype), np.zeros(shape, images.dtype), height, span // filters.channels)


@inner_kernel
def nonzeros(z: np.ndarray, members: np.ndarray) -> int:
    """List the places `(y, x, k)` of the codes that are not zero in `members`, and count them."""
    count = 0
    for y in range(z.shape[0]):
        for x in range(z.shape[1]):
            for k in range(z.shape[2]):
                if z[y, x, k] != 0:
                    members[count, 0], members[count, 1], members[count, 2] = y, x, k
                    count += 1
    return count


@inner_kernel
def paint(
    canvas: Canvas, filters: Filters, image: np.ndarray, weights: np.ndarray, z: np.ndarray, members: np.ndarray
) -> float:
    """Set the canvas to the residual of `z`, and return its weighted sum of squares."""
    _, top, left = filters.rows.shape
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            canvas.weights[top + y, left + x] = weights[y, x]
            canvas.residual[top + y, left + x] = weights[y, x] * image[y, x]
    for n in range(len(members)):
        y, x, k = members[n, 0], members[n, 1], members[n, 2]
        if z[y, x, k] != 0:
            subtract(canvas, filters, y, x, k, z[y, x, k])
    energy = 0.0
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            if weights[y, x] > 0:
                energy += canvas.residual[top + y, left + x] ** 2 / weights[y, x]
    return energy


@inner_kernel
def correlate_run(strip: np.ndarray, at: int, step: int, length: int, taps: np.ndarray, slopes: np.ndarray) -> None:
    """Every atom at `RUN` neighbouring positions: eight running sums, which keep the multipliers busy."""
    atoms = taps.shape[1]
    for first in range(0, atoms, ATOM_BLOCK):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(taps, 0)
        tap = first
        for row in range(len(strip)):
            for j in range(at, at + length):
                a, b = splat(taps, strip[row, np.uintp(j)]), splat(taps, strip[row, np.uintp(j + step)])
                c, d = splat(taps, strip[row, np.uintp(j + 2 * step)]), splat(taps, strip[row, np.uintp(j + 3 * step)])
                f0, f1 = load(taps, tap), load(taps, tap + LANES)
                a0, a1, b0, b1 = fma(a, f0, a0), fma(a, f1, a1), fma(b, f0, b0), fma(b, f1, b1)
                c0, c1, d0, d1 = fma(c, f0, c0), fma(c, f1, c1), fma(d, f0, d0), fma(d, f1, d1)
                tap += atoms
        for n, (low, high) in enumerate(((a0, a1), (b0, b1), (c0, c1), (d0, d1))):
            store(slopes, n * atoms + first, low)
            store(slopes, n * atoms + first + LANES, high)


@inner_kernel
def dot(canvas: Canvas, plane: np.ndarray, filters: Filters, rows: np.ndarray, y: int, x: int, k: int) -> float:
    """The product of `rows[k]` with the window at `(y, x)` of `plane`, which is one of the canvas's two arrays."""
    _, kh, padded = rows.shape
    result = splat(rows, 0)
    for down in range(1 + (y + kh > canvas.height)):
        for across in range(1 + (x + filters.width > canvas.width)):
            corner = _corner(canvas, filters, y - down * canvas.height, x - across * canvas.width)
            for j in range(0, padded, LANES):
                column = splat(rows, 0)
                for a in range(kh):
                    column = fma(
                        load(plane, corner + a * plane.shape[1] + j), load(rows, (k * kh + a) * padded + j), column
                    )
                result = fma(column, splat(rows, 1), result)
    return total(result)


@inner_kernel
def subtract(canvas: Canvas, filters: Filters, y: int, x: int, k: int, amount: float) -> None:
    """Update the residual for a rise of `amount` in the code at `(y, x, k)`."""
    rows, residual = filters.rows, canvas.residual
    _, kh, padded = rows.shape
    factor = splat(rows, -amount)
    for down in range(1 + (y + kh > canvas.height)):
        for across in range(1 + (x + filters.width > canvas.width)):
            corner = _corner(canvas, filters, y - down * canvas.height, x - across * canvas.width)
            for j in range(0, padded, LANES):
                for a in range(kh):
                    at = corner + a * residual.shape[1] + j
                    change = multiply(factor, load(rows, (k * kh + a) * padded + j))
                    store(residual, at, fma(change, load(canvas.weights, at), load(residual, at)))


@inner_kernel
def _corner(canvas: Canvas, filters: Filters, y: int, x: int) -> int:
    """The flat index of the pixel `(y, x)`."""
    _, top, left = filters.rows.shape
    return (top + y) * canvas.residual.shape[1] + left + x * filters.channels
