"""From data to a file of codes, and from codes to a file of rows. A table's other columns go along."""

import itertools
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from sennit.data.carried import Carried
from sennit.data.errors import DataError
from sennit.data.folders import data_files, warn_if_out_of_order
from sennit.data.images import Images
from sennit.data.opening import open_data, open_sources
from sennit.data.rows import Rows
from sennit.data.tables.records import Table
from sennit.data.writers import TABLE_FORMATS, Values, require_writable, write_array, write_table
from sennit.files.locks import claimed_file
from sennit.files.writing import PathLike
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.encoding import Coder, Encoded
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.runs import files_of_run

_UNIT = re.compile(r"unit_\d+")
_RESIDUAL = "residual"

_log = logging.getLogger("sennit")


def encode_file(
    model: Pipeline,
    data: Any,
    out: PathLike,
    *,
    exact: bool = False,
    stride: int | None = None,
    rows: bool | None = None,
    missing: bool = False,
) -> tuple[int, ...]:
    """Write the code of each row or patch, as `sennit encode` does.

    From a table to a table, the columns that the model does not use come first, as they were. If those do not tell the
    rows apart, `row` gives each one's place below the header, from 0. Then come `unit_0`, `unit_1` and so on, and last
    `residual`, the row's squared error on its known cells, in standard deviations if the model standardises.

    Args:
        model: A fitted model.
        data: Anything that `open_data` takes.
        out: A `.npy`, `.npz` (CSR), `.csv`, `.tsv`, `.xlsx` or `.parquet` file, which is replaced all at once.
        exact: Whether to use the solver in place of the encoder.
        stride: For pictures, the pixels between patches. By default they do not overlap.
        rows: As for `open_data`. By default, True for a model of rows.
        missing: Whether NaN in an array is an empty cell, and not an error. A table may always have empty cells.

    Returns:
        The shape of the codes.

    Example:
        >>> import tempfile
        >>> model = sn.unsup.Pipeline(sn.unsup.Preprocessor.unchanged(2), sn.unsup.SparseAutoEncoder(sn.Dense(2, 3)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     encode_file(model, np.ones((5, 2)), f"{folder}/codes.csv")
        (5, 3)
    """
    out = Path(out)
    as_rows = len(model.preprocess.sample_shape) == 1 if rows is None else rows
    data = _checked(data, out, as_rows)
    if not isinstance(data, Rows | Images):
        data = open_data(data, rows=as_rows, columns=model.preprocess.columns, missing="keep")
        if isinstance(data, Rows) and not (data.is_table or missing):
            data = data.refusing_nan()
    if rows and isinstance(data, Images):
        raise ValueError(f"`rows=True` is for a matrix, but {data.name(0)} holds images.")
    coder = Coder(model, exact)
    names = _numbered("unit", coder.code_shape)
    carried = Carried(data, add_places=True) if isinstance(data, Rows) and data.is_table else None
    encoded = coder.blocks(data, stride)
    blocks: Iterator[Values] = (block.codes for block in encoded)
    if carried and out.suffix.lower() in TABLE_FORMATS and model.output is model.preprocess:
        names, blocks = [*names, _RESIDUAL], map(_with_residuals, encoded)
    return _write(out, coder.code_shape, names, blocks, data, carried)


def decode_file(model: Pipeline, codes: Any, out: PathLike) -> tuple[int, ...]:
    """Write the row that each code stands for, in the data's units, as `sennit decode` does.

    Args:
        model: A fitted model of rows or of a signal.
        codes: What `encode_file` wrote, or anything like it that `open_data` takes. From a table to a table, the
            columns that are not codes come first, but for `residual`.
        out: A file of any format that `encode_file` writes.

    Returns:
        The shape of the rows.

    Example:
        >>> import tempfile
        >>> model = sn.unsup.Pipeline(sn.unsup.Preprocessor.unchanged(2), sn.unsup.SparseAutoEncoder(sn.Dense(2, 3)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     decode_file(model, np.ones((5, 3)), f"{folder}/rows.csv")
        (5, 2)
    """
    out, shape = Path(out), model.output.sample_shape
    if len(shape) > 1:
        raise ValueError("This is a model of images, whose codes do not hold a patch's brightness and contrast.")
    codes = _checked(codes, out, True)
    if not isinstance(codes, Rows | Images):
        files = open_sources(codes, True)
        found = [c.name for _, source in files[:1] if isinstance(source, Table) for c in source.columns]
        units = _numbered("unit", (sum(bool(_UNIT.fullmatch(name)) for name in found),))
        exclude = [_RESIDUAL] if _RESIDUAL in found else []
        codes = open_data(files, rows=True, columns=units or None, exclude=exclude, missing="keep")
        if isinstance(codes, Rows):
            if not units and codes.columns and set(codes.columns) == set(model.output.columns or ()):
                raise DataError(f"{name_of(codes)} holds the model's own columns, not codes. Encode it first.")
            if codes.has_gaps:
                raise DataError(f"{name_of(codes)} has empty cells among its codes. An inactive unit's must be 0.")
            codes = codes.refusing_nan()
    if getattr(model.model, "skip", None) is not None:
        _log.warning("The model's skip connection needs its input, which codes lack, so these rows are without it.")
    carried = Carried(codes, add_places=False, without=[_RESIDUAL]) if isinstance(codes, Rows) else None
    names = model.output.columns or _numbered("feature", shape)
    return _write(out, shape, names, Coder(model).decoded(codes), codes, carried)


def _checked(data: Any, out: Path, rows: bool) -> Any:
    """The same data, with paths expanded to files, none of which is `out`."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if not (isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)):
        names = data.names if isinstance(data, Rows) else ()
        require_writable(out, [Path(name) for name in names if Path(name).exists()])
        return data
    files = data_files(paths, skip=files_of_run, rows=rows)
    require_writable(out, files)
    warn_if_out_of_order(files)
    return files


def _numbered(noun: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{noun}_{number}" for number in range(math.prod(shape))]


def _with_residuals(block: Encoded) -> Values:
    codes, residuals = block
    assert residuals is not None
    last = np.minimum(residuals, np.finfo(np.float32).max).astype(np.float32)[:, None]
    if isinstance(codes, csr_array):
        return sparse.hstack([codes, csr_array(last)], "csr")
    return np.hstack([codes.reshape(len(codes), -1), last])


def _write(
    out: Path,
    shape: tuple[int, ...],
    names: Sequence[str],
    blocks: Iterable[Values],
    data: Rows | Images,
    carried: Carried | None,
) -> tuple[int, ...]:
    count = 0

    def finite_blocks() -> Iterator[Values]:
        nonlocal count
        for block in blocks:
            if not np.isfinite(block.data if isinstance(block, csr_array) else block).all():
                sample = count + np.argwhere(~np.isfinite(block.toarray() if isinstance(block, csr_array) else block))
                source = name_of(data) if isinstance(data, Rows) else data.name(0)
                raise DataError(f"{source}: sample {sample[0, 0]} has values too large for the model.")
            count += block.shape[0]
            yield block

    with claimed_file(out):
        if out.suffix.lower() not in TABLE_FORMATS:
            if carried and carried.skips_rows:
                _log.warning(f"Some rows are passed over, so the rows of {out} do not match the table's by position.")
            write_array(out, shape, finite_blocks())
        elif carried:
            taken = set(names)
            first = carried.names(lambda name: name in taken or name == _RESIDUAL or _UNIT.fullmatch(name))
            write_table(out, [*first, *names], carried, finite_blocks())
        else:
            write_table(out, names, itertools.repeat(()), finite_blocks())
    return count, *shape
