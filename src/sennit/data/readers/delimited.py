"""Tables in text: CSV, TSV and TXT files."""

import codecs
import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sennit.data.errors import DataError
from sennit.data.tables.numbers import DECIMAL_COMMA, is_number
from sennit.data.tables.parsing import parse_sheet
from sennit.data.tables.records import Record, Table, as_text, is_blank

# The comma is last, so that it loses a tie: it may be a decimal mark.
_SEPARATORS = "\t;|,"
_RECORDS_FOR_SEPARATOR = 50
# A last line that no decoded text holds, and that joins a cell only if a quote is still open.
_END = "\udc00"
_SAVE_AS_UTF8 = "Save it as 'CSV UTF-8', or as .xlsx."


def open_delimited(path: Path) -> Table:
    """Parse the whole file once, into a temporary one."""
    separator = _separator(path)
    # Spreadsheets use semicolons in the countries where a point stands between thousands.
    table = parse_sheet(path, lambda: _records(path, separator), doubt_points=separator == ";")
    return dataclasses.replace(table, is_text=True)


def copy_delimited(path: Path, out: Path, changes: Mapping[int, Mapping[int, str]]) -> None:
    """Copy a file byte for byte, but for the cells in `changes`, which go by their record's number and their place."""
    separator = _separator(path)
    cut = re.escape(separator)
    cell = re.compile(rf' *(?:"(?:[^"]+|"")*+")?[^{cut}]*')
    with path.open("rb") as file:
        encoding = "utf-8-sig" if file.read(3) == codecs.BOM_UTF8 else "utf-8"
    lines, parsed = itertools.tee(_lines(path))
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True)
    with out.open("w", encoding=encoding, newline="") as file:
        done = 0
        for number, _ in enumerate(reader):
            text, done = "".join(itertools.islice(lines, reader.line_num - done)), reader.line_num
            if number in changes:
                row = text.rstrip("\r\n")
                cells, start = [], 0
                while start <= len(row) and (found := cell.match(row, start)):
                    cells.append(found[0])
                    start = found.end() + 1
                for place, new in changes[number].items():
                    cells += [""] * (place + 1 - len(cells))
                    indent = cells[place][: len(cells[place]) - len(cells[place].lstrip(" "))]
                    cells[place] = indent + (f'"{new}"' if separator in new else new)
                text = separator.join(cells) + text[len(row) :]
            file.write(text)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 12) : error.end + 12]
        raise DataError(f"{path} is not UTF-8 text: it holds {near!r}. {_SAVE_AS_UTF8}") from None


def _records(path: Path, separator: str) -> Iterator[Record]:
    reader = csv.reader(itertools.chain(_lines(path), [_END]), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for number, cells in enumerate(reader):
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise _UnclosedQuote(f"{path} has a quote in line {line} that is never closed. Close it or remove it.")
            yield Record(number, line, cells)
            line = reader.line_num + 1
    except csv.Error:
        limit = f"{csv.field_size_limit():,} characters"
        raise _UnclosedQuote(f"{path} has a cell of over {limit} in line {line}. Is a quote never closed?") from None


class _UnclosedQuote(DataError):
    """Or the wrong separator, which can make one cell of many."""


def _head(path: Path, separator: str) -> list[list[str]]:
    head: list[list[str]] = []
    with contextlib.suppress(_UnclosedQuote):
        filled = (as_text(record.cells) for record in _records(path, separator) if not is_blank(record.cells))
        head.extend(itertools.islice(filled, _RECORDS_FOR_SEPARATOR))
    return head


def _separator(path: Path) -> str:
    """The one that cuts out the most numbers, or else a space."""
    heads = {separator: _head(path, separator) for separator in _SEPARATORS}
    uncut = ["\t".join(cells) for cells in heads["\t"]]
    if uncut and 3 * uncut[0].count("\0") > len(uncut[0]):
        raise DataError(f"{path} is not UTF-8 text: it is full of zero bytes. {_SAVE_AS_UTF8}")
    is_one_name = len(uncut) > 1 and len(heads[","][0]) == 1 and not is_number(uncut[0])
    if is_one_name and all(DECIMAL_COMMA.parse(line) is not None for line in uncut[1:]):
        return "\t"

    def merit(separator: str) -> tuple[int, bool]:
        numbers = [sum(map(is_number, cells)) for cells in heads[separator]]
        return sum(numbers), any(count and len(cells) > 1 for count, cells in zip(numbers, heads[separator]))

    best = max(_SEPARATORS, key=merit)
    return best if merit(best)[0] else " "
