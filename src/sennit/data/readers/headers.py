"""Finding the header among the first records of a table in text, below any title."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sennit.data.numbers import DECIMAL_COMMA, PLAIN, is_number

GAPS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
"""In lower case, what stands for a number that is not there."""
MISSING = GAPS | {"inf", "+inf", "-inf", "infinity", "-infinity"}
"""All that is no finite number, and yet no sign of a column of text."""
# Fewer numbers than this are too often in order by chance.
_FEWEST_IN_ORDER = 6


class Layout(NamedTuple):
    """`names` is None if there is no header. The data begins at the record `start`."""

    names: list[str] | None
    width: int
    start: int


def find_layout(records: Sequence[list[str]]) -> Layout:
    """From records that are not blank, with no spaces around their cells."""
    [(width, _)] = collections.Counter(map(len, reversed(records))).most_common(1)
    full = [record for record in records if len(record) == width]
    numeric = [place for place, cells in enumerate(zip(*full)) if _is_mostly_numbers(cells)]
    top = _end_of_notes(records, numeric)
    below_notes = range(top, len(records))
    first = next((at for at in below_notes if _is_mostly_numbers(_cells(records[at], numeric))), len(records))
    # A title has fewer cells than the header. Any record between that and the numbers is taken for data, and refused.
    fullest = max(range(top, first), key=lambda at: _filled(records[at]), default=None)
    if fullest is not None and 2 * _filled(records[fullest]) > len(numeric):
        header = fullest
    elif first < len(records) and _names_by_number(records[first], records[first + 1 :], numeric):
        header = first
    else:
        return Layout(None, width, first)
    return Layout(list(map(_name, records[header])), len(records[header]), header + 1)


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


def _names_by_number(record: list[str], below: Sequence[list[str]], numeric: list[int]) -> bool:
    """Whether a record of numbers is a header: pandas's 0, 1, 2, or years, or wavelengths."""
    cells = [cell for cell in _cells(record, numeric) if cell]
    if any(not is_number(cell) and cell.lower() not in MISSING for cell in cells):
        return True
    rows_below = [_cells(other, numeric) for other in below]
    if _counts(cells) and (len(cells) > 2 or cells[0] == "0") and not any(map(_counts, rows_below)):
        return True
    return len(cells) >= _FEWEST_IN_ORDER and _is_ordered(cells) and not any(map(_is_ordered, rows_below))


def _counts(cells: list[str]) -> bool:
    """Whether these are whole numbers that go up in equal steps."""
    if not all(cell.isdecimal() for cell in cells):
        return False
    steps = set(_steps(cells))
    return len(steps) == 1 and min(steps) > 0


def _is_ordered(cells: list[str]) -> bool:
    steps = _steps(cells)
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _steps(cells: list[str]) -> list[float]:
    values = [PLAIN.parse(cell) or DECIMAL_COMMA.parse(cell) or 0.0 for cell in cells]
    return [after - before for before, after in itertools.pairwise(values)]


def _name(cell: str) -> str:
    """Without NumPy's mark of a header, or the apostrophe that keeps a spreadsheet from seeing a formula."""
    if cell.startswith(("'=", "'+", "'-", "'@")):
        return cell[1:]
    return cell.removeprefix("# ")
