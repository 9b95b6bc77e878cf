"""Keeping two commands from writing to one place."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sennit.files.writing import remove_leftovers

if sys.platform == "win32":
    import msvcrt

    def _lock(file: IO[bytes]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(file: IO[bytes]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def claimed(out: Path, lock: Path) -> Iterator[None]:
    """Hold the file `lock`, which stands for `out`, or refuse if another command holds it.

    The system frees the lock when its process ends, however that happens, so a file that is left blocks nobody.
    Folders that are made for it are removed again if they stay empty.
    """
    lock = Path(os.path.realpath(lock))
    new_folders = [folder for folder in lock.parents if not folder.exists()]
    try:
        file = _acquire(out, lock)
        try:
            yield
        finally:
            # Removed while it is still held, or the next holder could lose it. Windows refuses, and it stays.
            with file, contextlib.suppress(OSError):
                lock.unlink()
    finally:
        for folder in new_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def claimed_file(out: Path) -> Iterator[None]:
    """Keep other commands from writing `out`, and clear away what a killed one left."""
    target = Path(os.path.realpath(out))
    with claimed(out, target.with_name(f".{target.name[:50]}.lock")):
        remove_leftovers(out)
        yield


def _acquire(out: Path, lock: Path) -> IO[bytes]:
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = lock.open("ab")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(out)) from None
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            file.close()
            raise ValueError(f"Another command is writing {out}. Wait for it, or choose another `out=`.") from None
        except OSError as error:
            logging.getLogger("sennit").warning(
                f"{out} cannot be locked ({error.strerror}), so take care that no other command writes it."
            )
        # The last holder may have removed the file just after it was opened here.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                return file
        file.close()
