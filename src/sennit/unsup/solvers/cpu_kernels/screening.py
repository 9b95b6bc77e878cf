"""The largest scores of each row, found by screening: products in 16-bit whole numbers, and few exact ones.

With x̂ and ŵ rounded, x·w ≤ x̂·ŵ + ‖x − x̂‖ ‖w‖ + ‖x̂‖ ‖w − ŵ‖. The k units with the largest such bounds are scored
exactly. Only a unit whose bound reaches the least of those can displace one, so the result is the float product's.
Bytes would be twice as quick again, but on a trained autoencoder their bound leaves a tenth of the units in the race.
"""

import functools
from typing import NamedTuple

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel_for_nan
from sennit.cpu.simd import aligned_zeros, float_bits, trailing_zeros
from sennit.cpu.threads import borrowed, share_out, share_range
from sennit.unsup.solvers.cpu_kernels.largest import MOST_ROWS, bits_of, find_largest_scores, key_of, select
from sennit.unsup.solvers.cpu_kernels.product_tile import (
    MULTIPLIES_PAIRS,
    ROWS,
    UNITS,
    bound_tile,
    fetch_row,
    marks_above,
)

# A row is scaled to this length, so that no sum of products can leave 32 bits.
_LENGTH, _WIDEST = 32000, 1 << 15
_LEAST_ROWS, _LEAST_WIDTH, _LEAST_UNITS_PER_ENTRY = 64, 64, 32
# A panel that has more contenders than this share of its scores is multiplied in floats after all.
_MOST_CONTENDERS = 1 / 32
# Within this range of magnitudes, no product of two steps or lengths can overflow or underflow.
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-9, 1e12
_LOWEST_KEY = np.iinfo(np.int32).min


class Rounded(NamedTuple):
    """Filters as `bound_tile` takes them."""

    words: np.ndarray
    facts: np.ndarray


def screening_pays(x: np.ndarray, filters: np.ndarray, k: int) -> bool:
    """Whether this processor has such products, and they save more than rounding and exact scores cost."""
    is_large = len(x) >= _LEAST_ROWS and len(filters) >= _LEAST_UNITS_PER_ENTRY * k
    return MULTIPLIES_PAIRS and is_large and _LEAST_WIDTH <= x.shape[1] <= _WIDEST


def screen(x: np.ndarray, filters: np.ndarray, bias: np.ndarray, units: np.ndarray, values: np.ndarray) -> bool:
    """`find_largest_scores` on all cores. False, with nothing written, if the filters cannot be rounded."""
    # An odd number of lines of the cache keeps the filters of a tile from competing for one place in it.
    count, pitch = -(-len(filters) // UNITS) * UNITS, (-(-filters.shape[1] // 32) | 1) * 16

    def screen_part(panels: slice) -> None:
        first, last = panels.start * ROWS, min(panels.stop * ROWS, len(x))
        with borrowed(count * MOST_ROWS) as keys:
            _screen_rows(x, filters, bias, rounded, keys.reshape(-1, count, ROWS), units, values, first, last)

    with borrowed(count * pitch) as words:
        rounded = Rounded(words.reshape(count, pitch), np.zeros((count, 4), np.float32))
        share_range(functools.partial(_round_filters, filters, bias, rounded), len(filters), filters.size)
        if rounded.facts[:, 0].min() < 0:
            return False
        share_out(screen_part, -(-len(x) // ROWS), MOST_ROWS // ROWS)
    return True


@kernel_for_nan
def _round_filters(filters: np.ndarray, bias: np.ndarray, rounded: Rounded, first: int, last: int) -> None:
    """Fill in these units. One that cannot be screened gets a negative step."""
    words, facts = rounded
    for unit in range(first, last):
        step, error, length = _round(filters[unit], words[unit].view(np.int16))
        facts[unit, 0] = step if np.isfinite(bias[unit]) else -1
        facts[unit, 1], facts[unit, 2], facts[unit, 3] = error, length, bias[unit]


@kernel_for_nan
def _screen_rows(
    x: np.ndarray,
    filters: np.ndarray,
    bias: np.ndarray,
    rounded: Rounded,
    keys: np.ndarray,
    units: np.ndarray,
    values: np.ndarray,
    first: int,
    last: int,
) -> None:
    count, words, n_code = MOST_ROWS // ROWS, -(-x.shape[1] // 2), len(filters)
    panels = aligned_zeros(count * words * ROWS, np.int32).reshape(count, words, ROWS)
    of_rows = np.zeros((count, 3, ROWS), np.float32)
    contenders = np.empty(int(_MOST_CONTENDERS * n_code * ROWS) + ROWS, np.int64)
    for start in range(first, last, count * ROWS):
        tops = range(start, min(last, start + count * ROWS), ROWS)
        for panel, top in enumerate(tops):
            _round_panel(x[top : min(last, top + ROWS)], panels[panel], of_rows[panel])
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
def _round_panel(x: np.ndarray, panel: np.ndarray, facts: np.ndarray) -> None:
    words = np.empty(len(panel), np.int32)
    for row in range(len(x)):
        step, error, length = _round(x[row], words.view(np.int16))
        # The second term covers float32's own rounding, of the bound and of the exact score.
        facts[0, row], facts[1, row], facts[2, row] = step, error + 2e-7 * (x.shape[1] + 16) * length, length + error
        for word in range(len(words)):
            panel[word, row] = words[word]


@inner_kernel
def _round(values: np.ndarray, whole: np.ndarray) -> tuple[float, float, float]:
    """Returns the step, and the lengths of the error and of the values.

    The step is negative if the values are too large or too small for the bound to hold.
    """
    bits, square = np.int32(0), np.float32(0)
    for column in range(len(values)):
        bits = max(bits, np.int32(float_bits(values[column]) & 0x7FFFFFFF))
    if bits and not float_bits(np.float32(_SMALLEST_PEAK)) < bits < float_bits(np.float32(_LARGEST_PEAK)):
        return -1.0, 0.0, 0.0
    for column in range(len(values)):
        square += values[column] * values[column]
    step = np.float32(np.sqrt(square) / _LENGTH)
    inverse, error = np.float32(1 / step if step else 0), np.float32(0)
    for column in range(len(values)):
        number = np.rint(values[column] * inverse)
        miss = values[column] - number * step
        whole[column], error = np.int32(number), error + miss * miss
    for column in range(len(values), len(whole)):
        whole[column] = 0
    return float(step), 1.001 * np.sqrt(error), 1.001 * np.sqrt(square)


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
