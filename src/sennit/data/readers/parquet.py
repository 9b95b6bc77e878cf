"""Parquet files, through DuckDB."""

import contextlib
import glob
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sennit.data.errors import DataError, library
from sennit.data.tables.parsing import parse_columns
from sennit.data.tables.records import Record, Table

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_CELLS_AT_ONCE = 1 << 17
_TEXTS_AT_ONCE = 256
_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")
_NUMBERS = {"boolean", "float", "double", "decimal", *_INTEGERS, *(f"u{name}" for name in _INTEGERS)}
# DuckDB would take a folder such as year=2024 for a column.
_PARQUET = "read_parquet($file, hive_partitioning = false)"
_TEXT = (
    "read_csv($text, columns = $types, header = false, auto_detect = false, hive_partitioning = false, "
    "delim = ',', quote = '\"', escape = '\"', new_line = '\\n')"
)


def open_parquet(path: Path) -> Table:
    """Unpack the columns of numbers once, into a temporary file."""
    with _connect(path) as database:
        names = _names(database, path)
        kinds = [kind.id.strip('"') for kind in database.read_parquet(_pattern(path), hive_partitioning=False).types]
    as_they_are = {*_NUMBERS, "date", "timestamp"}
    cells = ", ".join(f"#{at}" if kind in as_they_are else f"#{at}::VARCHAR" for at, kind in enumerate(kinds, 1))

    def records() -> Iterator[Record]:
        with _connect(path) as database:
            cursor = database.execute(f"SELECT {cells} FROM {_PARQUET}", {"file": _pattern(path)})
            blocks = iter(lambda: cursor.fetchmany(max(1, _CELLS_AT_ONCE // len(names))), [])
            for number, row in enumerate(itertools.chain.from_iterable(blocks)):
                yield Record(number, number, ["" if cell is None else cell for cell in row] if None in row else row)

    return parse_columns(path, names, records, [place for place, kind in enumerate(kinds) if kind not in _NUMBERS])


def text_and_nested_columns(path: Path) -> tuple[list[str], list[str]]:
    """The names of the columns that hold text, and of those that hold lists or records."""
    with _connect(path) as database:
        table = database.read_parquet(_pattern(path), hive_partitioning=False)
        kinds = {name: kind.id for name, kind in zip(table.columns, table.types)}
    nested = [name for name, kind in kinds.items() if kind in ("list", "array", "struct", "map")]
    return [name for name, kind in kinds.items() if kind == "varchar"], nested


def texts_in(path: Path, column: str) -> Iterator[str]:
    """The cells of a column of text that are not null."""
    with _connect(path) as database:
        cursor = database.execute(f"SELECT {_quoted(column)} FROM {_PARQUET}", {"file": _pattern(path)})
        for block in iter(lambda: cursor.fetchmany(_TEXTS_AT_ONCE), []):
            yield from (text for (text,) in block if text is not None)


def require_writable_names(path: Path, names: Sequence[str]) -> None:
    """DuckDB would silently rename one of `t` and `T`."""
    library("duckdb", "parquet", path)
    seen: dict[bytes, str] = {}
    for name in names:
        if (key := name.encode().lower()) in seen:
            raise DataError(
                f"{path} cannot have both the columns {seen[key]!r} and {name!r}, since Parquet's writer ignores "
                "case. Rename one, or use CSV."
            )
        seen[key] = name


def write_parquet(text: Path, types: Mapping[str, str], out: Path) -> None:
    """Convert rows in CSV, which have no header, to columns with these names and SQL types."""
    with _writing(out) as database:
        query = f"COPY (FROM {_TEXT}) TO {_literal(str(out.absolute()))} (FORMAT parquet)"
        database.execute(query, {"text": _pattern(text), "types": dict(types)})


def copy_parquet(path: Path, out: Path, text: Path) -> None:
    """Copy a file, with its types and metadata, but for the cells that are not empty in a CSV `text` of its shape."""
    with _writing(out) as database:
        require_writable_names(path, names := _names(database, path))
        kinds = database.read_parquet(_pattern(path), hive_partitioning=False).types
        quoted = list(map(_quoted, names))
        cells = ", ".join(
            f"coalesce(new.c{at}::{kind}, old.{name}) AS {name}" if kind.id in _NUMBERS else f"old.{name}"
            for at, (name, kind) in enumerate(zip(quoted, kinds))
        )
        # pandas notes there which column is the index.
        query = "SELECT decode(value) FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
        notes = database.execute(query, [_pattern(path)]).fetchall()
        options = "".join(f", KV_METADATA {{pandas: {_literal(note)}}}" for (note,) in notes)
        database.execute(
            f"COPY (SELECT {cells} FROM {_PARQUET} old POSITIONAL JOIN {_TEXT} new) "
            f"TO {_literal(str(out.absolute()))} (FORMAT parquet{options})",
            {"file": _pattern(path), "text": _pattern(text), "types": {f"c{at}": "DOUBLE" for at in range(len(names))}},
        )


def _connect(path: Path) -> "DuckDBPyConnection":
    """A database in memory that fetches no extension, writes no file of its own, and keeps little of what it reads."""
    config = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    database = library("duckdb", "parquet", path).connect(config=config)
    database.execute("SET enable_progress_bar = false")
    database.execute("SET enable_external_file_cache = false")
    return database


@contextlib.contextmanager
def _writing(out: Path) -> Iterator["DuckDBPyConnection"]:
    with _connect(out) as database:
        try:
            yield database
        except library("duckdb", "parquet", out).Error as error:
            raise OSError(f"The Parquet file cannot be written: {str(error).splitlines()[0]}") from None


def _names(database: "DuckDBPyConnection", path: Path) -> list[str]:
    """As the file has them. A query renames the second of `t` and `T`."""
    fields = database.execute("SELECT name, num_children FROM parquet_schema(?)", [_pattern(path)]).fetchall()
    names, nested = [], 0
    for name, children in fields[1:]:
        if nested:
            nested -= 1
        else:
            names.append(name)
        nested += children or 0
    return names


def _pattern(path: Path) -> str:
    """DuckDB takes a name for a pattern of names."""
    return glob.escape(str(path.absolute()))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
