"""Numbers, gaps and text as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from sennit.data.errors import DataError

GAPS = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none"}
"""In lower case, what stands for a number that is not there."""
MISSING = GAPS | {"inf", "+inf", "-inf", "infinity", "-infinity"}
"""All that is no finite number, and yet no sign of a column of text."""
TRUTHS = {"false": 0.0, "true": 1.0}

_SPACES = " \u00a0\u202f'’"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_ACCOUNTANTS_MINUS = re.compile(r"\((\d.*)\)|(\d.*)-")
# A spreadsheet takes text that starts so for a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


class Notation(NamedTuple):
    """A decimal mark, and the marks that may stand between thousands."""

    pattern: re.Pattern[str]
    to_python: dict[int, int | None]

    def parse(self, cell: str) -> float | None:
        """The number in a cell that has no spaces around it, if it is one. It may be formatted, as `(3)` or `5%`."""
        if self.pattern.fullmatch(cell):
            return float(cell.translate(self.to_python))
        if cell.lower() in TRUTHS:
            return TRUTHS[cell.lower()]
        digits = _CURRENCY.sub("", cell.replace("．", ".").replace("－", "-").removesuffix("%").rstrip(), count=1)
        if negative := _ACCOUNTANTS_MINUS.fullmatch(digits):
            digits = f"-{negative[1] or negative[2]}"
        if not self.pattern.fullmatch(digits):
            return None
        return float(digits.translate(self.to_python)) / (100 if cell.endswith("%") else 1)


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
    return DECIMAL_POINT.parse(cell) is not None or DECIMAL_COMMA.parse(cell) is not None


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


def escaped(text: str) -> str:
    """Text for a CSV file, which no spreadsheet will take for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescaped(text: str) -> str:
    """The reverse of `escaped`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
