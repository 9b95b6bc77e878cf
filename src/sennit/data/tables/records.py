"""`Table`: a matrix whose columns have names, and need not all hold numbers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from sennit.data.stored import StoredArray
from sennit.data.tables.numbers import Notation

Cell: TypeAlias = Any
"""Text, which is "" for an empty cell, or in a format that has types, a number, a truth value or a date."""

Role: TypeAlias = Literal["feature", "identifier", "label", "dates", "text", "empty"]


class Record(NamedTuple):
    """One row of a file."""

    number: int
    """From 0, among all the file's rows, blank ones included."""
    line: int
    """What to call it in a message. A cell with a line break makes it run ahead of `number`."""
    cells: Sequence[Cell]


Records: TypeAlias = Callable[[], Iterator[Record]]
"""Reads rows from the first, at each call."""


@dataclasses.dataclass
class Column:
    """What is known about one column."""

    name: str
    role: Role = "feature"
    first_number: Cell = None
    first_word: str = ""
    gap: str | None = None
    """Its first cell that has no value, as in "an empty cell in line 7"."""
    fault: str | None = None
    """Its first cell that holds something other than a finite number, as in "'#DIV/0!' in line 7"."""

    def __str__(self) -> str:
        if self.role == "text" and self.first_word:
            return f"{self.name!r} (text, such as {self.first_word[:20]!r})"
        return repr(self.name) if self.role == "feature" else f"{self.name!r} ({self.role})"


@dataclasses.dataclass
class Table:
    """A `RowSource` with a `Column` for each of its columns. A cell that is not a number is NaN."""

    values: StoredArray
    columns: Sequence[Column]
    has_header: bool
    notation: Notation
    records: Records
    """The cells that each row of `values` came from."""
    first_record: int
    """The number of the record below the header."""
    skips_rows: bool
    """Whether blank rows or subtotals lie among the data, so that a row's position is not its place in the file."""
    is_text: bool = False
    """Whether the format is one in which every cell is text."""

    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self.values[index]


def as_text(cells: Sequence[Cell]) -> list[str]:
    """With no spaces around them."""
    return [str(cell).strip() for cell in cells]


def is_blank(cells: Sequence[Cell]) -> bool:
    """Whether a row has nothing in it."""
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)
