"""The file that a command writes its rows to."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array

from sennit.data.errors import DataError
from sennit.data.folders import is_among
from sennit.data.writers import Append, growing_csr, growing_csv, growing_parquet
from sennit.files.locks import claimed_file
from sennit.files.writing import growing_npy
from sennit.training.batches import in_blocks

_VALUES_AT_ONCE = 1 << 19


class RowForm(NamedTuple):
    """The shape of one row, and for a table, what its columns are called."""

    shape: tuple[int, ...]
    noun: str
    columns: Sequence[str] | None = None

    def names(self) -> Sequence[str]:
        """The columns' own names, or else the noun with a number."""
        return self.columns or [f"{self.noun}_{number}" for number in range(math.prod(self.shape))]


_WRITERS: dict[str, Callable[[Path, RowForm], contextlib.AbstractContextManager[Append]]] = {
    ".npy": lambda path, form: growing_npy(path, form.shape),
    ".npz": lambda path, form: growing_csr(path, form.shape),
    ".csv": lambda path, form: growing_csv(path, form.names(), ","),
    ".tsv": lambda path, form: growing_csv(path, form.names(), "\t"),
    ".parquet": lambda path, form: growing_parquet(path, form.names()),
}


def require_writable(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse an `--out` that is of no known format, or that the command reads."""
    if out.suffix.lower() not in _WRITERS or out.is_dir():
        raise ValueError(f"--out must name a file of one of the formats {' '.join(_WRITERS)}, got {out}.")
    if is_among(out, inputs):
        raise ValueError(f"--out {out} would overwrite the data, which includes every such file in a folder of data.")


def write_results(
    out: Path, form: RowForm, compute: Callable[[np.ndarray], jax.Array], blocks: Iterable[np.ndarray], name: str
) -> int:
    """Write `compute` of each row in `blocks`, which come from the data `name`, and return their number."""
    sized = of_one_size(blocks, lambda width: max(1, _VALUES_AT_ONCE // max(math.prod(form.shape), width)))
    return write_blocks(out, form, (in_blocks(compute, rows, size) for rows, size in sized), name)


def write_blocks(out: Path, form: RowForm, results: Iterable[np.ndarray | csr_array], name: str) -> int:
    """Write the results for the data `name`, and return their number. An earlier file stands until this is whole."""
    count, suffix = 0, out.suffix.lower()
    with claimed_file(out), _WRITERS[suffix](out, form) as append:
        for block in results:
            if not np.isfinite(block.data if isinstance(block, csr_array) else block).all():
                sample = count + np.argwhere(~np.isfinite(_dense(block)))[0, 0]
                raise DataError(f"{name}: sample {sample} has values too large for the model.")
            append(block if suffix == ".npz" else _dense(block))
            count += block.shape[0]
    return count


def of_one_size(blocks: Iterable[np.ndarray], size_for: Callable[[int], int]) -> Iterator[tuple[np.ndarray, int]]:
    """The same rows in blocks, each with the size that all but the last have, which depends on the rows' width."""
    pending = None
    for block in blocks:
        size = size_for(block.shape[1])
        pending = block if pending is None else np.concatenate([pending, block])
        while len(pending) >= size:
            yield pending[:size], size
            pending = pending[size:]
    if pending is not None and len(pending):
        yield pending, size


def _dense(block: np.ndarray | csr_array) -> np.ndarray:
    return block.toarray() if isinstance(block, csr_array) else block
