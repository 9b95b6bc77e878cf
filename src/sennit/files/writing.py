"""Writing files so that a crash or a full disk leaves the old ones whole."""

import contextlib
import glob
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that takes the place of `path`, all at once, if the block succeeds."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    temporary = target.with_name(_temporary_name(target, secrets.token_hex(4)))
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(path: PathLike) -> None:
    """A process that is killed inside `replacing(path)` leaves its temporary file behind."""
    target = Path(os.path.realpath(path))
    for leftover in target.parent.glob(glob.escape(_temporary_name(target, "/")).replace("/", "[0-9a-f]" * 8)):
        leftover.unlink(missing_ok=True)


def _temporary_name(target: Path, token: str) -> str:
    return f".{target.stem[:50]}.{token}.partial{target.suffix}"


def write_json(path: PathLike, contents: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=2) + "\n")


@contextlib.contextmanager
def growing_npy(path: PathLike, row_shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds rows to a float32 `.npy` file, whose length need not be known in advance."""
    count = 0
    with replacing(path) as temporary, temporary.open("wb") as file:

        def write_header() -> None:
            # NumPy leaves room in the header for the first axis to grow.
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, *row_shape)}
            np.lib.format.write_array_header_1_0(file, header)

        def append(rows: np.ndarray) -> None:
            nonlocal count
            file.write(np.ascontiguousarray(rows, "<f4").data)
            count += len(rows)

        write_header()
        yield append
        write_header()
