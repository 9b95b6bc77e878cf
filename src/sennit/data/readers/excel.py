"""Excel workbooks, through openpyxl."""

import contextlib
import datetime
import itertools
import logging
import re
import shutil
import xml.sax
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import XMLGenerator

from sennit.data.errors import DataError
from sennit.data.stored import listing
from sennit.data.tables.numbers import is_number
from sennit.data.tables.parsing import parse_sheet
from sennit.data.tables.records import Cell, Record, Table, as_text, is_blank

_ROWS_FOR_CHOICE = 200
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def open_excel(path: Path, member: str | None = None) -> Table:
    """Read the sheet that is named, or the only one with a table. A formula gives the value that was saved with it."""
    with _sheet(path, member) as (sheet, archive, part):
        rows = dict(_rows(sheet))
        _unmerge(rows, archive, part)
        if member is None and len(sheet.parent.worksheets) > 1:
            logging.getLogger("sennit").info(f"Reading the sheet {sheet.title!r} of {path}.")
    width = max(map(len, rows.values()), default=0)
    records = [Record(at, at + 1, cells + [""] * (width - len(cells))) for at, cells in sorted(rows.items())]
    return parse_sheet(path if member is None else f"{path}:{member}", lambda: iter(records), where="row {}")


def copy_excel(path: Path, member: str | None, out: Path, changes: Mapping[int, Mapping[int, float]]) -> int:
    """Copy a workbook but for the cells in `changes`, and return how many of those are formulas, which are kept.

    Only the one sheet's XML is edited. Saving through openpyxl would drop charts and the values of formulas, and round
    every number to 16 digits.
    """
    with _sheet(path, member) as (_, archive, part), zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in archive.namelist():
            with archive.open(name) as old, copy.open(name, "w") as new:
                if name == part:
                    xml.sax.parse(old, editor := _SheetEditor(new, changes))
                elif name.endswith("/workbook.xml"):  # Formulas that use the new cells are then computed afresh.
                    new.write(re.sub(rb"<calcPr(?![^>]*fullCalcOnLoad)", b'<calcPr fullCalcOnLoad="1"', old.read()))
                else:
                    shutil.copyfileobj(old, new)
    return editor.formulas


@contextlib.contextmanager
def _sheet(path: Path, member: str | None) -> Iterator[tuple[Any, zipfile.ZipFile, str]]:
    """A sheet, its workbook's archive, and its name in that."""
    from openpyxl.reader.excel import ExcelReader  # It is slow to import.

    if not zipfile.is_zipfile(path) and path.stat().st_size:
        raise DataError(f"{path} is damaged, has a password or is another format. Save it afresh as .xlsx.")
    if not path.stat().st_size:
        raise DataError(f"{path} is empty.")
    reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
    with reader.archive:
        reader.read()
        sheet = _choose(path, reader.wb.worksheets, member)
        parts = {found.name: relation.target for found, relation in reader.parser.find_sheets()}
        yield sheet, reader.archive, parts[sheet.title]


def _choose(path: Path, sheets: list[Any], member: str | None) -> Any:
    if member is not None:
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == member.strip().casefold()]
        problem = f"has no sheet named {member!r}"
    else:
        sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
        likeness = list(map(_likeness_to_a_table, sheets))
        found = [sheet for sheet, own in zip(sheets, likeness) if own == max(likeness)][: None if any(likeness) else 1]
        problem = "has several sheets of numbers"
    if len(found) != 1:
        names = listing(repr(sheet.title) for sheet in found or sheets)
        raise DataError(f"{path} {problem}: it holds {names}. Pick one as {path}:NAME.")
    return found[0]


def _likeness_to_a_table(sheet: Any) -> int:
    """0 without numbers, 1 with as few as a sheet of notes may have, and otherwise 2."""
    counts = [sum(map(is_number, as_text(cells))) for _, cells in itertools.islice(_rows(sheet), _ROWS_FOR_CHOICE)]
    return 2 if sum(count > 1 for count in counts) > 1 or sum(map(bool, counts)) >= 10 else int(any(counts))


def _rows(sheet: Any) -> Iterator[tuple[int, list[Cell]]]:
    """Those that are not blank, with their numbers from 0."""
    sheet.reset_dimensions()  # Some programs save a wrong size.
    for number, values in enumerate(sheet.iter_rows(values_only=True)):
        cells = list(map(_cell, values))
        while cells and cells[-1] == "":
            cells.pop()
        if not is_blank(cells):
            yield number, cells


def _cell(value: Any) -> Cell:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return "" if value is None else value


def _unmerge(rows: dict[int, list[Cell]], archive: zipfile.ZipFile, part: str) -> None:
    """A merged cell's value holds for each of its rows, and a number also for each of its columns."""
    from openpyxl.utils import range_boundaries

    # openpyxl lists merged cells only if it loads the whole workbook, at ten times the memory.
    for area in _MERGED.findall(archive.read(part)):
        left, top, right, bottom = range_boundaries(area.decode())
        for value in rows.get(top - 1, [])[left - 1 : left]:
            right = left if isinstance(value, str) else right
            for cells in filter(None, map(rows.get, range(top - 1, bottom))):
                cells += [""] * (right - len(cells))
                cells[left - 1 : right] = [value] * (right - left + 1)


class _SheetEditor(XMLGenerator):
    """Copies a sheet's XML as it is parsed, and writes numbers into some cells, which keep their styles."""

    def __init__(self, out: IO[bytes], changes: Mapping[int, Mapping[int, float]]) -> None:
        super().__init__(out, "utf-8", short_empty_elements=True)
        self._changes = changes
        self._rows = sorted(changes, reverse=True)
        self._cells: list[tuple[int, float]] = []
        self._prefix = ""
        self._row = self._column = -1
        self._held: list[tuple[Any, ...]] | None = None
        """The events of a cell that is to be replaced, unless it turns out to hold a formula."""
        self.formulas = 0

    def startElement(self, name: str, attrs: Any) -> None:
        from openpyxl.utils import coordinate_to_tuple

        tag = name.rpartition(":")[2]
        if tag == "sheetData":
            self._prefix = name.removesuffix(tag)
        elif name == f"{self._prefix}row":
            number = int(attrs.get("r", self._row + 2)) - 1
            self._write_rows_before(number)
            self._begin_row(number)
            attrs = {key: value for key, value in attrs.items() if key != "spans"}
        elif name == f"{self._prefix}c":
            self._column = coordinate_to_tuple(attrs["r"])[1] - 1 if "r" in attrs else self._column + 1
            self._write_cells_before(self._column)
            if self._cells and self._cells[-1][0] == self._column:
                self._held = []
        self._pass_on(super().startElement, name, dict(attrs))

    def characters(self, content: str) -> None:
        self._pass_on(super().characters, content)

    def endElement(self, name: str) -> None:
        if name == f"{self._prefix}row":
            self._write_cells_before(None)
        elif name == f"{self._prefix}sheetData":
            self._write_rows_before(None)
        self._pass_on(super().endElement, name)
        if name == f"{self._prefix}c" and self._held is not None:
            held, self._held = self._held, None
            column, value = self._cells.pop()
            if any(event[1] == f"{self._prefix}f" and len(event) == 3 for event in held):
                self.formulas += 1
                for write, *arguments in held:
                    write(*arguments)
            else:
                self._write_cell(column, value, held[0][2].get("s"))

    def _pass_on(self, write: Any, *arguments: Any) -> None:
        if self._held is None:
            write(*arguments)
        else:
            self._held.append((write, *arguments))

    def _begin_row(self, number: int) -> None:
        self._row, self._column = number, -1
        if self._rows and self._rows[-1] == number:
            self._cells = sorted(self._changes[self._rows.pop()].items(), reverse=True)

    def _write_rows_before(self, number: int | None) -> None:
        """A row, like a cell, is absent from the XML if it is blank."""
        while self._rows and (number is None or self._rows[-1] < number):
            self._begin_row(self._rows[-1])
            super().startElement(f"{self._prefix}row", {"r": str(self._row + 1)})  # type: ignore[arg-type]
            self._write_cells_before(None)
            super().endElement(f"{self._prefix}row")

    def _write_cells_before(self, column: int | None) -> None:
        while self._cells and (column is None or self._cells[-1][0] < column):
            self._write_cell(*self._cells.pop(), None)

    def _write_cell(self, column: int, value: float, style: str | None) -> None:
        from openpyxl.utils import get_column_letter

        attributes: Any = {"r": f"{get_column_letter(column + 1)}{self._row + 1}"} | ({"s": style} if style else {})
        super().startElement(f"{self._prefix}c", attributes | ({"t": "b"} if isinstance(value, bool) else {}))
        super().startElement(f"{self._prefix}v", {})  # type: ignore[arg-type]
        super().characters(repr(+value))
        super().endElement(f"{self._prefix}v")
        super().endElement(f"{self._prefix}c")
