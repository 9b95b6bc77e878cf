"""Safetensors files."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from sennit.data.errors import DataError
from sennit.data.stored import StoredArray, choose_member

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
"""The real types, by the names that the format gives them."""


def open_safetensors(path: Path, member: str | None = None) -> StoredArray:
    """Find one tensor from the file's header."""
    # The library checks the header against the file, but does not tell where a tensor lies.
    with path.open("rb") as file, safe_open(path, "numpy"):
        header_bytes = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(header_bytes))
        start = file.tell()
    entries.pop("__metadata__", None)
    shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
    name = choose_member(path, shapes, member)
    entry = entries[name]
    if entry["dtype"] not in DTYPES:
        raise DataError(f"{path} holds values of type {entry['dtype']}, which cannot be read as real numbers.")
    return StoredArray(path, start + entry["data_offsets"][0], shapes[name], "C", DTYPES[entry["dtype"]])
