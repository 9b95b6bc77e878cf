"""The safetensors container: checksums, limits and the format version."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from sennit.files.writing import PathLike, replacing

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 32 << 20


class FormatError(ValueError):
    """A model file is damaged, too new, or not what was asked for."""


class Contents(NamedTuple):
    """`document` is None for a safetensors file that Sennit did not write."""

    tensors: dict[str, np.ndarray]
    document: dict[str, Any] | None


def write_file(path: PathLike, tensors: dict[str, np.ndarray], document: dict[str, Any]) -> None:
    # safetensors writes memory as it lies, whatever the strides.
    tensors = {name: np.asarray(array, array.dtype.newbyteorder("="), order="C") for name, array in tensors.items()}
    text = json.dumps({**document, "checksums": {name: _checksum(array) for name, array in tensors.items()}})
    metadata = {
        "format": "sennit",
        "format_version": str(FORMAT_VERSION),
        "sennit": text,
        "checksum": str(zlib.crc32(text.encode())),
    }
    data = safetensors.numpy.save(tensors, metadata)
    if int.from_bytes(data[:8], "little") > MAX_HEADER_BYTES:
        raise ValueError(f"The model's structure takes more than the {MAX_HEADER_BYTES >> 20} MiB that a file allows.")
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def read_file(path: PathLike) -> Contents:
    with Path(path).open("rb") as file:
        header_bytes, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    if header_bytes > min(size, MAX_HEADER_BYTES):
        raise FormatError(
            f"{path} is truncated or is not a safetensors file: it has {size} bytes, and claims a header of "
            f"{header_bytes} (the limit is {MAX_HEADER_BYTES >> 20} MiB)."
        )
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            document = _document(path, opened.metadata() or {})
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise FormatError(f"{path} is truncated, damaged or not a safetensors file ({error}).") from None
    if document is not None:
        found = {name: _checksum(array) for name, array in tensors.items()}
        for name in sorted({*found, *document["checksums"]}):
            if found.get(name) != document["checksums"].get(name):
                raise FormatError(f"{path} is damaged: {name!r} does not match its checksum.")
    return Contents(tensors, document)


def _document(path: PathLike, metadata: dict[str, str]) -> dict[str, Any] | None:
    if metadata.get("format") != "sennit" and "sennit" not in metadata:
        return None
    version, text = metadata.get("format_version", ""), metadata.get("sennit", "")
    if not version.isdecimal() or not version.strip("0") or len(version) > 18:
        raise FormatError(f"{path} is damaged: its format version is {version[:20]!r}.")
    if int(version) > FORMAT_VERSION:
        raise FormatError(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this Sennit reads. "
            "Upgrade Sennit."
        )
    if metadata.get("checksum") != str(zlib.crc32(text.encode())):
        raise FormatError(f"{path} is damaged: its structure does not match its checksum.")
    with interpreting(path):
        document = json.loads(text)
        return {**document, "checksums": dict(document["checksums"])}


@contextlib.contextmanager
def interpreting(path: PathLike) -> Iterator[None]:
    """Report a structure that Sennit cannot have written, whichever way it trips the reader."""
    try:
        yield
    except RecursionError:
        raise FormatError(f"{path} is damaged: its structure is nested too deeply.") from None
    except FormatError as error:
        raise FormatError(f"{path} {error}") from None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path} is damaged: its structure is not valid ({error!r:.200}).") from None


def _checksum(array: np.ndarray) -> int:
    """Covers the dtype and the shape too, which the header could otherwise change unnoticed."""
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(f"{array.dtype}{list(array.shape)}".encode()))
