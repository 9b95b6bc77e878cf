"""The file that a command writes its rows to."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from sennit.cli.locks import claimed
from sennit.data.folders import is_among
from sennit.files.writing import growing_npy, remove_leftovers


def require_writable(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse an `--out` that is of no known format, or that the command reads."""
    if out.suffix.lower() != ".npy" or out.is_dir():
        raise ValueError(f"--out must name a .npy file, got {out}.")
    if is_among(out, inputs):
        raise ValueError(f"--out {out} would overwrite the data, which includes every array in a folder of arrays.")


@contextlib.contextmanager
def writing(out: Path, row_shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds rows to `out`. An earlier file stands until the block succeeds."""
    target = Path(os.path.realpath(out))
    with claimed(out, target.with_name(f".{target.name[:50]}.lock")):
        remove_leftovers(out)
        with growing_npy(out, row_shape) as append:
            yield append
