"""The columns of a table that are no features, which go with its rows from one file to the next."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Callable, Collection, Iterator

import numpy as np

from sennit.data.rows import Rows, SomeRows
from sennit.data.tables.columns import Chosen
from sennit.data.tables.numbers import unescaped
from sennit.data.tables.records import Cell, Column, Table

_NO_VALUE = {"None", "nan", "<NA>", "NaT"}
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}|(-?[0-9]+\.[0-9]+)")


class Carried:
    """The cells beside each of `rows`.

    Args:
        rows: The features.
        add_places: Whether to begin with `row`, and for several files `file`, where the cells do not tell rows apart.
        without: The names of columns to drop.
    """

    def __init__(self, rows: Rows, *, add_places: bool, without: Collection[str] = ()) -> None:
        self._rows = rows
        self._sources = [source.whole if isinstance(source, SomeRows) else source for _, source in rows.files]
        self._tables = list(map(_table, self._sources))
        self._columns = [_spare_columns(source, without) for source in self._sources]
        self._keys = list(dict.fromkeys(itertools.chain.from_iterable(self._columns)))
        self.skips_rows = any(isinstance(source, SomeRows) for _, source in rows.files) or any(
            table.skips_rows for table in self._tables if table
        )
        """Whether a row's position among `rows` is not its place in its file."""
        is_told = all(map(self._tells_rows_apart, self._tables, self._columns))
        self._places = [] if is_told or not add_places else ["file", "row"][len(rows.files) == 1 :]

    def names(self, is_taken: Callable[[str], object]) -> list[str]:
        """A name for each cell of a row. One that repeats or `is_taken` gets `_` until it is free."""
        names: list[str] = []
        for name in [*self._places, *(name for name, _ in self._keys)]:
            while name in names or is_taken(name):
                name += "_"
            names.append(name)
        return names

    def __iter__(self) -> Iterator[list[Cell]]:
        for (file, kept), source, table, own in zip(self._rows.files, self._sources, self._tables, self._columns):
            lines: Iterator[tuple[int, list[Cell]]] = ((row, [""] * len(self._keys)) for row in range(source.shape[0]))
            if table and (own or table.skips_rows):
                lines = _lines(table, [own.get(key) for key in self._keys])
            if isinstance(kept, SomeRows):
                lines = itertools.compress(lines, np.bincount(kept.numbers))
            for row, cells in lines:
                yield [file, row][2 - len(self._places) :] + cells

    def _tells_rows_apart(self, table: Table | None, places: dict[tuple[str, int], int]) -> bool:
        """Text may repeat, and then serves only as long as a row's position is its place."""
        roles = {table.columns[place].role for place in places.values()} if table else set()
        return "identifier" in roles or bool(roles & {"text", "dates"} and not self.skips_rows)


def _table(source: object) -> Table | None:
    return source.whole if isinstance(source, Chosen) and isinstance(source.whole, Table) else None


def _spare_columns(source: object, without: Collection[str]) -> dict[tuple[str, int], int]:
    """The place of each, by its name and the number of those before it that have the same."""
    places: dict[tuple[str, int], int] = {}
    if not (isinstance(source, Chosen) and (table := _table(source))):
        return places
    for place in sorted(set(range(len(table.columns))) - set(source.places)):
        column = table.columns[place]
        is_named = table.has_header and column.name
        if column.name not in without and (is_named or column.role != "empty"):
            name = column.name if is_named else f"column_{place}"
            places[next(key for key in zip(itertools.repeat(name), itertools.count()) if key not in places)] = place
    return places


def _lines(table: Table, places: list[int | None]) -> Iterator[tuple[int, list[Cell]]]:
    value = _from_text if table.is_text else _from_typed
    for number, _, cells in table.records():
        yield number - table.first_record, ["" if at is None else value(cells[at], table.columns[at]) for at in places]


def _from_text(cell: str, column: Column) -> Cell:
    """A number or a date if it would be written in just the same way again, so that 007 stays text."""
    if column.role != "text":
        if number := _PLAIN_NUMBER.fullmatch(cell):
            value = float(cell) if number[1] else int(cell)
            return value if repr(value) == cell else cell
        with contextlib.suppress(ValueError):
            if str(date := datetime.date.fromisoformat(cell)) == cell:
                return date
    return unescaped(cell)


def _from_typed(cell: Cell, column: Column) -> Cell:
    return "" if not isinstance(cell, str) and str(cell) in _NO_VALUE else cell
