"""The inner loops of restoration, in Numba: finding like patches, and shrinking each group in its own basis.

Pictures are float32 planes `(channels, h, w)`. Indices are cast to `uintp` where a loop should use vector instructions,
which Numba's test for a negative index would prevent.
"""

import numpy as np
from numpy import float32, int32, uintp

from sennit.cpu.compiling import inner_kernel, kernel

# `_invert` eliminates this many rows at a time, so its matrices are padded to a multiple of it.
_PIVOTS = 4
# In float32, a ridge below this share of a matrix's trace leaves it too ill-conditioned to invert.
_LEAST_RIDGE = 1e-5
_NEVER = np.iinfo(np.int32).max


@kernel
def find_groups(guide: np.ndarray, references: np.ndarray, size: int, radius: int, count: int) -> np.ndarray:
    """The corners `(groups, count, 2)` of the patches of `guide` most like each reference, which comes first.

    The search covers `radius` pixels each way. Near an edge its window moves inwards, so it never shrinks.
    """
    height = min(2 * radius + size, guide.shape[0])
    width = min(2 * radius + size, guide.shape[1])
    count = min(count, (height - size + 1) * (width - size + 1))
    groups = np.empty((len(references), count, 2), int32)
    # With the window's rows end to end, one long loop meets every candidate.
    window = np.zeros(height * width + size, float32)
    distances = np.empty((height - size + 1) * width, float32)
    ranks = distances.view(int32)  # Floats that are not negative sort as their bits do.

    for g in range(len(references)):
        y, x = references[g, 0], references[g, 1]
        top = min(max(y - radius, 0), guide.shape[0] - height)
        left = min(max(x - radius, 0), guide.shape[1] - width)
        for i in range(height):
            for j in range(width):
                window[uintp(i * width + j)] = guide[uintp(top + i), uintp(left + j)]

        distances[:] = 0
        for i in range(size):
            _add_squared_differences(window[i * width :], guide[y + i, x : x + size], distances)
        for i in range(height - size + 1):  # These candidates would wrap around to the next row.
            ranks[(i + 1) * width - size + 1 : (i + 1) * width] = _NEVER
        ranks[(y - top) * width + x - left] = _NEVER

        groups[g, 0, 0], groups[g, 0, 1] = y, x
        _take_nearest(ranks, top, left, width, groups[g, 1:])
    return groups


@inner_kernel
def _add_squared_differences(line: np.ndarray, pattern: np.ndarray, totals: np.ndarray) -> None:
    """totals[k] += ‖line[k : k + len(pattern)] − pattern‖², three terms to each pass over `totals`."""
    in_threes = len(pattern) // 3 * 3
    for j in range(0, in_threes, 3):
        a, b, c = pattern[j], pattern[j + 1], pattern[j + 2]
        shifted = line[j:]
        for k in range(len(totals)):
            first, second, third = shifted[k] - a, shifted[k + 1] - b, shifted[k + 2] - c
            totals[k] += first * first + second * second + third * third
    for j in range(in_threes, len(pattern)):
        a = pattern[j]
        shifted = line[j:]
        for k in range(len(totals)):
            totals[k] += (shifted[k] - a) * (shifted[k] - a)


@inner_kernel
def _take_nearest(ranks: np.ndarray, top: int, left: int, width: int, corners: np.ndarray) -> None:
    """Fill `corners` with the places of the lowest ranks. Bisecting for the cut-off is quicker than any sort."""
    too_low, enough = -1, _NEVER - 1
    spare_ties = len(corners)
    while enough - too_low > 1:
        middle = int32((too_low + enough) // 2)
        found = int32(0)
        for k in range(len(ranks)):
            found = int32(found + int32(ranks[k] <= middle))
        if found > len(corners):
            enough = int(middle)
            continue
        too_low = int(middle)
        spare_ties = len(corners) - int(found)
        if spare_ties == 0:
            break

    taken = 0
    for k in range(len(ranks)):
        is_tie = spare_ties > 0 and ranks[k] == enough
        if ranks[k] <= too_low or is_tie:
            corners[taken, 0], corners[taken, 1] = top + k // width, left + k % width
            taken += 1
            spare_ties -= is_tie


@kernel
def sum_noise(
    noisy: np.ndarray,
    pilot: np.ndarray,
    groups: np.ndarray,
    taper: np.ndarray,
    ridge: float,
    sharpenings: int,
    first_row: int,
    totals: np.ndarray,
) -> None:
    """Estimate the noise in every patch of every group, and add it to `totals` with its weight.

    With a group's centred patches as the rows of Z in `noisy` and of P in `pilot`, the noise is Z A, where
    A = ridge · (PᵀP + ridge)⁻¹. Along each principal component of P, that is the share that a Wiener filter removes.

    Args:
        noisy: Planes `(channels, h, w)`, whose channels are shrunk jointly.
        pilot: An estimate of the clean planes.
        groups: Corners `(groups, count, 2)`.
        taper: The weight of each pixel in a patch, `(size, size)`.
        ridge: The energy of a component of which half is removed.
        sharpenings: How often to push every share towards 0 or 1, by A ← 3A² − 2A³.
        first_row: The row of the picture at which `totals` begins.
        totals: `(channels + 1, rows, w)`: the weighted sums of the noise, and last the sum of the weights.
    """
    count, size = groups.shape[1], len(taper)
    features = -(-len(noisy) * size * size // _PIVOTS) * _PIVOTS
    patches = np.zeros((count, features), float32)
    noise = np.empty_like(patches)
    mean = np.empty(features, float32)
    removal = np.empty((features, features), float32)
    square, cube = np.empty_like(removal), np.empty_like(removal)
    pivot_rows = np.empty((_PIVOTS, features), float32)

    for corners in groups:
        _gather_centred(pilot, corners, size, mean, patches)
        np.dot(patches.T, patches, removal)
        safe_ridge = max(ridge, _LEAST_RIDGE * _trace(removal))
        _scale_and_add_identity(removal, float32(1 / safe_ridge))
        _invert(removal, pivot_rows)
        for _ in range(sharpenings):
            np.dot(removal, removal, square)
            np.dot(square, removal, cube)
            _smooth_step(square, cube, removal)

        _gather_centred(noisy, corners, size, mean, patches)
        np.dot(patches, removal, noise)
        # A group that keeps few components keeps little noise, and deserves more say.
        kept = max(features - _trace(removal), 0.0)
        weight = 1 / np.sqrt(1 + kept)
        _scatter(noise, corners, taper, float32(weight), float32(ridge / safe_ridge), first_row, totals)


@inner_kernel
def _gather_centred(planes: np.ndarray, corners: np.ndarray, size: int, mean: np.ndarray, patches: np.ndarray) -> None:
    for m in range(len(corners)):
        y, x = corners[m, 0], corners[m, 1]
        for c in range(len(planes)):
            for i in range(size):
                start = (c * size + i) * size
                for j in range(size):
                    patches[m, uintp(start + j)] = planes[c, uintp(y + i), uintp(x + j)]
    mean[:] = 0
    for m in range(len(patches)):
        for j in range(len(mean)):
            mean[j] += patches[m, j]
    share = float32(1 / len(patches))
    for m in range(len(patches)):
        for j in range(len(mean)):
            patches[m, j] -= share * mean[j]


@inner_kernel
def _scatter(
    noise: np.ndarray,
    corners: np.ndarray,
    taper: np.ndarray,
    weight: float32,
    gain: float32,
    first_row: int,
    totals: np.ndarray,
) -> None:
    size, channels = len(taper), len(totals) - 1
    factor = weight * gain
    for m in range(len(corners)):
        y, x = corners[m, 0] - first_row, corners[m, 1]
        for c in range(channels):
            for i in range(size):
                start = (c * size + i) * size
                for j in range(size):
                    totals[c, uintp(y + i), uintp(x + j)] += factor * taper[i, j] * noise[m, uintp(start + j)]
        # Only at the corner: the caller spreads all weights over their patches at once.
        totals[channels, y, x] += weight


@inner_kernel
def _invert(matrix: np.ndarray, pivot_rows: np.ndarray) -> None:
    """Gauss-Jordan elimination in place. The matrix is positive definite, so no rows need to be swapped."""
    n = len(matrix)
    for k in range(0, n, _PIVOTS):
        for a in range(_PIVOTS):
            for j in range(n):
                pivot_rows[a, j] = matrix[uintp(k + a), j]
        _eliminate_among(pivot_rows, k)
        for i in range(n):
            row = matrix[i]
            first, second, third, fourth = row[uintp(k)], row[uintp(k + 1)], row[uintp(k + 2)], row[uintp(k + 3)]
            for a in range(_PIVOTS):
                row[uintp(k + a)] = 0
            for j in range(n):
                row[j] -= (
                    first * pivot_rows[0, j]
                    + second * pivot_rows[1, j]
                    + third * pivot_rows[2, j]
                    + fourth * pivot_rows[3, j]
                )
        for a in range(_PIVOTS):
            for j in range(n):
                matrix[uintp(k + a), j] = pivot_rows[a, j]


@inner_kernel
def _eliminate_among(rows: np.ndarray, first_column: int) -> None:
    for a in range(len(rows)):
        pivot_row, column = rows[a], first_column + a
        inverse = float32(1) / pivot_row[column]
        pivot_row[column] = 1
        for j in range(len(pivot_row)):
            pivot_row[j] *= inverse
        for b in range(len(rows)):
            if b != a:
                row = rows[b]
                factor = row[column]
                row[column] = 0
                for j in range(len(row)):
                    row[j] -= factor * pivot_row[j]


@inner_kernel
def _scale_and_add_identity(matrix: np.ndarray, scale: float32) -> None:
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            matrix[i, j] *= scale
        matrix[i, i] += 1


@inner_kernel
def _smooth_step(square: np.ndarray, cube: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(result)):
        for j in range(len(result)):
            value = float32(3) * square[i, j] - float32(2) * cube[i, j]
            # Powers of smaller values would be subnormal, which processors multiply very slowly.
            result[i, j] = value if abs(value) > float32(1e-10) else float32(0)


@inner_kernel
def _trace(matrix: np.ndarray) -> float:
    total = 0.0
    for i in range(len(matrix)):
        total += matrix[i, i]
    return total
