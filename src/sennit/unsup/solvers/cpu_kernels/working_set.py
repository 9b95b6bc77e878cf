"""Coordinate descent on a working set, for the convolutional lasso and for any lasso with a mask.

Few codes are not zero. So one pass over all of them, which also gives the duality gap, picks those worth moving,
and the sweeps that follow touch only those, each through the small window of the residual that it covers.
"""

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.unsup.solvers.cpu_kernels.conv_windows import (
    RUN,
    Canvas,
    Filters,
    blank_canvas,
    correlate_run,
    dot,
    nonzeros,
    paint,
    subtract,
)
from sennit.unsup.solvers.cpu_kernels.gram import duality_gap

_RELAXATION = 1.6
_MOST_SWEEPS = 30
# Shares of the worst violation: the sweeps bring members below the first, and newcomers must exceed the second.
_SETTLE, _ENTER = 0.1, 0.3


@kernel
def descend(
    filters: Filters,
    betas: np.ndarray,
    nonnegative: bool,
    tol: float,
    max_iter: int,
    images: np.ndarray,
    weights: np.ndarray,
    anchors: np.ndarray,
    codes: np.ndarray,
    report: np.ndarray,
) -> None:
    """Minimise ½ Σ weights (image − filters ∗ z)² + ½ Σ β (z − anchor)² + ‖z‖₁ for each of `codes`, in place.

    Images and weights are `(n, h, w × c)`. The shape of the codes sets the boundary. `betas` has an entry for each
    atom. Each row of `report` gets the number of passes, the objective and the gap.
    """
    canvas = blank_canvas(images, filters)
    members = np.empty((codes[0].size, 3), np.int32)
    for sample in range(len(codes)):
        z, anchor = codes[sample], anchors[sample]
        count = nonzeros(z, members)
        passes, steepest = 0, 0.0
        while True:
            # Made afresh for every pass, so that rounding cannot build up and spoil the gap.
            energy = paint(canvas, filters, images[sample], weights[sample], z, members[:count])
            entry = 1 + _ENTER * max(steepest - 1, 0)
            count, steepest, energy, penalty, along = _survey(
                canvas, filters, z, anchor, betas, nonnegative, entry, energy, members
            )
            scale, objective = 1 / max(steepest, 1), energy / 2 + penalty
            gap = duality_gap(energy / 2, penalty, along, scale, 0.0)
            if passes >= max_iter or gap <= tol * (objective - gap):
                break
            settled = max(_SETTLE * max(steepest - 1, gap / objective), 0.3 * tol)
            _sweep(canvas, filters, z, anchor, betas, nonnegative, members[:count], settled)
            passes += 1
        report[sample, 0], report[sample, 1], report[sample, 2] = passes, objective, max(gap, 0)


@kernel
def _survey(
    canvas: Canvas,
    filters: Filters,
    z: np.ndarray,
    anchor: np.ndarray,
    betas: np.ndarray,
    nonnegative: bool,
    entry: float,
    energy: float,
    members: np.ndarray,
) -> tuple[int, float, float, float, float]:
    """List the codes that are not zero and, at each position, the zero one with the steepest slope above `entry`.

    Returns their number, the steepest slope, `energy` with the anchor's share added, ‖z‖₁ and ⟨z, slope⟩.
    """
    has_anchor = betas.max() > 0
    rows, columns, atoms = z.shape
    _, kh, left = filters.rows.shape
    channels, real = filters.channels, z.dtype.type
    span, length = canvas.width * channels, filters.width * channels
    strip = np.zeros((kh, span + length + RUN * channels), z.dtype)
    slopes = np.empty((RUN, filters.taps.shape[1]), z.dtype)
    count, steepest, penalty, along = 0, real(0), 0.0, 0.0
    for y in range(rows):
        # The rows of the residual under this row of codes, each followed by its start, for filters that wrap around.
        for a in range(kh):
            line = canvas.residual[kh + (y + a) % canvas.height, left:]
            for j in range(span):
                strip[a, j] = line[j]
            for j in range(length):
                strip[a, span + j] = line[j]
        for x in range(columns):
            if x % RUN == 0:
                correlate_run(strip, x * channels, channels, length, filters.taps, slopes)
            chosen, chosen_slope = -1, real(entry)
            for k in range(atoms):
                slope, code = slopes[x % RUN, k], z[y, x, k]
                if has_anchor:
                    pull = anchor[y, x, k] - code
                    slope += betas[k] * pull
                    energy += np.float64(betas[k]) * pull * pull
                size = slope if nonnegative else abs(slope)
                if code != 0:
                    members[count, 0], members[count, 1], members[count, 2] = y, x, k
                    count += 1
                    penalty += abs(code)
                    along += code * slope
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
def _sweep(
    canvas: Canvas,
    filters: Filters,
    z: np.ndarray,
    anchor: np.ndarray,
    betas: np.ndarray,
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
        curvatures[n] = dot(canvas, canvas.weights, filters, filters.squares, y, x, k) + betas[k]
        tile_of[n, 0], tile_of[n, 1] = min(y // kh, down - 1), min(x // kw, across - 1)
    for sweep in range(1, _MOST_SWEEPS + 1):
        for n in range(len(members)):
            if not is_awake[tile_of[n, 0], tile_of[n, 1]]:
                continue
            y, x, k = members[n, 0], members[n, 1], members[n, 2]
            code, curvature = z[y, x, k], curvatures[n]
            free = dot(canvas, canvas.residual, filters, filters.rows, y, x, k) + curvature * code
            if betas[k] != 0:
                free += betas[k] * (anchor[y, x, k] - code)
            new = _best_code(free, curvature, nonnegative)
            if abs(new - code) * curvature > settled or (new == 0 and code != 0):
                relaxed = code + _RELAXATION * (new - code)
                z[y, x, k] = relaxed if relaxed * new > 0 and code != 0 else new
                subtract(canvas, filters, y, x, k, z[y, x, k] - code)
                last_moved[tile_of[n, 0], tile_of[n, 1]] = sweep
        is_awake[:] = False
        for i, j in np.ndindex(down, across):
            if last_moved[i, j] == sweep:
                for a, b in np.ndindex(3, 3):
                    is_awake[(i + a - 1) % down, (j + b - 1) % across] = True
        if not is_awake.any():
            break


@inner_kernel
def _best_code(free: float, curvature: float, nonnegative: bool) -> float:
    """The z that minimises ½ curvature z² − free z + |z|."""
    if free > 1:
        return (free - 1) / curvature
    if free < -1 and not nonnegative:
        return (free + 1) / curvature
    return 0.0
