"""Finding the header among a table's first rows, below any title and above any row of units."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from sennit.data.tables.numbers import DECIMAL_COMMA, MISSING, PLAIN, is_number, unescaped
from sennit.data.tables.roles import is_heading

# Fewer numbers than this are too often in order by chance.
_FEWEST_IN_ORDER = 6
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[/%°µμ²³^].*|[^\W\d]{1,4}\d?|a\.u\.|(?i:units?|counts|years|days|hours|[ymd.-]{6,})"
)
_FAILED_READING = re.compile(r"[#<>~≤≥].*|\d[^/]*|n[./]?d\.?|[bl][dlo][dlq]|err(or)?|lost|fail(ed)?|x+", re.IGNORECASE)


class Layout(NamedTuple):
    """`names` is None if there is no header. The data begins at the record `start`, which may be below `units`."""

    names: list[str] | None
    width: int
    start: int
    units: int | None = None


def find_layout(records: Sequence[list[str]]) -> Layout:
    """From records that are not blank, with no spaces around their cells."""
    with_numbers = [record for record in records if any(map(is_number, record))] or records
    [(width, _)] = collections.Counter(map(len, reversed(with_numbers))).most_common(1)
    full = [record for record in with_numbers if len(record) == width]
    numeric = [place for place, cells in enumerate(zip(*full)) if _is_mostly_numbers(cells)]
    top = _end_of_notes(records, numeric)
    below_notes = range(top, len(records))
    first = next((at for at in below_notes if _is_mostly_numbers(_cells(records[at], numeric))), len(records))
    # A title, a row of groups and a row of units have fewer different cells than the header.
    fullest = max(range(top, first), key=lambda at: _fullness(records[at]), default=None)
    # An index has an empty name.
    if fullest is not None and 2 * _filled(records[fullest]) + (not records[fullest][0]) > len(numeric):
        header = fullest
    elif first < len(records) and _names_by_number(records[first], records[first + 1 :], numeric):
        header = first
    else:
        return Layout(None, width, first)
    names = _names(records[header], records[header - 1] if header > top else [])
    # Any other record between the header and the numbers is taken for data, and refused.
    if header + 2 < len(records) and _is_units(records[header + 1], records[header], numeric):
        return Layout(names, len(names), header + 2, header + 1)
    return Layout(names, len(names), header + 1)


def _end_of_notes(records: Sequence[list[str]], numeric: list[int]) -> int:
    """Where the header may begin. An instrument writes notes such as `Gain,2.5` above it, which look like data."""
    end = 0
    for at, record in enumerate(records):
        cells = _cells(record, numeric)
        present = [cell for cell in cells if cell.lower() not in MISSING]
        numbers = sum(map(is_number, present))
        if numbers == len(present) and 2 * numbers > len(cells):  # The data has begun.
            break
        if numbers:
            end = at + 1
        elif end and len(present) == len(cells) and record not in records[:at]:
            return end
    return 0


def _cells(record: list[str], places: list[int]) -> list[str]:
    return [record[place] if place < len(record) else "" for place in places]


def _filled(record: list[str]) -> int:
    return sum(map(bool, record))


def _is_mostly_numbers(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if cell.lower() not in MISSING]
    return bool(present) and 2 * sum(map(is_number, present)) >= len(present)


def _fullness(record: list[str]) -> tuple[int, bool]:
    has_hole = any(before and not after for before, after in itertools.pairwise(record))
    return len(set(record) - {""}), not has_hole


def _is_units(record: list[str], header: list[str], numeric: list[int]) -> bool:
    """Whether a record gives units, and is not a sample whose readings failed."""
    words = {
        at: cell for at, cell in enumerate(record) if cell.lower() not in MISSING and [cell] != header[at : at + 1]
    }
    over_numbers = {words[at] for at in numeric if at in words}
    if not over_numbers:  # A dash stands for no unit.
        return set(record) <= {"", "-", "–"} and len(record) > 1
    if any(is_number(cell) or _FAILED_READING.fullmatch(cell) for cell in over_numbers):
        return False
    return len(over_numbers) > 1 or all(map(_UNIT.fullmatch, words.values()))


def _names_by_number(record: list[str], below: Sequence[list[str]], numeric: list[int]) -> bool:
    """Whether a record of numbers is a header: pandas's 0, 1, 2, or years, or wavelengths."""
    cells = [cell for cell in _cells(record, numeric) if cell]
    if any(not is_number(cell) and cell.lower() not in MISSING for cell in cells):
        return True
    words = {at: cell for at, cell in enumerate(record) if cell.lower() not in MISSING and not is_number(cell)}
    columns = [(word, [other[at] for other in below if at < len(other)]) for at, word in words.items()]
    if any(word not in text and (is_heading(word) or _stands_out(word, text, cells)) for word, text in columns):
        return True
    rows_below = [_cells(other, numeric) for other in below]
    if _counts(cells) and (len(cells) > 2 or cells[0] == "0") and not any(map(_counts, rows_below)):
        return True
    if len(cells) < 3 or not _is_ordered(cells):
        return False
    are_whole = [all(map(str.isdecimal, row)) for row in [cells, *rows_below]]
    if are_whole[0] and len(below) > 2 and sum(are_whole) == 1 and min(map(int, cells)) >= 100:
        return True
    if len(below) > 2 and all(map(_is_far_from, _cells(record, numeric), zip(*rows_below))):
        return True
    return len(cells) >= _FEWEST_IN_ORDER and not any(map(_is_ordered, rows_below))


def _stands_out(word: str, text: list[str], cells: list[str]) -> bool:
    """Whether `cells` are in order, beside a word with no digits over `text` that all has some, such as S1 and S2."""
    has_digits = [any(map(str.isdigit, cell)) for cell in [word, *text]]
    return min(len(text), len(cells)) > 2 and _is_ordered(cells) and not has_digits[0] and all(has_digits[1:])


def _counts(cells: list[str]) -> bool:
    """Whether these are whole numbers that go up in equal steps."""
    if not all(cell.isdecimal() for cell in cells):
        return False
    steps = set(_steps(cells))
    return len(steps) == 1 and min(steps) > 0


def _is_ordered(cells: list[str]) -> bool:
    steps = _steps(cells)
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _is_far_from(cell: str, column: Sequence[str]) -> bool:
    values = [_value(other) for other in column if is_number(other)] or [0.0]
    least, most = min(values), max(values)
    return not least - 2 * (most - least) <= _value(cell) <= most + 2 * (most - least)


def _steps(cells: list[str]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(map(_value, cells))]


def _value(cell: str) -> float:
    return PLAIN.parse(cell) or DECIMAL_COMMA.parse(cell) or 0.0


def _names(header: list[str], above: list[str]) -> list[str]:
    """A name in a cell that spans two rows is saved in the upper one. NumPy marks its header with `#`."""
    if _filled(above) > 1 and not any(map(is_number, above)):
        header = [name or upper for name, upper in zip(header, above + [""] * len(header))]
    return [unescaped(name.removeprefix("# ")) for name in header]
