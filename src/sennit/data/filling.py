"""Copying a table or a matrix with values in its empty cells, and all else as it was."""

import collections
import logging
import math
from pathlib import Path

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.formats import format_of, split_member
from sennit.data.readers.delimited import copy_delimited, open_delimited
from sennit.data.readers.excel import copy_excel, open_excel
from sennit.data.readers.parquet import copy_parquet, open_parquet
from sennit.data.rows import Rows
from sennit.data.tables.columns import Chosen
from sennit.data.tables.numbers import DECIMAL_COMMA, PLAIN, TRUTHS
from sennit.data.tables.records import Cell, Table
from sennit.data.writers import scratch_beside
from sennit.files.writing import replacing


def require_fillable(path: Path, out: Path) -> None:
    """Refuse a format that cannot be copied cell by cell, and an `out` of another."""
    file, _ = split_member(path)
    read, suffix = format_of(file).read, file.suffix.lower()
    if read not in (open_delimited, open_excel, open_parquet) and suffix != ".npy":
        raise DataError(f"{file} cannot be filled. The formats that can are .csv .tsv .txt .xlsx .parquet .npy.")
    if out.suffix.lower() != suffix or out.is_dir():
        raise ValueError(f"`out=` must name a {suffix} file, since it is a copy of {file}, not {out}.")
    if out.exists() and out.samefile(file):
        raise ValueError(f"`out=` would overwrite {file}, after which nothing tells its measured cells from the rest.")


def write_filled(path: Path, out: Path, rows: Rows, filled: np.ndarray) -> int:
    """Copy the file that `rows` came from, with `filled`'s values where they have NaN. Returns the number of those."""
    [(_, source)] = rows.files
    whole, places = (source.whole, source.places) if isinstance(source, Chosen) else (source, range(rows.shape[1]))
    given = rows.precise(slice(None))
    is_new = np.isnan(given) & ~np.isnan(filled)
    file, member = split_member(path)
    count = int(is_new.sum())
    with replacing(out) as temporary:
        if not isinstance(whole, Table):
            with reading(file):
                array = np.load(file)
            at, chosen = np.nonzero(is_new)
            matrix = array.view(whole.dtype) if array.ndim > 1 else array.view(whole.dtype)[:, None]
            matrix[at, np.array(places)[chosen]] = filled[is_new]
            with temporary.open("wb") as opened:
                np.save(opened, array)
            return count
        numbers = [record.number for record in whole.records()]
        changes: dict[int, dict[int, Cell]] = collections.defaultdict(dict)
        for column in np.flatnonzero(is_new.any(0)):
            at, place = np.flatnonzero(is_new[:, column]), places[column]
            for row, cell in zip(at, _cells(filled[at, column], given[:, column], whole, place)):
                changes[numbers[row]][place] = cell
        if whole.is_text:
            copy_delimited(file, temporary, changes)
        elif format_of(file).read is open_parquet:
            with scratch_beside(out) as text:
                with text.open("w", encoding="ascii", newline="") as lines:
                    for new in (changes.get(number, {}) for number in numbers):
                        lines.write(",".join(str(+new[at]) if at in new else "" for at in range(whole.shape[1])) + "\n")
                copy_parquet(file, temporary, text)
        elif formulas := copy_excel(file, member, temporary, changes):
            logging.getLogger("sennit").warning(f"{formulas:,} empty cells of {path} hold formulas, which are kept.")
            count -= formulas
    return count


def _cells(values: np.ndarray, column: np.ndarray, table: Table, place: int) -> list[Cell]:
    """New values in the manner of their column, rounded to about a thousandth of its standard deviation."""
    example = table.columns[place].first_number
    if str(example).strip().lower() in TRUTHS:
        truths = (values >= 0.5).tolist()
        spelled = str.upper if str(example).isupper() else str.lower if str(example).islower() else str.title
        return [spelled(str(truth)) for truth in truths] if table.is_text else truths
    if np.nanmin(column) >= 0:  # No count or mass is negative, and the column's type may have no sign.
        values = np.maximum(values, 0)
    unit = "%" if table.is_text and example.rstrip().endswith("%") else ""
    scale = 100 if unit else 1
    deviation = scale * np.nanstd(column) if np.nanmax(column) > np.nanmin(column) else 0
    rounded = [float(f"{value:.15g}") for value in scale * values]
    if deviation:
        rounded = [round(value, max(0, 3 - math.floor(math.log10(deviation)))) for value in rounded]
    if not table.is_text:
        return rounded
    texts = [repr(value).removesuffix(".0") for value in rounded]
    if table.notation is DECIMAL_COMMA:
        return [text.replace(".", ",") + unit for text in texts]
    # In a file that shows no decimal mark, 1.234 could be read as a thousand and more.
    is_doubtful = table.notation is PLAIN
    return [text + "0" * (is_doubtful and text[-4:-3] == "." and "e" not in text) + unit for text in texts]
