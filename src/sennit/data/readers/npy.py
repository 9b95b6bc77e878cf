"""NumPy's `.npy` files."""

from pathlib import Path
from typing import IO

import jax.numpy as jnp
import numpy as np

from sennit.data.stored import Header, StoredArray


def open_npy(path: Path) -> StoredArray:
    """Find the array from the file's header. Nothing is unpickled."""
    with path.open("rb") as file:
        header = read_header(file)
        start = file.tell()
    header.require_room(path, path.stat().st_size - start)
    return StoredArray(path, start, *header)


def read_header(file: IO[bytes]) -> Header:
    """Read up to the first value."""
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype == np.dtype("V2"):  # NumPy has no name for bfloat16, and saves it as two raw bytes.
        dtype = np.dtype(jnp.bfloat16)
    return Header(shape, "F" if is_fortran else "C", dtype)
