"""CSV and TSV files."""

import contextlib
import csv
import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.data.errors import DataError
from sennit.data.numbers import DECIMAL_COMMA, Notation, is_number, notation_of
from sennit.data.readers.encodings import encoding_of
from sennit.data.readers.headers import GAPS, MISSING, Layout, find_layout
from sennit.data.stored import StoredArray
from sennit.data.tables import EMPTY, Column, Table, cells_on_disk

# The comma is last, so that it loses a tie: it may be a decimal mark.
_SEPARATORS = "\t;|,"
_RECORDS_FOR_SEPARATOR = 50
_RECORDS_FOR_LAYOUT = 200
_CELLS_AT_ONCE = 1 << 14
# A last line that no text holds, and that joins a cell only if a quote is still open.
_END = "\0"


class _Record(NamedTuple):
    line: int
    cells: list[str]
    is_cut_off: bool
    """Whether the file ends inside a quoted cell, which has then swallowed all the lines after it."""


def open_delimited(path: Path) -> Table:
    """Parse the whole file once, into a temporary one."""
    encoding = encoding_of(path)
    separator = _separator(path, encoding)
    head = _head(path, encoding, separator, _RECORDS_FOR_LAYOUT)
    if not head:
        raise DataError(f"{path} is empty.")
    layout = find_layout(head)
    if layout.start == len(head):
        raise DataError(f"{path} has no rows of numbers.")
    # Spreadsheets use semicolons in the countries where a point stands between thousands.
    notation = notation_of(path, itertools.chain.from_iterable(head[layout.start :]), doubt_points=separator == ";")
    parsers = [_ColumnParser(notation) for _ in range(layout.width)]
    with contextlib.closing(_records(path, encoding, separator)) as records:
        rows = itertools.islice(records, layout.start, None)
        values = cells_on_disk(_blocks(path, rows, parsers), layout.width)
    if _ends_with_totals(values, parsers):
        logging.getLogger("sennit").warning(f"The last row of {path} holds the totals of the others, and is left out.")
        values = dataclasses.replace(values, shape=(values.shape[0] - 1, layout.width))
    if layout.names is None:
        logging.getLogger("sennit").warning(f"{path} seems to have no header, so its first row of numbers is data.")
    return Table(values, _columns(layout, parsers, values.shape[0]), has_header=layout.names is not None)


def _records(path: Path, encoding: str, separator: str) -> Generator[_Record, None, None]:
    """Those that are not blank."""
    with path.open(encoding=encoding, newline="") as file:
        reader = csv.reader(itertools.chain(file, [_END]), delimiter=separator, skipinitialspace=True)
        line = 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells != [_END]:
                yield _Record(line, cells, cells[-1].endswith(_END))
            line = reader.line_num + 1


def _head(path: Path, encoding: str, separator: str, count: int) -> list[list[str]]:
    with contextlib.closing(_records(path, encoding, separator)) as records:
        return [[cell.strip() for cell in record.cells] for record in itertools.islice(records, count)]


def _separator(path: Path, encoding: str) -> str:
    """The one that cuts out the most numbers, or else a space."""
    numbers = dict.fromkeys(_SEPARATORS, 0)
    does_cut = dict.fromkeys(_SEPARATORS, False)
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error):  # The wrong one can make a cell of a whole long line.
            head = _head(path, encoding, separator, _RECORDS_FOR_SEPARATOR)
            numbers[separator] = sum(map(is_number, itertools.chain.from_iterable(head)))
            does_cut[separator] = any(len(cells) > 1 and any(map(is_number, cells)) for cells in head)
    best = max(_SEPARATORS, key=lambda separator: (numbers[separator], does_cut[separator]))
    return best if numbers[best] else " "


class _ColumnParser:
    """Parses one column a block at a time, and remembers what it met."""

    def __init__(self, notation: Notation) -> None:
        self._notation = notation
        self.rows = 0
        self.numbers = 0
        self.words = 0
        self.total = 0.0
        self.first_word = ""
        # Each has a row and a description.
        self.first_gap: tuple[int, str] | None = None
        self.first_fault: tuple[int, str] | None = None

    def parse(self, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
        values = self._all_at_once(cells)
        if values is None:
            values = np.array([self._notation.parse(cell.strip()) for cell in cells], float)
        is_known = np.isfinite(values)
        for place in np.flatnonzero(~is_known).tolist():
            self._note_fault(cells[place].strip(), self.rows + place, lines[place])
        self.rows += len(values)
        self.numbers += is_known.sum()
        self.total += values[is_known].sum()
        return values

    def _all_at_once(self, cells: Sequence[str]) -> np.ndarray | None:
        if self._notation is DECIMAL_COMMA or "_" in "".join(cells):  # Python would read the label 12_34 as 1234.
            return None
        try:
            return np.fromiter(map(float, cells), float, len(cells))
        except ValueError:
            return None

    def _note_fault(self, cell: str, row: int, line: int) -> None:
        if cell.lower() not in MISSING:
            self.words += 1
            self.first_word = self.first_word or cell
        what = repr(cell[:40]) if cell else "an empty cell"
        if cell.lower() in GAPS:
            self.first_gap = self.first_gap or (row, f"{what} in line {line}")
        else:
            self.first_fault = self.first_fault or (row, f"{what} in line {line}")


def _blocks(path: Path, records: Iterator[_Record], parsers: list[_ColumnParser]) -> Iterator[np.ndarray]:
    width = len(parsers)
    while block := list(itertools.islice(records, max(256, _CELLS_AT_ONCE // width))):
        lines = [record.line for record in block]
        columns = zip(*(_of_width(path, record, width) for record in block))
        yield np.stack([parser.parse(cells, lines) for parser, cells in zip(parsers, columns)], axis=1)


def _of_width(path: Path, record: _Record, width: int) -> list[str]:
    line, cells, is_cut_off = record
    if is_cut_off:
        raise DataError(f"{path} has a quote in line {line} that is never closed. Close it or remove it.")
    if any(map(str.strip, cells[width:])):
        raise DataError(
            f"{path} has {len(cells)} cells in line {line}, but {width} columns. Does the header lack a name, or a "
            "cell with a separator in it lack its quotes?"
        )
    return cells[:width] + [""] * (width - len(cells))


def _ends_with_totals(values: StoredArray, parsers: list[_ColumnParser]) -> bool:
    count = values.shape[0]
    [last] = values[np.array([count - 1])]
    others = np.array([parser.total for parser in parsers]) - last
    is_telling = np.isfinite(last) & (np.array([parser.numbers for parser in parsers]) > 5) & (last != 0)
    return is_telling.sum() >= 2 and np.allclose(last[is_telling], others[is_telling], rtol=1e-4, atol=0)


def _columns(layout: Layout, parsers: list[_ColumnParser], rows: int) -> list[Column]:
    names = layout.names or list(map(str, range(layout.width)))
    columns = []
    for name, parser in zip(names, parsers):
        column = Column(name)
        if parser.words > parser.numbers:
            column.unusable = f"text, such as {parser.first_word[:20]!r}"
        elif not parser.numbers:
            column.unusable = EMPTY
        elif not name:
            column.unusable = "no name, as an index has"
        if parser.first_gap and parser.first_gap[0] < rows:
            column.gap = parser.first_gap[1]
        if parser.first_fault and parser.first_fault[0] < rows:
            column.fault = parser.first_fault[1]
        columns.append(column)
    return columns
