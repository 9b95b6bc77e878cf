"""Writing files so that a crash or a full disk leaves the old ones whole."""

import contextlib
import errno
import glob
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

PathLike: TypeAlias = str | os.PathLike[str]

_TOKEN_DIGITS = 8


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that takes the place of `path`, all at once, if the block succeeds."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    temporary = target.with_name(_temporary_name(target, secrets.token_hex(_TOKEN_DIGITS // 2)))
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
        sync_folder(target.parent)
    except OSError as error:
        # The user knows the file by its own name.
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A temporary folder that becomes `path`, all at once, if the block succeeds. Only an empty folder gives way."""
    target = Path(os.path.realpath(path))
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target.samefile(Path.cwd())):
        raise FileExistsError(f"{path} already exists, and is never overwritten. Name a new folder.")
    temporary = target.with_name(_temporary_name(target, secrets.token_hex(_TOKEN_DIGITS // 2)))
    try:
        temporary.mkdir(parents=True)
        yield temporary
        if target.is_dir():
            shutil.copymode(target, temporary)
            target.rmdir()  # This and the renaming both fail if another program has put a file there since.
        temporary.rename(target)
        sync_folder(target.parent)
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def sync_folder(folder: PathLike) -> None:
    """Flush a folder's list of names to the disk. Until then, a power cut can undo a rename."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and elsewhere one may be writable but not readable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # Some file systems cannot do it.
            raise
    finally:
        os.close(descriptor)


def remove_leftovers(path: PathLike) -> None:
    """Delete the temporary files that processes left behind when they were killed inside `replacing(path)`."""
    target = Path(os.path.realpath(path))
    # A slash can stand for the token, since no file's name holds one.
    pattern = glob.escape(_temporary_name(target, "/")).replace("/", "[0-9a-f]" * _TOKEN_DIGITS)
    for leftover in target.parent.glob(pattern):
        leftover.unlink(missing_ok=True)


def _temporary_name(target: Path, token: str) -> str:
    return f".{target.stem[:50]}.{token}.partial{target.suffix}"


def write_json(path: PathLike, contents: dict[str, Any]) -> None:
    """Write indented JSON, all at once."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=2) + "\n")


@contextlib.contextmanager
def growing_npy(
    path: PathLike, row_shape: tuple[int, ...], dtype: DTypeLike = "<f4"
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds rows to a `.npy` file, whose length need not be known in advance."""
    count = 0
    with replacing(path) as temporary, temporary.open("wb") as file:

        def write_header() -> None:
            # NumPy leaves room in the header for the first axis to grow.
            file.seek(0)
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count, *row_shape)}
            np.lib.format.write_array_header_1_0(file, header)

        def append(rows: np.ndarray) -> None:
            nonlocal count
            file.write(np.ascontiguousarray(rows, dtype).data)
            count += len(rows)

        write_header()
        yield append
        write_header()
