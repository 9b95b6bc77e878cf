"""Choosing which columns of a table or a matrix are the features."""

import collections
import logging
import unicodedata
from collections.abc import Sequence

import numpy as np

from sennit.data.errors import MISSING_HINT, DataError
from sennit.data.sources import Opened, RowSource
from sennit.data.stored import listing
from sennit.data.tables.records import Column, Table


class Chosen:
    """A `RowSource` of some columns of another, in any order."""

    def __init__(self, source: RowSource, places: list[int]) -> None:
        self.whole = source
        self.places = places
        self.shape = (source.shape[0], len(places))
        self.dtype = source.dtype
        self.has_gaps = isinstance(source, Table) and any(source.columns[place].gap for place in places)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self.whole[index].take(self.places, axis=1)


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
        first.report_the_rest(names, exclude)
        # Whether a column is an identifier can depend on its values, so the first file decides.
        numbers = {_loosely(column.name) for column in first.columns if _holds_numbers(column)}
        for other in headings[1:]:
            if other.has_header and first.has_header:
                more = [name for name in other.features(exclude) if _loosely(name) not in numbers]
                count = len(names) + len(more)
            else:
                count = len(other.features(exclude))
            if count != len(names):
                raise DataError(f"{other.file.name} has {count} columns, but {first.file.name} has {len(names)}.")
    chosen = [heading.restricted_to(names, allow_gaps) for heading in headings]
    is_choice |= len(names) < sum(map(_holds_numbers, first.columns))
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
        """The names of the columns of measurements, or if there are none, of those of numbers that have names."""
        excluded = self._places(exclude)
        numbers = [c for place, c in enumerate(self.columns) if _holds_numbers(c) and place not in excluded]
        return [c.name for c in numbers if c.role == "feature"] or [c.name for c in numbers if c.name]

    def named(self, names: Sequence[str], exclude: Sequence[str]) -> list[str]:
        """These names, as the file spells them."""
        if self._in_order(names):
            return list(names)
        places, excluded = self._places(names), self._places(exclude)
        if len(set(places)) < len(places):
            raise DataError(f"A column of {self.file.name} is named twice in {listing(names)}.")
        return [self.columns[place].name for place in places if place not in excluded]

    def restricted_to(self, names: Sequence[str], allow_gaps: bool) -> Opened[RowSource]:
        """The file with these columns alone, each of which must hold only numbers."""
        places = self._places(self._in_order(names) or names)
        for column in (self.columns[place] for place in places):
            if not _holds_numbers(column) and column.role != "empty":
                raise DataError(f"The column {column} of {self.file.name} cannot be used, since it is not numbers.")
            if column.fault:
                raise DataError(
                    f"{self.file.name} has {column.fault}, in the column {column.name!r}, which otherwise holds "
                    "numbers. Correct the cell, remove its row, or leave the column out with `exclude=`."
                )
            if column.gap and not allow_gaps:
                raise DataError(f"{self.file.name} has {column.gap}, in the column {column.name!r}. {MISSING_HINT}")
        return Opened(self.file.name, Chosen(self.file.source, places))

    def report_the_rest(self, features: Sequence[str], exclude: Sequence[str]) -> None:
        """Say which columns are not learned, with a warning for those that may have been meant to be."""
        accounted = {*self._places(features), *self._places(exclude)}
        # A spreadsheet saves blank columns beside the table, which are no loss.
        rest = [c for place, c in enumerate(self.columns) if place not in accounted and (c.name or c.role != "empty")]
        doubtful = [c for c in rest if c.role == "empty" or (c.role == "text" and c.first_number is not None)]
        log = logging.getLogger("sennit")
        if doubtful:
            log.warning(f"These columns of {self.file.name} are left out: {listing(map(str, doubtful))}.")
        if carried := [column for column in rest if column not in doubtful]:
            repair = " To use one that holds numbers, list it with the others in `columns=`."
            log.info(
                f"These columns of {self.file.name} are carried along, not learned: {listing(map(str, carried))}."
                + (repair if any(map(_holds_numbers, carried)) else "")
            )

    def describe(self) -> str:
        return listing(map(str, self.columns))

    def _in_order(self, names: Sequence[str]) -> list[str] | None:
        """A file without a header can stand for a table that has one, if it has as many features: then, those."""
        if self.has_header or all(part.strip() in self._exact for name in names for part in name.split(",")):
            return None
        numbers = [column.name for column in self.columns if _holds_numbers(column)]
        return next((own for own in (self.features(()), numbers) if len(own) == len(names)), None)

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
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def _holds_numbers(column: Column) -> bool:
    return column.role in ("feature", "identifier", "label") or (column.role == "dates" and not column.first_word)
