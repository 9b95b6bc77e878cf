"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from sennit.data.errors import DataError

_SPACES = " \u00a0\u202f'’"
_EXPONENT = r"(?:[eE][+-]?\d+)?"


class Notation(NamedTuple):
    """A decimal mark, and the marks that may stand between thousands."""

    pattern: re.Pattern[str]
    to_python: dict[int, int | None]

    def parse(self, cell: str) -> float | None:
        """The number in a cell that has no spaces around it, if it is one."""
        return float(cell.translate(self.to_python)) if self.pattern.fullmatch(cell) else None


def _notation(decimal: str, thousands: str) -> Notation:
    mark = re.escape(decimal)
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+"
    unsigned = rf"(?:{grouped}|\d+)(?:{mark}\d+)?|\d+\.(?!\d)|{mark}\d+"
    return Notation(re.compile(rf"[+\-−]?(?:{unsigned}){_EXPONENT}"), str.maketrans(f"{decimal}−", ".-", thousands))


PLAIN = _notation(".", _SPACES)
DECIMAL_POINT = _notation(".", "," + _SPACES)
DECIMAL_COMMA = _notation(",", "." + _SPACES)


def is_number(cell: str) -> bool:
    """In any notation."""
    return bool(DECIMAL_POINT.pattern.fullmatch(cell) or DECIMAL_COMMA.pattern.fullmatch(cell))


def notation_of(name: object, cells: Iterable[str], *, doubt_points: bool = False) -> Notation:
    """The notation that most of the cells which fit only one are in.

    Nothing is guessed from `1,234` alone, nor with `doubt_points` from `1.234`.
    """
    points = commas = 0
    doubtful = doubtful_point = None
    for cell in cells:
        as_point, as_comma = DECIMAL_POINT.parse(cell), DECIMAL_COMMA.parse(cell)
        points += as_point is not None and as_comma is None
        commas += as_comma is not None and as_point is None
        if as_point is not None and as_comma is not None:
            if "," in cell:
                doubtful = cell
            elif as_point != as_comma:
                doubtful_point = cell
    if commas > points:
        return DECIMAL_COMMA
    if points:
        return DECIMAL_POINT
    if doubtful:
        raise DataError(
            f"{name} holds {doubtful!r}, whose comma may mark decimals or thousands. Save it with decimal points, "
            "and no marks between thousands."
        )
    if doubtful_point and doubt_points:
        raise DataError(
            f"{name} holds {doubtful_point!r}, whose point may mark decimals or thousands. Save it with no marks "
            "between thousands, or if the points are decimal, with commas between its cells."
        )
    return PLAIN
