"""The largest scores of each row. Among equals the lowest index wins, and NaN counts as largest.

Floats are compared by keys: integers that sort as they do.
"""

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel, kernel_for_nan
from sennit.cpu.simd import aligned_zeros, copy, trailing_zeros
from sennit.unsup.solvers.cpu_kernels.product_tile import ROWS, UNITS, marks_above, multiply_tile

# A block of rows stays in the second-level cache while all the filters pass by.
BLOCK_VALUES = 1 << 17
MOST_ROWS = 128
# A row's first bound comes from the peaks of this many groups for each entry that is wanted.
_GROUPS_PER_ENTRY = 4


@kernel_for_nan
def find_largest(scores: np.ndarray, offsets: np.ndarray, places: np.ndarray, first: int, last: int) -> None:
    """Write where the largest of `scores[row] + offsets` lie into `places[row]`, in no order.

    An empty `offsets` stands for zeros.
    """
    width, count = scores.shape[1], places.shape[1]
    groups = min(width, 2 * _GROUPS_PER_ENTRY * count)
    shifted = np.empty(width if len(offsets) else 0, np.float32)
    peaks = np.empty(groups, np.int32)
    found, found_keys = np.empty(width, np.int32), np.empty(width, np.int32)
    for row in range(first, last):
        bits = scores[row].view(np.int32)
        if len(offsets):
            for place in range(width):
                shifted[place] = scores[row, place] + offsets[place]
            bits = shifted.view(np.int32)
        peaks[:] = np.iinfo(np.int32).min
        for start in range(0, width, groups):
            _raise_peaks_to_floats(peaks, bits[start : start + groups])
        # At least `count` entries reach this bound, and only groups whose peak does can hold them.
        bound = _kth_largest(peaks, count)
        chosen = np.flatnonzero(peaks >= bound)
        total = 0
        # The places are found in rising order, so that `_thin` keeps the first of equals.
        for start in range(0, width, groups):
            for group in chosen:
                place = start + int(group)
                if place < width:
                    found[total], found_keys[total] = place, key_of(bits[place])
                    total += found_keys[total] >= bound
        _thin(found_keys[:total], found, count)
        copy(found[:count], places[row])


@inner_kernel
def _raise_peaks_to_floats(peaks: np.ndarray, bits: np.ndarray) -> None:
    for index in range(len(bits)):
        peaks[index] = max(peaks[index], key_of(bits[index]))


@inner_kernel
def key_of(bits: np.int32) -> np.int32:
    """Inverting a negative float's bits is its own inverse."""
    return np.int32(0x7FFFFFFF) if np.int32(bits & 0x7FFFFFFF) > np.int32(0x7F800000) else bits_of(bits)


@kernel_for_nan
def find_largest_scores(
    x: np.ndarray, filters: np.ndarray, bias: np.ndarray, units: np.ndarray, values: np.ndarray, first: int, last: int
) -> None:
    """Write the largest of each row of `x @ filters.T + bias`, and their units, in no order. Few scores are stored."""
    panels = max(1, min(MOST_ROWS, BLOCK_VALUES // x.shape[1]) // ROWS)
    keys = np.empty((panels, len(filters) + UNITS, ROWS), np.int32)
    for start in range(first, last, panels * ROWS):
        stop = min(last, start + panels * ROWS)
        _multiply(_transposed(x[start:stop]), filters, bias, keys)
        for panel, top in enumerate(range(start, stop, ROWS)):
            bottom = min(stop, top + ROWS)
            select(keys[panel, : len(filters)], units[top:bottom], values[top:bottom].view(np.int32))


@kernel_for_nan
def _multiply(panels: np.ndarray, filters: np.ndarray, bias: np.ndarray, keys: np.ndarray) -> None:
    n_code, width = filters.shape
    # The padding keeps filters whose width is a power of two from sharing the same lines of the cache.
    tile, offsets = np.zeros((UNITS, width + 16), np.float32), np.zeros(UNITS, np.float32)
    stride = -(-4 * UNITS // len(panels))
    for first in range(0, n_code, UNITS):
        for unit in range(min(UNITS, n_code - first)):
            copy(filters[first + unit], tile[unit])
            offsets[unit] = bias[first + unit]
        next_tile = np.intp(filters.ctypes.data) + 4 * width * (first + UNITS)
        for panel in range(len(panels)):
            multiply_tile(panels[panel], tile, offsets, keys[panel, first], next_tile + panel * width * stride, stride)


@kernel
def select(keys: np.ndarray, units: np.ndarray, value_bits: np.ndarray) -> None:
    """Each row collects the keys above its bound. If it comes to have twice as many as it needs, the bound rises."""
    rows, k = units.shape
    room = 2 * k + 16
    found, places = np.empty((rows, room), np.int32), np.empty((rows, room), np.int32)
    counts, bounds = np.zeros(rows, np.int32), _first_bounds(keys, k)
    for unit in range(len(keys)):
        marks = marks_above(keys, unit, bounds) & ((1 << rows) - 1)
        while marks:
            row: int = trailing_zeros(marks)
            marks &= marks - 1
            found[row, counts[row]], places[row, counts[row]] = keys[unit, row], unit
            counts[row] += 1
            if counts[row] == room:
                counts[row], bounds[row] = _thin(found[row], places[row], k)
    for row in range(rows):
        _thin(found[row, : counts[row]], places[row], k)
        for entry in range(k):
            units[row, entry], value_bits[row, entry] = places[row, entry], bits_of(found[row, entry])


@kernel
def _first_bounds(keys: np.ndarray, k: int) -> np.ndarray:
    """For each row, a key that at least `k` of its own are above, and seldom many more."""
    groups = min(len(keys), _GROUPS_PER_ENTRY * k)
    peaks = keys[:groups].copy()
    for start in range(groups, len(keys), groups):
        _raise_peaks(peaks.ravel(), keys[start : start + groups].ravel())
    by_row, bounds = np.ascontiguousarray(peaks.T), np.empty(ROWS, np.int32)
    for row in range(ROWS):
        bounds[row] = _kth_largest(by_row[row], k) - 1
    return bounds


@inner_kernel
def _raise_peaks(peaks: np.ndarray, keys: np.ndarray) -> None:
    for index in range(len(keys)):
        peaks[index] = max(peaks[index], keys[index])


@kernel_for_nan
def _transposed(x: np.ndarray) -> np.ndarray:
    """The rows as panels `(count, width, ROWS)`, which start on a line of the cache."""
    count, width = -(-len(x) // ROWS), x.shape[1]
    panels = aligned_zeros(count * width * ROWS, np.float32).reshape(count, width, ROWS)
    for row in range(len(x)):
        for column in range(width):
            panels[row // ROWS, column, row % ROWS] = x[row, column]
    return panels


@inner_kernel
def bits_of(key: np.int32) -> np.int32:
    """The bits of the float that a key stands for."""
    return np.int32(key ^ ((key >> 31) & 0x7FFFFFFF))


@inner_kernel
def _thin(keys: np.ndarray, places: np.ndarray, k: int) -> tuple[int, np.int32]:
    """Move the `k` largest to the front. Returns `k`, and a bound that they all reach."""
    bound = _kth_largest(keys, k)
    room_for_equals = k - _count_above(keys, bound)
    kept = 0
    for index in range(len(keys)):
        key = keys[index]
        keys[kept], places[kept] = key, places[index]
        is_equal_that_fits = (key == bound) & (room_for_equals > 0)
        room_for_equals -= is_equal_that_fits
        kept += (key > bound) | is_equal_that_fits
    return kept, bound


@inner_kernel
def _kth_largest(keys: np.ndarray, k: int) -> np.int32:
    """That key, or any bound between it and the next one down. Bisection has no branch for each key to mispredict."""
    low, high = keys[0], keys[0]
    for index in range(len(keys)):
        low, high = min(low, keys[index]), max(high, keys[index])
    least, most = np.int64(low), np.int64(high)
    while least < most:
        middle = (least + most + 1) >> 1
        reaching = _count_above(keys, np.int32(middle - 1))
        if reaching == k:
            return np.int32(middle)
        least, most = (middle, most) if reaching > k else (least, middle - 1)
    return np.int32(least)


@inner_kernel
def _count_above(keys: np.ndarray, bound: np.int32) -> int:
    count = 0
    for index in range(len(keys)):
        count += keys[index] > bound
    return count
