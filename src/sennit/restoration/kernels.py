"""The inner loops of restoration, in Numba: finding like patches, and shrinking each group in its own basis.

Pictures are float32 volumes `(channels, planes, h, w)`, and a corner is `(plane, row, column)`. Indices are cast to
`uintp` where a loop should use vector instructions, which Numba's test for a negative index would prevent.
"""

import numpy as np
from numpy import float32, int32, uintp

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import LANES, fma, load, multiply, splat, store
from sennit.restoration.matrices import invert, product, subtract_product, symmetric_product, trace, transpose

# The search compares this many candidates at a time.
_CANDIDATES = 4 * LANES
# In float32, a ridge below this share of a matrix's trace leaves it too ill-conditioned to invert.
_LEAST_RIDGE = 1e-6
# About the least eigenvalue of a correlation, which serves as that ridge while it is enough.
_WEAKEST_NOISE = 0.01
# The noise of a group is taken from one in this many of its patches.
_VARIANCE_STEP = 4
_NEVER = np.iinfo(np.int32).max


@kernel
def find_groups(
    guide: np.ndarray, references: np.ndarray, depth: int, size: int, reach: int, radius: int, count: int
) -> np.ndarray:
    """The corners `(groups, count, 3)` of the patches of `guide` most like each reference, which comes first.

    A patch is `depth` planes of `size` pixels square. The search covers `reach` planes and `radius` pixels each way.
    Near an edge its window moves inwards, so it never shrinks. It must be at least 8 pixels wide.
    """
    layers = min(2 * reach + depth, guide.shape[0])
    height = min(2 * radius + size, guide.shape[1])
    width = min(2 * radius + size, guide.shape[2])
    fronts, tops = layers - depth + 1, height - size + 1
    count = min(count, fronts * tops * (width - size + 1))
    groups = np.empty((len(references), count, 3), int32)
    # With a layer's rows end to end, one long loop meets all its candidates.
    window = np.zeros(layers * height * width + size + _CANDIDATES, float32)
    area = tops * width
    distances = np.empty(fronts * area + _CANDIDATES, float32)
    ranks = distances[: fronts * area].view(int32)  # Floats that are not negative sort as their bits do.
    places, least = np.empty(count - 1, int32), np.empty(2 * count, int32)
    shortlist = np.empty((2, len(ranks)), int32)
    offsets = np.array([(k * height + i) * width + j for k in range(depth) for i in range(size) for j in range(size)])

    for g in range(len(references)):
        z, y, x = references[g, 0], references[g, 1], references[g, 2]
        front = min(max(z - reach, 0), guide.shape[0] - layers)
        top = min(max(y - radius, 0), guide.shape[1] - height)
        left = min(max(x - radius, 0), guide.shape[2] - width)
        for k in range(layers):
            for i in range(height):
                start = (k * height + i) * width
                source = ((front + k) * guide.shape[1] + top + i) * guide.shape[2] + left
                for j in range(0, width, LANES):
                    at = min(j, width - LANES)
                    store(window, start + at, load(guide, source + at))

        reference = ((z - front) * height + y - top) * width + x - left
        for layer in range(fronts):
            _squared_distances(window, offsets, reference, layer * height * width, area, distances[layer * area :])
        for i in range(fronts * tops):  # These candidates would wrap around to the next row.
            ranks[(i + 1) * width - size + 1 : (i + 1) * width] = _NEVER
        ranks[(z - front) * area + (y - top) * width + x - left] = _NEVER

        _take_nearest(ranks, places, least, shortlist)
        groups[g, 0, 0], groups[g, 0, 1], groups[g, 0, 2] = z, y, x
        for m in range(1, count):
            layer, place = divmod(places[m - 1], area)
            groups[g, m, 0], groups[g, m, 1], groups[g, m, 2] = (
                front + layer,
                top + place // width,
                left + place % width,
            )
    return groups


@inner_kernel
def _squared_distances(
    window: np.ndarray, offsets: np.ndarray, reference: int, first: int, count: int, distances: np.ndarray
) -> None:
    """From the patch at `reference` to `count` patches from `first` on. A patch's pixels lie at `offsets` from it."""
    one = splat(window, float32(1))
    for k in range(0, count, _CANDIDATES):
        a = b = c = d = splat(window, float32(0))
        for offset in offsets:
            pixel, at = splat(window, -window[uintp(reference + offset)]), first + k + offset
            p, q = fma(one, load(window, at), pixel), fma(one, load(window, at + LANES), pixel)
            r, s = fma(one, load(window, at + 2 * LANES), pixel), fma(one, load(window, at + 3 * LANES), pixel)
            a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
        for m, sums in enumerate((a, b, c, d)):
            store(distances, k + m * LANES, sums)


@inner_kernel
def _take_nearest(ranks: np.ndarray, places: np.ndarray, least: np.ndarray, shortlist: np.ndarray) -> None:
    """Fill `places` with the indices of the lowest ranks. `least` and `shortlist` are working space."""
    # Dealt into twice as many hands as are wanted, the hands' least ranks give a bound that few others are under.
    least[:] = _NEVER
    for start in range(0, len(ranks), len(least)):
        hand = ranks[start : start + len(least)]
        for k in range(len(hand)):
            least[k] = min(least[k], hand[k])
    bound = _nth_lowest(least, len(places))
    listed = 0
    for k in range(len(ranks)):
        shortlist[0, uintp(listed)] = k
        listed += ranks[k] <= bound
    indices, values = shortlist[0, :listed], shortlist[1, :listed]
    for k in range(listed):
        values[k] = ranks[uintp(indices[k])]

    cut_off = _nth_lowest(values, len(places))
    spare_ties = len(places) - _count_to(values, cut_off - 1)
    taken = 0
    for k in range(listed):
        is_tie = spare_ties > 0 and values[k] == cut_off
        if values[k] < cut_off or is_tie:
            places[taken] = indices[k]
            taken += 1
            spare_ties -= is_tie


@inner_kernel
def _nth_lowest(values: np.ndarray, n: int) -> int:
    """The n-th lowest value, or any number from it to below the next. Bisection is quicker than any sort."""
    too_low, enough = -1, _NEVER
    while enough - too_low > 1:
        middle = (too_low + enough) // 2
        found = _count_to(values, middle)
        if found == n:
            return middle
        too_low, enough = (middle, enough) if found < n else (too_low, middle)
    return enough


@inner_kernel
def _count_to(values: np.ndarray, bound: int) -> int:
    found, limit = int32(0), int32(bound)
    for k in range(len(values)):
        found = int32(found + int32(values[k] <= limit))
    return int(found)


@kernel
def sum_noise(
    noisy: np.ndarray,
    pilot: np.ndarray,
    variances: np.ndarray,
    correlation: np.ndarray,
    groups: np.ndarray,
    depth: int,
    taper: np.ndarray,
    ridge: float,
    sharpenings: int,
    first_row: int,
    totals: np.ndarray,
) -> None:
    """Estimate the noise in every patch of every group, and add it to `totals` with its weight.

    Let a group's centred patches, in units of the noise's deviation at each of their pixels, be the rows of Z in
    `noisy` and of P in `pilot`. With R the correlation, the noise is Z A, where A = (PᵀP / ridge + R)⁻¹ R. That is the
    share that a Wiener filter removes.

    Args:
        noisy: A volume, whose channels are shrunk jointly.
        pilot: An estimate of the clean volume.
        variances: The noise's variance at each pixel. If it is empty, they are 1.
        correlation: Between the pixels of a patch, with its side padded to a multiple of 8. If empty, there is none.
        groups: Corners `(groups, count, 3)`.
        depth: The number of planes in a patch.
        taper: The weight of each pixel in a plane of a patch, `(size, size)`. The size is at most 8.
        ridge: The energy of a component of which half is removed.
        sharpenings: How often to push every share towards 0 or 1, by A ← 3A² − 2A³.
        first_row: The row of the picture at which `totals` begins.
        totals: `(channels + 1, planes, rows, w + 8)`: the weighted sums of the noise, and last that of the weights.
    """
    count, size = groups.shape[1], len(taper)
    features = -(-len(noisy) * depth * size * size // LANES) * LANES
    members = -(-count // LANES) * LANES
    # With few members and white noise, A = I − Pᵀ (PPᵀ + ridge)⁻¹ P has the smaller matrix to invert.
    is_dual = 3 * members < 2 * features and not correlation.size and not sharpenings
    side = members if is_dual else features
    pilots, patches, noise = _rows(members, features), _rows(members, features), _rows(members, features)
    transposed = np.empty((features, members), float32)
    mean, deviations, factors = np.empty(features, float32), np.ones(features, float32), np.ones(features, float32)
    removal = np.empty((side, side), float32)
    square, cube = np.empty_like(removal), np.empty_like(removal)
    rows, columns = np.empty((LANES, side), float32), np.empty((side, LANES), float32)
    covariance = correlation if correlation.size else np.eye(side, dtype=float32)
    # For each row of a patch, and last for its weights, as whole vectors that end in zeros.
    row_factors = np.zeros((len(noisy) * depth + 1, size, LANES), float32)

    for corners in groups:
        if variances.size:
            _gather(variances, corners[::_VARIANCE_STEP], depth, size, mean, patches)
            for j in range(features):
                deviations[j] = np.sqrt(mean[j]) if mean[j] > 0 else float32(1)
                factors[j] = 1 / deviations[j]
        for volume, gathered in ((pilot, pilots), (noisy, patches)):
            _gather(volume, corners, depth, size, mean, gathered)
            _standardise(gathered, count, mean, factors)

        if is_dual:
            transpose(pilots, transposed)
            symmetric_product(pilots, transposed, removal)
        else:
            symmetric_product(pilots.T, pilots, removal)
        _add_noise(removal, float32(1 / ridge), covariance)
        invert(removal, rows, columns)
        if correlation.size:
            product(removal, correlation, square)
            removal, square = square, removal
        for _ in range(sharpenings):
            _sharpen(removal, square, cube, not correlation.size)

        if is_dual:
            product(patches, transposed, square)
            product(square, removal, cube)
            subtract_product(cube, float32(1 / ridge), pilots, patches)
        else:
            product(patches, removal, noise)
        # A group that keeps few components keeps little noise, and deserves more say.
        weight = float32(1 / np.sqrt(1 + max(side - trace(removal), 0.0)))
        for layer in range(len(row_factors)):
            for i in range(size):
                for j in range(size):
                    unit = deviations[uintp((layer * size + i) * size + j)] if layer < len(row_factors) - 1 else 1
                    row_factors[layer, i, j] = weight * taper[i, j] * unit
        _scatter(patches if is_dual else noise, corners, depth, row_factors, first_row, totals)


@kernel
def _rows(count: int, length: int) -> np.ndarray:
    """Zeros, with a spare row behind them for loads that run over."""
    return np.zeros((count + 1, length), float32)[:count]


@inner_kernel
def _gather(
    volume: np.ndarray, corners: np.ndarray, depth: int, size: int, mean: np.ndarray, patches: np.ndarray
) -> None:
    _, planes, height, width = volume.shape
    for m in range(len(corners)):
        z, y, x = corners[m, 0], corners[m, 1], corners[m, 2]
        start = m * patches.shape[1]
        for c in range(len(volume)):
            for k in range(depth):
                at = ((c * planes + z + k) * height + y) * width + x
                for i in range(size):
                    # A whole vector where it stays within the patch and the row. The next row overwrites its surplus.
                    if (size - i) * size >= LANES and x + LANES <= width:
                        store(patches, start, load(volume, at + i * width))
                    else:
                        for j in range(size):
                            patches[m, uintp(start + j - m * len(mean))] = volume[
                                c, uintp(z + k), uintp(y + i), uintp(x + j)
                            ]
                    start += size
    share = splat(mean, float32(1 / len(corners)))
    for j in range(0, len(mean), LANES):
        total = splat(mean, float32(0))
        for m in range(len(corners)):
            total = fma(share, load(patches, m * len(mean) + j), total)
        store(mean, j, total)


@inner_kernel
def _standardise(patches: np.ndarray, count: int, mean: np.ndarray, factors: np.ndarray) -> None:
    minus_one = splat(mean, float32(-1))
    for j in range(0, len(mean), LANES):
        centre, factor = load(mean, j), load(factors, j)
        for at in range(j, count * len(mean), len(mean)):
            store(patches, at, multiply(factor, fma(minus_one, centre, load(patches, at))))


@inner_kernel
def _scatter(
    noise: np.ndarray, corners: np.ndarray, depth: int, row_factors: np.ndarray, first_row: int, totals: np.ndarray
) -> None:
    """A whole vector is added for each row, so `noise` and the rows of `totals` must have one to spare."""
    size, channels = row_factors.shape[1], len(totals) - 1
    _, planes, height, width = totals.shape
    one = splat(noise, float32(1))
    for m in range(len(corners)):
        z, y, x = corners[m, 0], corners[m, 1] - first_row, corners[m, 2]
        for c in range(channels + 1):
            for k in range(depth):
                at = ((c * planes + z + k) * height + y) * width + x
                first = min(c * depth + k, channels * depth) * size
                for i in range(size):
                    values = load(noise, m * noise.shape[1] + (first + i) * size) if c < channels else one
                    factors = load(row_factors, (first + i) * LANES)
                    store(totals, at + i * width, fma(factors, values, load(totals, at + i * width)))


@inner_kernel
def _add_noise(matrix: np.ndarray, scale: float32, covariance: np.ndarray) -> None:
    """matrix ← scale · matrix + covariance, kept fit to invert."""
    least = float32(max(_LEAST_RIDGE * float(scale) * trace(matrix) - _WEAKEST_NOISE, 0.0))
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            matrix[i, j] = scale * matrix[i, j] + covariance[i, j]
        matrix[i, i] += least


@inner_kernel
def _sharpen(result: np.ndarray, square: np.ndarray, cube: np.ndarray, is_symmetric: bool) -> None:
    """A ← 3A² − 2A³, with `square` and `cube` as working space."""
    if is_symmetric:
        symmetric_product(result, result, square)
        symmetric_product(square, result, cube)
    else:
        product(result, result, square)
        product(square, result, cube)
    for i in range(len(result)):
        for j in range(len(result)):
            value = float32(3) * square[i, j] - float32(2) * cube[i, j]
            # Powers of smaller values would be subnormal, which processors multiply very slowly.
            result[i, j] = value if abs(value) > float32(1e-10) else float32(0)
