"""From a reader's records to a `Table`, in the same way for every format."""

import collections
import decimal
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sennit.data.errors import DataError
from sennit.data.stored import unpacked
from sennit.data.tables.headers import find_layout
from sennit.data.tables.numbers import (
    DECIMAL_COMMA,
    DECIMAL_POINT,
    GAPS,
    MISSING,
    PLAIN,
    Notation,
    is_number,
    notation_of,
)
from sennit.data.tables.records import Cell, Column, Record, Records, Table, as_text, is_blank
from sennit.data.tables.roles import role_of
from sennit.data.tables.summaries import MOST_SUMMARY_ROWS, Moments, count_samples, group_summaries, statistic_in

_RECORDS_FOR_LAYOUT = 200
_CELLS_AT_ONCE = 1 << 14
_FEWEST_DAYS = 3
_NUMBERS = (int, float, decimal.Decimal, np.integer, np.floating, np.bool_)
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[^\W\d]{3,9})\1\d{1,4}([ T].*)?")

_log = logging.getLogger("sennit")


def parse_sheet(name: object, records: Records, *, where: str = "line {}", doubt_points: bool = False) -> Table:
    """A table as people lay one out, perhaps with a title, units, blank rows and totals."""
    head = list(itertools.islice((record for record in records() if not is_blank(record.cells)), _RECORDS_FOR_LAYOUT))
    if not head:
        raise DataError(f"{name} is empty.")
    texts = [as_text(record.cells) for record in head]
    layout = find_layout(texts)
    if layout.start == len(head):
        hint = " To train on a model's reading of text, pass `host=`." if str(name).lower().endswith(".txt") else ""
        raise DataError(f"{name} has no rows of numbers.{hint}")
    if layout.names is None:
        _log.warning(f"{name} seems to have no header, so its first row of numbers is data.")
    if layout.units is not None:
        _log.info(f"{name} has units in {where.format(head[layout.units].line)}, which are passed over.")
    first = head[0].number if not layout.start else head[layout.start - 1].number + 1
    used = {place for cells in texts[max(0, layout.start - 1) :] for place, cell in enumerate(cells) if cell}
    is_double_spaced = len(head) > 3 and all(b.number - a.number == 2 for a, b in itertools.pairwise(head))
    is_one_column = len(used) == 1 and not is_double_spaced

    def body() -> Iterator[Record]:
        below = (record for record in records() if record.number >= first)
        # pandas writes a lone empty cell as "", which tells it from a blank line.
        rows = (row for row in below if not is_blank(row.cells) or (is_one_column and row.cells == [""]))
        return (_of_width(name, row, layout.width, where) for row in (_with_blanks(rows) if is_one_column else rows))

    notation = _notation(name, head[layout.start :], doubt_points)
    if doubt_points and notation is PLAIN and len(head) == _RECORDS_FOR_LAYOUT:
        # The first rows hold only whole numbers. Further down, 1.234 may be a thousand and more.
        cells = (cell.strip() for record in body() for cell in record.cells if "." in cell or "," in cell)
        marked = filter(is_number, cells)
        # A doubtful comma is left to be refused in its own column.
        telling = (cell for cell in marked if "," not in cell or DECIMAL_POINT.parse(cell) is None)
        notation = notation_of(name, itertools.islice(telling, _RECORDS_FOR_LAYOUT), doubt_points=True)
    return _parse(name, body, layout.names, layout.width, notation, first, where)


def parse_columns(name: object, names: Sequence[str], records: Records, text: Iterable[int] = ()) -> Table:
    """A table that is known to be a header and then rows. The columns at the places `text` are never numbers."""
    never = set(text)
    head = [
        record._replace(cells=[cell for place, cell in enumerate(record.cells) if place not in never])
        for record in itertools.islice(records(), _RECORDS_FOR_LAYOUT)
    ]
    if not head or not names:
        raise DataError(f"{name} is empty.")
    table = _parse(name, records, names, len(names), _notation(name, head, False), 0, "row {} (counting from 0)")
    for column in (table.columns[place] for place in never):
        if column.first_number is not None:
            column.role, column.first_number = "text", None
    return table


def _notation(name: object, head: Sequence[Record], doubt_points: bool) -> Notation:
    cells = (cell.strip() for record in head for cell in record.cells if isinstance(cell, str))
    return notation_of(name, cells, doubt_points=doubt_points)


def _with_blanks(records: Iterable[Record]) -> Iterator[Record]:
    """In a single column, a blank row between values is an empty cell."""
    before = None
    for record in records:
        for back in range(record.number - before - 1 if before is not None else 0, 0, -1):
            yield Record(record.number - back, record.line - back, [])
        yield record
        before = record.number


def _of_width(name: object, record: Record, width: int, where: str) -> Record:
    if len(record.cells) == width:
        return record
    if not is_blank(record.cells[width:]):
        raise DataError(
            f"{name} has {len(record.cells)} cells in {where.format(record.line)}, but {width} columns. Does the "
            "header lack a name, or a cell with a separator in it lack its quotes?"
        )
    return record._replace(cells=[*record.cells[:width], *[""] * (width - len(record.cells))])


def _parse(
    name: object, body: Records, names: Sequence[str] | None, width: int, notation: Notation, first: int, where: str
) -> Table:
    """Parse every row once, into a temporary file from which any row is quick to read."""
    parsers = [_ColumnParser(notation, where) for _ in range(width)]
    moments = Moments(width)
    # Until the file ends, any of the latest rows may turn out to be a summary.
    pending: collections.deque[Record] = collections.deque()
    footer: list[Record] = []

    def parsed(records: Sequence[Record]) -> np.ndarray:
        lines = [record.line for record in records]
        columns = zip(*(record.cells for record in records))
        return np.stack([parser.parse(cells, lines) for parser, cells in zip(parsers, columns)], axis=1)

    def blocks() -> Iterator[np.ndarray]:
        size = max(256, _CELLS_AT_ONCE // width)
        for record in body():
            pending.append(record)
            if len(pending) > size + MOST_SUMMARY_ROWS:
                moments.add(block := parsed([pending.popleft() for _ in range(size)]))
                yield block
        if len(pending) > MOST_SUMMARY_ROWS + 1:
            moments.add(block := parsed([pending.popleft() for _ in range(len(pending) - MOST_SUMMARY_ROWS - 1)]))
            yield block
        filled = [record for record in pending if not is_blank(record.cells)]
        values = np.array([_values(record.cells, notation) for record in filled])
        if (count := count_samples(filled, values, moments)) < len(filled):
            footer.extend(filled[count:])
            while pending[-1].number > filled[count - 1].number:
                pending.pop()
        yield parsed(pending)

    values = unpacked(blocks(), (width,), Table.dtype)
    count = values.shape[0]
    if summaries := group_summaries(values, {row: label for p in parsers for row, label in p.statistics.items()}):
        line = next(itertools.islice(body(), min(summaries), None)).line
        _log.warning(
            f"{name} has subtotals or statistics of groups in {len(summaries):,} of its rows, which are left out. The "
            f"first is {where.format(line)}."
        )

        def samples() -> Iterator[Record]:
            return (record for row, record in enumerate(body()) if row not in summaries)

        return _parse(name, samples, names, width, notation, first, where)
    if footer:
        _log.warning(
            f"From {where.format(footer[0].line)} on, {name} holds totals, statistics or notes, which are left out."
        )
    leading = next((place for place, parser in enumerate(parsers) if parser.numbers or parser.words), 0)
    columns = [parser.column(names[at] if names else None, at, at == leading) for at, parser in enumerate(parsers)]
    skips_rows = pending[-1].number - first >= count
    return Table(
        values, columns, names is not None, notation, lambda: itertools.islice(body(), count), first, skips_rows
    )


def _values(cells: Sequence[Cell], notation: Notation) -> np.ndarray:
    """NaN for a cell that is no number."""
    kinds = set(map(type, cells))
    try:
        if all(issubclass(kind, _NUMBERS) and kind is not np.timedelta64 for kind in kinds):
            return np.fromiter(map(float, cells), float, len(cells))
        # Python would read the label 12_34 as 1234.
        if kinds == {str} and notation is not DECIMAL_COMMA and "_" not in "".join(cells):
            return np.fromiter(map(float, [cell or "nan" for cell in cells]), float, len(cells))
    except ValueError:
        pass
    return np.array(
        [cell if isinstance(cell, _NUMBERS) else notation.parse(str(cell).strip()) for cell in cells], float
    )


def _are_days(values: np.ndarray) -> bool:
    """Whether whole numbers are all like 20240131."""
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    return bool(((year >= 1900) & (year < 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())


class _ColumnParser:
    """Parses one column a block at a time, and remembers what it met."""

    def __init__(self, notation: Notation, where: str) -> None:
        self._notation = notation
        self._where = where
        self._column = Column("")
        self._is_whole = self._is_rising = self._is_days = True
        self._first, self._last = np.nan, -np.inf
        self._rows = self.numbers = self.words = 0
        self.statistics: dict[int, str] = {}
        """The rows in which it names one."""

    def parse(self, cells: Sequence[Cell], lines: Sequence[int]) -> np.ndarray:
        values = _values(cells, self._notation)
        is_known = np.isfinite(values)
        for place in np.flatnonzero(~is_known).tolist():
            self._note(str(cells[place]).strip(), lines[place], self._rows + place)
        if len(known := values[is_known]):
            if not self.numbers:
                self._column.first_number, self._first = cells[is_known.argmax()], known[0]
            self._is_whole = self._is_whole and bool((known == known.round()).all())
            self._is_rising = self._is_rising and known[0] > self._last and bool((known[1:] > known[:-1]).all())
            self._is_days = self._is_days and self._is_whole and _are_days(known)
            self._last = known[-1]
        self._rows += len(values)
        self.numbers += len(known)
        return values

    def _note(self, cell: str, line: int, row: int) -> None:
        column, lower = self._column, cell.lower()
        if lower not in MISSING:
            self.words += 1
            column.first_word = column.first_word or cell
            if statistic := statistic_in(lower):
                self.statistics[row] = statistic
        kind = "gap" if lower in GAPS else "fault"
        if getattr(column, kind) is None:
            setattr(column, kind, f"{repr(cell[:40]) if cell else 'an empty cell'} in {self._where.format(line)}")

    def column(self, name: str | None, place: int, is_leading: bool) -> Column:
        """All that was found. Without a name, it goes by its place."""
        column = self._column
        column.name = str(place) if name is None else name
        if self.words > self.numbers:
            column.role = "dates" if _DATE.fullmatch(column.first_word) else "text"
        elif not self.numbers:
            column.role = "empty"
        elif self._is_days and self.numbers >= _FEWEST_DAYS:
            column.role = "dates"
        else:
            is_rising = self._is_rising and self.numbers + self.words == self._rows
            counts = is_leading and is_rising and self._first in (0, 1) and self._last - self._first == self._rows - 1
            column.role = role_of(name, is_whole=self._is_whole, is_rising=is_rising, counted_rows=counts * self._rows)
        return column
