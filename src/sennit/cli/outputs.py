"""The file that a command writes its rows to."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sennit.cli.locks import claimed
from sennit.data.folders import is_among
from sennit.data.writers import Append, growing_csr
from sennit.files.writing import growing_npy, remove_leftovers

_WRITERS = {".npy": growing_npy, ".npz": growing_csr}


def require_writable(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse an `--out` that is of no known format, or that the command reads."""
    if out.suffix.lower() not in _WRITERS or out.is_dir():
        raise ValueError(f"--out must name a {' or '.join(_WRITERS)} file, got {out}.")
    if is_among(out, inputs):
        raise ValueError(f"--out {out} would overwrite the data, which includes every array in a folder of arrays.")


@contextlib.contextmanager
def writing(out: Path, row_shape: tuple[int, ...]) -> Iterator[Append]:
    """A function that adds rows to `out`. An earlier file stands until the block succeeds."""
    target = Path(os.path.realpath(out))
    with claimed(out, target.with_name(f".{target.name[:50]}.lock")):
        remove_leftovers(out)
        with _WRITERS[out.suffix.lower()](out, row_shape) as append:
            yield append
