"""Coordinate descent on a working set, for the convolutional lasso and for any lasso with a mask.

Few codes are not zero. So one pass over all of them, which also gives the duality gap, picks those worth moving,
and the sweeps that follow touch only those, each through the small window of the residual that it covers.
"""

from typing import NamedTuple

import numpy as np

from sennit.unsup.kernels.simd import LANES, fma, kernel, load, multiply, splat, store, total

ATOM_BLOCK = 4 * LANES
_RELAXATION = 1.6
_MOST_SWEEPS = 30
_SETTLE = 0.1
_ENTER = 0.3


class Filters(NamedTuple):
    """`rows` is `(atoms, kh, kw × c)` and `taps` is `(kh × kw × c, atoms)`, both padded with zeros to whole vectors."""

    rows: np.ndarray
    squares: np.ndarray
    taps: np.ndarray
    width: int
    channels: int


class Canvas(NamedTuple):
    """One image's weighted residual and its weights, inside a margin where both are zero.

    A filter that wraps around is applied once more, a whole image further back, and the margin absorbs the rest.
    """

    residual: np.ndarray
    weights: np.ndarray
    height: int
    width: int


@kernel
def descend(
    filters: Filters,
    beta: float,
    nonnegative: bool,
    tol: float,
    max_iter: int,
    images: np.ndarray,
    weights: np.ndarray,
    anchors: np.ndarray,
    codes: np.ndarray,
    report: np.ndarray,
) -> None:
    """Minimise ½ Σ weights (image − filters ∗ z)² + ½β‖z − anchor‖² + ‖z‖₁ for each of `codes`, in place.

    Images and weights are `(n, h, w × c)`. The shape of the codes sets the boundary. Anchors are read only if β is
    not zero. Each row of `report` gets the number of passes, the objective and the gap.
    """
    _, height, span = images.shape
    _, kh, padded = filters.rows.shape
    shape = (height + 2 * kh, span + 2 * padded)
    canvas = Canvas(np.zeros(shape, images.dtype), np.zeros(shape, images.dtype), height, span // filters.channels)
    members = np.empty((codes[0].size, 3), np.int32)
    for sample in range(len(codes)):
        z, anchor = codes[sample], anchors[sample]
        count = _nonzeros(z, members)
        passes, steepest = 0, 0.0
        while True:
            # Made afresh for every pass, so that rounding cannot build up and spoil the gap.
            energy = _paint(canvas, filters, images[sample], weights[sample], z, members[:count])
            entry = 1 + _ENTER * max(steepest - 1, 0)
            count, steepest, energy, penalty, along = _survey(canvas, filters, z, anchor, beta, nonnegative, entry, energy, members)
            scale, objective = 1 / max(steepest, 1), energy / 2 + penalty
            gap = (1 - scale) ** 2 * energy / 2 + penalty - scale * along
            if passes >= max_iter or gap <= tol * (objective - gap):
                break
            settled = max(_SETTLE * max(steepest - 1, gap / objective), 0.3 * tol)
            _sweep(canvas, filters, z, anchor, beta, nonnegative, members[:count], settled)
            passes += 1
        report[sample, 0], report[sample, 1], report[sample, 2] = passes, objective, max(gap, 0)


@kernel
def _nonzeros(z: np.ndarray, members: np.ndarray) -> int:
    count = 0
    for y, x, k in np.ndindex(z.shape):
        if z[y, x, k] != 0:
            members[count, 0], members[count, 1], members[count, 2] = y, x, k
            count += 1
    return count


@kernel
def _paint(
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
            _subtract(canvas, filters, y, x, k, z[y, x, k])
    energy = 0.0
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            if weights[y, x] > 0:
                energy += canvas.residual[top + y, left + x] ** 2 / weights[y, x]
    return energy


@kernel
def _survey(
    canvas: Canvas,
    filters: Filters,
    z: np.ndarray,
    anchor: np.ndarray,
    beta: float,
    nonnegative: bool,
    entry: float,
    energy: float,
    members: np.ndarray,
) -> tuple[int, float, float, float, float]:
    """List the codes that are not zero and, at each position, the zero one with the steepest slope above `entry`."""
    rows, columns, atoms = z.shape
    _, kh, left = filters.rows.shape
    channels, real = filters.channels, z.dtype.type
    span, length = canvas.width * channels, filters.width * channels
    strip = np.zeros((kh, span + length + channels), z.dtype)
    slopes = np.empty((2, filters.taps.shape[1]), z.dtype)
    count, steepest, penalty, along = 0, real(0), 0.0, 0.0
    for y in range(rows):
        for a in range(kh):
            line = canvas.residual[kh + (y + a) % canvas.height, left:]
            for j in range(span):
                strip[a, j] = line[j]
            for j in range(length):
                strip[a, span + j] = line[j]
        for x in range(columns):
            if x % 2 == 0:
                _correlate_pair(strip, x * channels, channels, length, filters.taps, slopes)
            chosen, chosen_slope = -1, real(entry)
            for k in range(atoms):
                slope, code = slopes[x % 2, k], z[y, x, k]
                if beta != 0:
                    pull = anchor[y, x, k] - code
                    slope += real(beta) * pull
                    energy += beta * pull * pull
                size = slope if nonnegative else abs(slope)
                if code != 0:
                    members[count, 0], members[count, 1], members[count, 2] = y, x, k
                    count, penalty, along = count + 1, penalty + abs(code), along + code * slope
                    steepest = max(steepest, size)
                elif size > 1:
                    steepest = max(steepest, size)
                    if size > chosen_slope:
                        chosen, chosen_slope = k, size
            if chosen >= 0:
                members[count, 0], members[count, 1], members[count, 2] = y, x, chosen
                count += 1
    return count, steepest, energy, penalty, along


@kernel
def _correlate_pair(strip: np.ndarray, at: int, step: int, length: int, taps: np.ndarray, slopes: np.ndarray) -> None:
    """Every atom at two neighbouring positions: eight running sums, which is enough to keep the multipliers busy."""
    atoms = taps.shape[1]
    for first in range(0, atoms, ATOM_BLOCK):
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(taps, 0)
        tap = first
        for row in range(len(strip)):
            for j in range(length):
                a, b = splat(taps, strip[row, np.uintp(at + j)]), splat(taps, strip[row, np.uintp(at + j + step)])
                f0, f1 = load(taps, tap), load(taps, tap + LANES)
                f2, f3 = load(taps, tap + 2 * LANES), load(taps, tap + 3 * LANES)
                a0, a1, a2, a3 = fma(a, f0, a0), fma(a, f1, a1), fma(a, f2, a2), fma(a, f3, a3)
                b0, b1, b2, b3 = fma(b, f0, b0), fma(b, f1, b1), fma(b, f2, b2), fma(b, f3, b3)
                tap += atoms
        for n, (left, right) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
            store(slopes, first + n * LANES, left)
            store(slopes, atoms + first + n * LANES, right)


@kernel
def _sweep(
    canvas: Canvas,
    filters: Filters,
    z: np.ndarray,
    anchor: np.ndarray,
    beta: float,
    nonnegative: bool,
    members: np.ndarray,
    settled: float,
) -> None:
    """Update the members in turn, until no slope is further than `settled` from where it should be."""
    kh, kw = filters.rows.shape[1], filters.width
    curvatures = np.empty(len(members), z.dtype)
    tile_of = np.empty((len(members), 2), np.int32)
    # A member is looked at only while something has moved in its filter-sized tile or one next to it.
    down, across = max(z.shape[0] // kh, 1), max(z.shape[1] // kw, 1)
    last_moved, is_awake = np.zeros((down, across), np.int32), np.ones((down, across), np.bool_)
    for n in range(len(members)):
        y, x, k = members[n, 0], members[n, 1], members[n, 2]
        curvatures[n] = _dot(canvas, canvas.weights, filters, filters.squares, y, x, k) + beta
        tile_of[n, 0], tile_of[n, 1] = min(y // kh, down - 1), min(x // kw, across - 1)
    for sweep in range(1, _MOST_SWEEPS + 1):
        for n in range(len(members)):
            if not is_awake[tile_of[n, 0], tile_of[n, 1]]:
                continue
            y, x, k = members[n, 0], members[n, 1], members[n, 2]
            code, curvature = z[y, x, k], curvatures[n]
            free = _dot(canvas, canvas.residual, filters, filters.rows, y, x, k) + curvature * code
            if beta != 0:
                free += beta * (anchor[y, x, k] - code)
            new = (free - 1) / curvature if free > 1 else (free + 1) / curvature if free < -1 and not nonnegative else 0
            if abs(new - code) * curvature > settled or (new == 0 and code != 0):
                relaxed = code + _RELAXATION * (new - code)
                z[y, x, k] = relaxed if relaxed * new > 0 and code != 0 else new
                _subtract(canvas, filters, y, x, k, z[y, x, k] - code)
                last_moved[tile_of[n, 0], tile_of[n, 1]] = sweep
        is_awake[:] = False
        for i, j in np.ndindex(down, across):
            if last_moved[i, j] == sweep:
                for a, b in np.ndindex(3, 3):
                    is_awake[(i + a - 1) % down, (j + b - 1) % across] = True
        if not is_awake.any():
            break


@kernel
def _dot(canvas: Canvas, plane: np.ndarray, filters: Filters, rows: np.ndarray, y: int, x: int, k: int) -> float:
    _, kh, padded = rows.shape
    result = splat(rows, 0)
    for down in range(1 + (y + kh > canvas.height)):
        for across in range(1 + (x + filters.width > canvas.width)):
            corner = _corner(canvas, filters, y - down * canvas.height, x - across * canvas.width)
            for j in range(0, padded, LANES):
                column = splat(rows, 0)
                for a in range(kh):
                    column = fma(load(plane, corner + a * plane.shape[1] + j), load(rows, (k * kh + a) * padded + j), column)
                result = fma(column, splat(rows, 1), result)
    return total(result)


@kernel
def _subtract(canvas: Canvas, filters: Filters, y: int, x: int, k: int, amount: float) -> None:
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


@kernel
def _corner(canvas: Canvas, filters: Filters, y: int, x: int) -> int:
    _, top, left = filters.rows.shape
    return (top + y) * canvas.residual.shape[1] + left + x * filters.channels
