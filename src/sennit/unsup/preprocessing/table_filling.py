"""Filling the empty cells of a file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.data.errors import DataError
from sennit.data.filling import require_fillable, write_filled
from sennit.data.rows import Rows
from sennit.data.stored import listing
from sennit.files.locks import claimed_file
from sennit.files.writing import PathLike
from sennit.unsup.preprocessing.imputation import impute


class Filled(NamedTuple):
    """How many `cells` were filled, and the `error` that `impute` measured."""

    cells: int
    error: float


def fill_file(
    data: PathLike, out: PathLike, *, columns: Sequence[str] | None = None, exclude: Sequence[str] = (), seed: int = 0
) -> Filled:
    """Copy a table, with `impute`'s estimates in its empty cells and every other cell exactly as it was.

    The columns that `open_data` takes for features are filled, each from the others. The table is held in memory.

    Args:
        data: A `.csv`, `.tsv`, `.txt`, `.xlsx`, `.parquet` or `.npy` file. `FILE.xlsx:NAME` picks a sheet.
        out: Another file of the same format.
        columns: The columns to use and fill. By default, all that hold measurements.
        exclude: Columns to leave as they are, and not to use.
        seed: Chooses the known cells that are hidden to measure the error.

    Returns:
        A named tuple of `cells`, the number that were filled, and `error`, the root-mean-square error on hidden known
        cells in their columns' standard deviations. A column's mean scores about 1. It is NaN if none could be hidden.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     table = pathlib.Path(folder, "table.csv")
        ...     _ = table.write_text("site;rain;flow\\nA;1;2,5\\nB;4;10\\nC;2;\\nD;3;7,5\\n")
        ...     fill_file(table, f"{folder}/filled.csv").cells
        1
    """
    path, out = Path(data), Path(out)
    if not path.exists() and ":" not in path.name:
        raise DataError(f"{path} does not exist.")
    require_fillable(path, out)
    with claimed_file(out):
        rows = Rows([path], columns=columns, exclude=exclude, missing="keep")
        values = rows.precise(slice(None))
        is_used = ~np.isnan(values).all(0)
        if not is_used.any():
            raise DataError(f"{path} has no known cell to fill the others from.")
        if not is_used.all():
            names = (repr(rows.columns[at]) if rows.columns else str(at) for at in np.flatnonzero(~is_used))
            logging.getLogger("sennit").warning(f"These columns have no known cell, and stay empty: {listing(names)}.")
        values[:, is_used], error = impute(values[:, is_used], return_error=True, seed=seed)
        return Filled(write_filled(path, out, rows, values), error)
