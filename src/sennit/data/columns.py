"""Choosing which columns of a table or a matrix are the features."""

import collections
import logging
import unicodedata
from collections.abc import Sequence

import numpy as np

from sennit.data.errors import DataError
from sennit.data.gaps import MISSING_HINT
from sennit.data.sources import Opened, RowSource
from sennit.data.stored import listing
from sennit.data.tables import EMPTY, Column, Table


class Chosen:
    """A `RowSource` of some columns of another, in any order."""

    def __init__(self, source: RowSource, places: list[int]) -> None:
        self._source = source
        self.shape = (source.shape[0], len(places))
        self.dtype = source.dtype
        self._places = places
        self.has_gaps = isinstance(source, Table) and any(source.columns[place].gap for place in places)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._source[index].take(self._places, axis=1)


def choose_columns(
    files: Sequence[Opened[RowSource]], columns: Sequence[str] | None, exclude: Sequence[str], allow_gaps: bool
) -> tuple[list[Opened[RowSource]], tuple[str, ...] | None]:
    """The same features of each file, and their names if they have any."""
    columns = None if columns is None else _as_names(columns)
    exclude = _as_names(exclude)
    is_choice = columns is not None or bool(exclude)
    if not is_choice and not any(isinstance(file.source, Table) for file in files):
        return list(files), None
    headings = [_Heading(file) for file in files]
    first = headings[0]
    names = first.features(exclude) if columns is None else first.named(columns, exclude)
    if not names:
        raise DataError(f"{first.file.name} has no column of numbers to use. It has {first.describe()}.")
    if columns is None:
        first.warn_of_unusable(exclude)
        for other in headings[1:]:
            if (count := len(other.features(exclude))) != len(names):
                raise DataError(f"{other.file.name} has {count} columns, but {first.file.name} has {len(names)}.")
    chosen = [heading.restricted_to(names, allow_gaps) for heading in headings]
    return chosen, tuple(names) if is_choice or first.has_header else None


class _Heading:
    """The columns of one file. Those without a header go by their numbers, from 0."""

    def __init__(self, file: Opened[RowSource]) -> None:
        self.file = file
        if isinstance(file.source, Table):
            self.columns, self.has_header = file.source.columns, file.source.has_header
        else:
            self.columns, self.has_header = [Column(str(number)) for number in range(file.source.shape[1])], False
        self._exact = collections.defaultdict(list)
        self._loose = collections.defaultdict(list)
        for place, column in enumerate(self.columns):
            self._exact[column.name].append(place)
            self._loose[_loosely(column.name)].append(place)

    def features(self, exclude: Sequence[str]) -> list[str]:
        """The names of the columns of numbers."""
        excluded = self._places(exclude)
        return [c.name for place, c in enumerate(self.columns) if not c.unusable and place not in excluded]

    def named(self, names: Sequence[str], exclude: Sequence[str]) -> list[str]:
        """These names, as the file spells them."""
        if self._goes_by_order(names):
            return list(names)
        places, excluded = self._places(names), self._places(exclude)
        if len(set(places)) < len(places):
            raise DataError(f"A column of {self.file.name} is named twice in {listing(names)}.")
        return [self.columns[place].name for place in places if place not in excluded]

    def restricted_to(self, names: Sequence[str], allow_gaps: bool) -> Opened[RowSource]:
        """The file with these columns alone, each of which must hold only numbers."""
        places = self._places(self.features(()) if self._goes_by_order(names) else names)
        for column in (self.columns[place] for place in places):
            if column.unusable and column.unusable != EMPTY:
                raise DataError(f"The column {column.name!r} of {self.file.name} cannot be used: {column.unusable}.")
            if column.fault:
                raise DataError(
                    f"{self.file.name} has {column.fault}, in the column {column.name!r}, which otherwise holds "
                    "numbers. Correct the cell, remove its row, or --exclude the column."
                )
            if column.gap and not allow_gaps:
                raise DataError(f"{self.file.name} has {column.gap}, in the column {column.name!r}. {MISSING_HINT}")
        return Opened(self.file.name, Chosen(self.file.source, places))

    def warn_of_unusable(self, exclude: Sequence[str]) -> None:
        excluded = self._places(exclude)
        unusable = [c for place, c in enumerate(self.columns) if c.unusable and place not in excluded]
        # A spreadsheet saves blank columns beside the table, which are no loss.
        left_out = [_described(c) for c in unusable if c.name or c.unusable != EMPTY]
        if left_out:
            logging.getLogger("sennit").warning(f"These columns of {self.file.name} are left out: {listing(left_out)}.")

    def describe(self) -> str:
        return listing(map(_described, self.columns))

    def _goes_by_order(self, names: Sequence[str]) -> bool:
        """A file without a header can stand for a table that has one, if it has as many features."""
        are_known = all(part.strip() in self._exact for name in names for part in name.split(","))
        return not self.has_header and not are_known and len(names) == len(self.features(()))

    def _places(self, names: Sequence[str]) -> list[int]:
        """Each of `names` is a column's, or several with commas between."""
        parts = [part for name in names for part in ([name] if self._matches(name) else name.split(","))]
        return [self._place(part) for part in parts]

    def _place(self, name: str) -> int:
        places = self._matches(name)
        if not places:
            raise DataError(f"{self.file.name} has no column {name!r}. It has {self.describe()}.")
        if len(places) > 1:
            raise DataError(f"{self.file.name} has {len(places)} columns named {name!r}. Give each its own name.")
        return places[0]

    def _matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._loose.get(_loosely(name), [])


def _as_names(names: Sequence[str]) -> list[str]:
    """A lone name is not a sequence of letters, and a column's number may be an integer."""
    return [names] if isinstance(names, str) else list(map(str, names))


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _described(column: Column) -> str:
    return f"{column.name!r} ({column.unusable})" if column.unusable else repr(column.name)
