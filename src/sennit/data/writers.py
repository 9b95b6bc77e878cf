"""Writing rows as they come, in constant memory. An earlier file stands until the new one is whole."""

import codecs
import contextlib
import datetime
import decimal
import itertools
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from sennit.data.errors import DataError
from sennit.data.folders import is_among
from sennit.data.readers import parquet
from sennit.data.tables.numbers import escaped
from sennit.data.tables.records import Cell
from sennit.files.writing import growing_npy, replacing

Values: TypeAlias = np.ndarray | csr_array
"""Rows `(n, ...)` of float32 or float64."""

ARRAY_FORMATS = (".npy", ".npz")
TABLE_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet")

_VALUES_AT_ONCE = 1 << 16
_NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
_SQL_TYPES = {
    frozenset({bool}): "BOOLEAN",
    frozenset({int}): "BIGINT",
    frozenset({float}): "DOUBLE",
    frozenset({int, float}): "DOUBLE",
    frozenset({datetime.date}): "DATE",
    frozenset({datetime.datetime}): "TIMESTAMP",
    frozenset({datetime.date, datetime.datetime}): "TIMESTAMP",
}
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _CELL_DIGITS = 1 << 20, 1 << 14, 32767, 15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class _Line(NamedTuple):
    cells: Sequence[Cell]
    values: np.ndarray


def require_writable(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse an `out` that is of no known format, or is one of the files that are read."""
    formats = (*ARRAY_FORMATS, *TABLE_FORMATS)
    if out.suffix.lower() not in formats or out.is_dir():
        raise ValueError(f"`out=` must name a file of one of the formats {' '.join(formats)}, got {out}.")
    if is_among(out, inputs):
        raise ValueError(f"`out=` {out} would overwrite the data, which includes every such file in a folder of data.")


def write_array(path: Path, row_shape: tuple[int, ...], blocks: Iterable[Values]) -> None:
    """Write a file of one of the `ARRAY_FORMATS`."""
    blocks = iter(blocks)
    first = list(itertools.islice(blocks, 1))
    dtype = np.result_type(np.float32, *(block.dtype for block in first))
    is_sparse = path.suffix.lower() == ".npz"
    with (growing_csr if is_sparse else growing_npy)(path, row_shape, dtype) as append:
        for block in itertools.chain(first, blocks):
            append(block if is_sparse else _dense(block))


def write_table(path: Path, names: Sequence[str], cells: Iterable[Sequence[Cell]], blocks: Iterable[Values]) -> None:
    """Write a file of one of the `TABLE_FORMATS`, in which each row is the next of `cells` and then one of `blocks`."""
    step = max(1, _VALUES_AT_ONCE // len(names))
    parts = (_dense(block[first : first + step]) for block in blocks for first in range(0, block.shape[0], step))
    lines = map(_Line, cells, itertools.chain.from_iterable(part.reshape(len(part), -1) for part in parts))
    suffix = path.suffix.lower()
    with replacing(path) as temporary:
        if suffix == ".xlsx":
            _write_workbook(path, temporary, names, lines)
        elif suffix == ".parquet":
            _write_parquet(path, temporary, names, lines)
        else:
            _write_text(temporary, names, lines, "\t" if suffix == ".tsv" else ",")


def _dense(block: Values) -> np.ndarray:
    return block.toarray() if isinstance(block, csr_array) else block


def _write_text(path: Path, names: Sequence[str], lines: Iterable[_Line], separator: str) -> None:
    def safe(text: str) -> str:
        return text if _NEGATIVE_NUMBER.fullmatch(text) else escaped(text)

    header = separator.join(_quoted(escaped(name)) for name in names) + "\n"
    is_ascii = True
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        for text in itertools.chain([header], (_as_text(line, separator, safe) for line in lines)):
            is_ascii &= text.isascii()
            body.write(text.encode(errors="backslashreplace"))
        if not is_ascii:  # Excel needs the mark to read anything else.
            file.write(codecs.BOM_UTF8)
        body.seek(0)
        shutil.copyfileobj(body, file)


def _as_text(line: _Line, separator: str, safe: Callable[[str], str]) -> str:
    plain = (int, float, decimal.Decimal, datetime.date, datetime.time)
    cells = [str(cell) if isinstance(cell, plain) or cell == "" else _quoted(safe(str(cell))) for cell in line.cells]
    return separator.join([*cells, _digits(line.values, separator)]) + "\n"


def _digits(values: np.ndarray, separator: str) -> str:
    """Enough to give back each value."""
    return separator.join(["%.9g" if values.dtype == np.float32 else "%r"] * len(values)) % tuple(values.tolist())


def _quoted(text: str) -> str:
    """All text is, since a spreadsheet in another country would cut it at another separator."""
    return '"' + text.replace('"', '""') + '"'


def _write_parquet(path: Path, temporary: Path, names: Sequence[str], lines: Iterable[_Line]) -> None:
    """DuckDB pulls its rows, so they first go to a temporary file of text."""
    parquet.require_writable_names(path, names)
    kinds: list[set[type]] = [set() for _ in names]
    carried, numbers = 0, "FLOAT"
    with scratch_beside(path) as text:
        with text.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            for line in lines:
                file.write(_as_text(line, ",", str))
                carried, numbers = len(line.cells), "FLOAT" if line.values.dtype == np.float32 else "DOUBLE"
                for seen, cell in zip(kinds, line.cells):
                    if cell != "":
                        seen.add(str if isinstance(cell, int) and abs(cell) >= 1 << 63 else type(cell))
        types = [_SQL_TYPES.get(frozenset(seen), "VARCHAR") for seen in kinds[:carried]]
        parquet.write_parquet(text, dict(zip(names, [*types, *[numbers] * len(names)])), temporary)


def _write_workbook(path: Path, temporary: Path, names: Sequence[str], lines: Iterable[_Line]) -> None:
    import openpyxl  # It is slow to import.

    def too_much(limit: str) -> DataError:
        return DataError(f"{path} cannot be written, since Excel allows only {limit}. Use .csv or .parquet.")

    def typed(cell: Cell) -> Any:
        is_number = isinstance(cell, float | decimal.Decimal) or (
            isinstance(cell, int) and abs(cell) < 10**_CELL_DIGITS
        )
        is_date = isinstance(cell, datetime.date | datetime.time | datetime.timedelta) and not getattr(
            cell, "tzinfo", 0
        )
        if is_number or is_date or cell == "":
            return None if cell == "" else cell
        if len(text := _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", str(cell))) > _CELL_CHARACTERS:
            raise too_much(f"{_CELL_CHARACTERS:,} characters in a cell")
        written = openpyxl.cell.WriteOnlyCell(sheet, text)
        written.data_type = "s"  # Or else =1+1 is a formula, and #N/A an error.
        if escaped(text) != text:
            written.quotePrefix = True
        return written

    if len(names) > _SHEET_COLUMNS:
        raise too_much(f"{_SHEET_COLUMNS:,} columns")
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    try:
        sheet.append(list(map(typed, names)))
        for count, line in enumerate(lines, 2):
            if count > _SHEET_ROWS:
                raise too_much(f"{_SHEET_ROWS:,} rows")
            sheet.append([*map(typed, line.cells), *map(float, _digits(line.values, ",").split(","))])
    except BaseException:
        sheet.close()
        raise
    workbook.save(temporary)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden file whose name is fixed, so that the next command clears away one that a crash has left."""
    scratch = path.with_name(f".{path.name[:50]}.rows")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def growing_csr(path: Path, row_shape: tuple[int, ...], dtype: DTypeLike = "<f4") -> Iterator[Callable[[Values], None]]:
    """A matrix for `scipy.sparse.load_npz`, with each row flattened. It takes rows as a `csr_array` too."""
    width = math.prod(row_shape)
    with replacing(path) as temporary, contextlib.ExitStack() as stack:
        # An archive takes one member at a time, so each first grows in a file of its own, on the same disk.
        values, columns, row_ends = (
            _Vector(stack.enter_context(tempfile.TemporaryFile(dir=temporary.parent)), kind)
            for kind in (np.dtype(dtype).str, "<i4", "<i8")
        )

        def append(rows: Values) -> None:
            if isinstance(rows, csr_array):
                row_ends.extend(values.length + rows.indptr[1:].astype(np.int64))
                columns.extend(rows.indices)
                values.extend(rows.data)
                return
            places = np.flatnonzero(rows != 0)
            row_ends.extend(values.length + np.searchsorted(places, width * np.arange(1, len(rows) + 1)))
            columns.extend(places % width)
            values.extend(rows.ravel()[places])

        row_ends.extend(np.zeros(1))
        yield append
        with temporary.open("wb") as file:
            np.savez(file, format=b"csr", shape=(row_ends.length - 1, width))
        with zipfile.ZipFile(temporary, "a") as archive:
            values.move_to(archive, "data.npy")
            columns.move_to(archive, "indices.npy")
            row_ends.move_to(archive, "indptr.npy")


class _Vector:
    def __init__(self, file: IO[bytes], dtype: str) -> None:
        self._file = file
        self._dtype = dtype
        self.length = 0

    def extend(self, values: np.ndarray) -> None:
        self._file.write(values.astype(self._dtype).tobytes())
        self.length += len(values)

    def move_to(self, archive: zipfile.ZipFile, name: str) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.length,)}
        with self._file, archive.open(name, "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            self._file.seek(0)
            shutil.copyfileobj(self._file, member)
