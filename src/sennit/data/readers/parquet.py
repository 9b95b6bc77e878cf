"""Parquet files, through DuckDB."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sennit.data.extras import library
from sennit.data.tables import EMPTY, Column, Table, cells_on_disk

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_CELLS_AT_ONCE = 1 << 17
_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")
_NUMBERS = {"boolean", "float", "double", "decimal", *_INTEGERS, *(f"u{name}" for name in _INTEGERS)}


def connect(path: Path) -> "DuckDBPyConnection":
    """A database in memory that fetches no extension, writes no file of its own, and keeps little of what it reads."""
    config = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    database = library("duckdb", "parquet", path).connect(config=config)
    database.execute("SET enable_progress_bar = false")
    database.execute("SET enable_external_file_cache = false")
    return database


def as_pattern(path: Path) -> str:
    """DuckDB takes a name for a pattern of names."""
    return glob.escape(str(path.absolute()))


def open_parquet(path: Path) -> Table:
    """Unpack the columns of numbers once, into a temporary file."""
    with connect(path) as database:
        relation = database.read_parquet(as_pattern(path), hive_partitioning=False)
        columns = [Column(name, _why_unusable(name, kind.id)) for name, kind in zip(relation.columns, relation.types)]
        cells = ["NULL::DOUBLE" if c.unusable else f"#{place}::DOUBLE" for place, c in enumerate(columns, 1)]
        query = f"SELECT {', '.join(cells)} FROM read_parquet(?, hive_partitioning = false)"
        values = cells_on_disk(_blocks(database.execute(query, [as_pattern(path)]), columns), len(columns))
    return Table(values, columns)


def _why_unusable(name: str, kind: str) -> str | None:
    if name.startswith("__index_level_"):
        return "the index of a data frame"
    if kind.strip('"') == "null":
        return EMPTY
    if kind == "varchar":
        return "text"
    return None if kind in _NUMBERS else f"of type {kind}"


def _blocks(cursor: "DuckDBPyConnection", columns: list[Column]) -> Iterator[np.ndarray]:
    first = 0
    while rows := cursor.fetchmany(max(1, _CELLS_AT_ONCE // len(columns))):
        block = np.array(rows, float)
        for place in np.flatnonzero(~np.isfinite(block).all(0)):
            column, values = columns[place], block[:, place]
            column.gap = column.gap or _first("an empty cell", np.isnan(values), first)
            column.fault = column.fault or _first("infinity", np.isinf(values), first)
        first += len(rows)
        yield block


def _first(what: str, is_found: np.ndarray, first_row: int) -> str | None:
    return f"{what} in row {first_row + is_found.argmax()} (counting from 0)" if is_found.any() else None
