"""The largest scores of each row, found by screening: products in small whole numbers, and few exact ones.

With x̂ and ŵ rounded, x·w ≤ x̂·ŵ + ‖x − x̂‖ ‖w‖ + ‖x̂‖ ‖w − ŵ‖. The k units with the largest such bounds are scored
exactly. Only a unit whose bound reaches the least of those can displace one, so the result is the float product's.
"""

from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel_for_nan
from sennit.cpu.simd import float_bits, trailing_zeros
from sennit.unsup.solvers.cpu_kernels.largest import MOST_ROWS, bits_of, find_largest_scores, key_of, select
from sennit.unsup.solvers.cpu_kernels.product_tile import PACKING, ROWS, UNITS, bound_tile, fetch_row, marks_above

_WHOLE = np.int8 if PACKING == 4 else np.int16
# Bytes fill their range. Pairs are scaled by their length, so that no sum of products can leave 32 bits.
_LARGEST, _WIDEST = 127 if PACKING == 4 else 32000, 1 << 15
_LEAST_ROWS, _LEAST_WIDTH, _LEAST_UNITS_PER_ENTRY = 64, 64, 32
# A panel that has more contenders than this share of its scores is multiplied in floats after all.
_MOST_CONTENDERS = 1 / 10
_ROWS_TO_BALANCE = 128
# Within this range of magnitudes, no product of two steps or lengths can overflow or underflow.
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-12, 1e12
_LOWEST_KEY = np.iinfo(np.int32).min


class Rounded(NamedTuple):
    """Filters as `bound_tile` takes them. Each column was multiplied by its `balance`, and a row's is divided by it."""

    balance: np.ndarray
    words: np.ndarray
    facts: np.ndarray


def screening_pays(x: np.ndarray, filters: np.ndarray, k: int) -> bool:
    """Whether this processor has such products, and they save more than rounding and exact scores cost."""
    is_large = len(x) >= _LEAST_ROWS and len(filters) >= _LEAST_UNITS_PER_ENTRY * k
    return bool(PACKING) and is_large and _LEAST_WIDTH <= x.shape[1] <= _WIDEST


def room_for(x: np.ndarray, filters: np.ndarray) -> Rounded:
    """For `round_filters` to fill. A transformer's rows have a few huge columns, which would set every row's step."""
    with np.errstate(all="ignore"):
        sizes = [np.abs(side[:: -(-len(side) // _ROWS_TO_BALANCE)]).mean(0) for side in (x, filters)]
        ratios = (sizes[0] / sizes[0].mean() + 0.1) / (sizes[1] / sizes[1].mean() + 0.1)
        balance = np.nan_to_num(np.sqrt(ratios), nan=1, posinf=1).astype(np.float32)
    # An odd number of lines of the cache keeps the filters of a tile from competing for one place in it.
    count, pitch = -(-len(filters) // UNITS) * UNITS, (-(-x.shape[1] // (16 * PACKING)) | 1) * 16
    return Rounded(balance, np.empty((count, pitch), np.int32), np.zeros((count, 5), np.float32))


@kernel_for_nan
def round_filters(filters: np.ndarray, bias: np.ndarray, rounded: Rounded, first: int, last: int) -> None:
    """Fill in these units. One that cannot be screened gets a negative step."""
    balance, words, facts = rounded
    for unit in range(first, last):
        step, error, length, total = _round(filters[unit], balance, words[unit].view(_WHOLE))
        facts[unit, 0] = step if np.isfinite(bias[unit]) else -1
        facts[unit, 1], facts[unit, 2], facts[unit, 3] = error, length, bias[unit]
        facts[unit].view(np.int32)[4] = 128 * total if PACKING == 4 else 0


@kernel_for_nan
def screen_scores(
    x: np.ndarray,
    filters: np.ndarray,
    bias: np.ndarray,
    rounded: Rounded,
    units: np.ndarray,
    values: np.ndarray,
    first: int,
    last: int,
) -> None:
    """`find_largest_scores`, for filters that could all be rounded."""
    count, words, n_code = MOST_ROWS // ROWS, -(-x.shape[1] // PACKING), len(filters)
    memory = np.zeros(count * words * ROWS + 16, np.int32)
    start = -np.intp(memory.ctypes.data) % 64 // 4
    panels = memory[start : start + count * words * ROWS].reshape(count, words, ROWS)
    of_rows, keys = np.zeros((count, 3, ROWS), np.float32), np.empty((count, len(rounded.words), ROWS), np.int32)
    contenders, inverse = np.empty(int(_MOST_CONTENDERS * n_code * ROWS) + ROWS, np.int64), 1 / rounded.balance
    for start in range(first, last, count * ROWS):
        tops = np.arange(start, min(last, start + count * ROWS), ROWS)
        for panel, top in enumerate(tops):
            _round_panel(x[top : min(last, top + ROWS)], inverse, panels[panel], of_rows[panel])
        _bound(panels[: len(tops)], of_rows, rounded.words, rounded.facts, keys)
        for panel, top in enumerate(tops):
            bottom = min(last, top + ROWS)
            own = x[top:bottom], filters, bias, keys[panel, :n_code], units[top:bottom], values[top:bottom]
            if of_rows[panel, 0, : bottom - top].min() < 0 or not _settle(*own, contenders):
                find_largest_scores(x, filters, bias, units, values, top, bottom)


@inner_kernel
def _bound(panels: np.ndarray, of_rows: np.ndarray, words: np.ndarray, facts: np.ndarray, keys: np.ndarray) -> None:
    for unit in range(0, len(words), UNITS):
        for panel in range(len(panels)):
            bound_tile(panels[panel], of_rows[panel], words[unit:], facts[unit], keys[panel, unit])


@kernel_for_nan
def _round_panel(x: np.ndarray, scales: np.ndarray, panel: np.ndarray, facts: np.ndarray) -> None:
    words = np.empty(len(panel), np.int32)
    offsets = np.int32(-0x7F7F7F80 if PACKING == 4 else 0)  # 128 in each byte.
    for row in range(len(x)):
        step, error, length, _ = _round(x[row], scales, words.view(_WHOLE))
        # The second term covers float32's own rounding, of the bound and of the exact score.
        facts[0, row], facts[1, row], facts[2, row] = step, error + 2e-7 * (x.shape[1] + 16) * length, length + error
        for word in range(len(words)):
            panel[word, row] = words[word] ^ offsets


@inner_kernel
def _round(values: np.ndarray, scales: np.ndarray, whole: np.ndarray) -> tuple[float, float, float, int]:
    """Round `values * scales`. Returns the step, the lengths of the error and of the values, and the numbers' sum.

    The step is negative if the values are too large or too small for the bound to hold.
    """
    bits, square = np.int32(0), np.float32(0)
    for column in range(len(values)):
        bits = max(bits, np.int32(float_bits(values[column]) & 0x7FFFFFFF))
    is_sound = bits == 0 or float_bits(np.float32(_SMALLEST_PEAK)) < bits < float_bits(np.float32(_LARGEST_PEAK))
    whole[len(values) :] = 0
    if not is_sound:
        return -1.0, 0.0, 0.0, 0
    bits = np.int32(0)
    for column in range(len(values)):
        value = values[column] * scales[column]
        bits, square = max(bits, np.int32(float_bits(value) & 0x7FFFFFFF)), square + value * value
    step = np.float32((np.int32(bits).view(np.float32) if PACKING == 4 else np.sqrt(square)) / _LARGEST)
    inverse, error, total = np.float32(1 / step if step else 0), np.float32(0), np.int32(0)
    for column in range(len(values)):
        value = values[column] * scales[column]
        number = np.rint(value * inverse)
        miss = value - number * step
        whole[column], error, total = np.int32(number), error + miss * miss, np.int32(total + np.int32(number))
    return step, 1.001 * np.sqrt(error), 1.001 * np.sqrt(square), total


@kernel_for_nan
def _settle(
    x: np.ndarray,
    filters: np.ndarray,
    bias: np.ndarray,
    bounds: np.ndarray,
    units: np.ndarray,
    values: np.ndarray,
    contenders: np.ndarray,
) -> bool:
    """From the keys of a panel's bounds to its largest scores. False if the bounds rule out too few units."""
    rows, k = units.shape
    keys = values.view(np.int32)
    select(bounds, units, keys)
    floors, weakest = np.zeros(ROWS, np.int32), np.zeros(ROWS, np.int64)
    for row in range(rows):
        for entry in range(k):
            fetch_row(
                filters, units[row, entry + 2] if entry + 2 < k else units[min(row + 1, rows - 1), (entry + 2) % k]
            )
            unit = units[row, entry]
            keys[row, entry], bounds[unit, row] = _exact_key(x[row], filters[unit], bias[unit]), _LOWEST_KEY
        weakest[row] = _weakest(keys[row], units[row])
        floors[row] = keys[row, weakest[row]] - 1

    count = 0
    for unit in range(len(bounds)):
        marks = marks_above(bounds, unit, floors) & ((1 << rows) - 1)
        if count + ROWS > len(contenders):
            return False
        while marks:
            contenders[count], count, marks = unit * ROWS + trailing_zeros(marks), count + 1, marks & (marks - 1)
    for place in range(count):
        fetch_row(filters, contenders[min(place + 2, count - 1)] // ROWS)
        unit, row = divmod(contenders[place], ROWS)
        key, entry = _exact_key(x[row], filters[unit], bias[unit]), weakest[row]
        if key > keys[row, entry] or (key == keys[row, entry] and unit < units[row, entry]):
            keys[row, entry], units[row, entry] = key, unit
            weakest[row] = _weakest(keys[row], units[row])
    for row in range(rows):
        for entry in range(k):
            keys[row, entry] = bits_of(keys[row, entry])
    return True


@inner_kernel
def _exact_key(row: np.ndarray, weights: np.ndarray, bias: np.float32) -> np.int32:
    total = np.float32(0)
    for column in range(len(row)):
        total += row[column] * weights[column]
    return _with_bias(total, bias)


@kernel_for_nan
def _with_bias(total: np.float32, bias: np.float32) -> np.int32:
    """The bias is added last, as it is to the bound, so that rounding keeps the two in order."""
    return key_of(float_bits(total + bias))


@inner_kernel
def _weakest(keys: np.ndarray, units: np.ndarray) -> int:
    found = 0
    for entry in range(1, len(keys)):
        if keys[entry] < keys[found] or (keys[entry] == keys[found] and units[entry] > units[found]):
            found = entry
    return found
