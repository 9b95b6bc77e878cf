"""The safetensors container: checksums, limits and the format version."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from sennit.files.writing import PathLike, replacing

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 32 << 20

Tensors: TypeAlias = dict[str, np.ndarray]
JsonObject: TypeAlias = dict[str, Any]

# A file begins with the length of its header, in this many bytes.
_LENGTH_BYTES = 8
# safetensors gives none of these to NumPy.
_FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")


class FormatError(ValueError):
    """A model file is damaged, too new, or not what was asked for."""


class Contents(NamedTuple):
    """What a file holds. `document` is None for a safetensors file that Sennit did not write."""

    tensors: Tensors
    document: JsonObject | None


def write_file(path: PathLike, tensors: Tensors, document: JsonObject) -> None:
    """Write tensors and the document that describes them, with checksums of both."""
    tensors = _as_stored(tensors)
    checksums = {name: _checksum(array) for name, array in tensors.items()}
    text = json.dumps({**document, "checksums": checksums})
    metadata = {
        "format": "sennit",
        "format_version": str(FORMAT_VERSION),
        "sennit": text,
        "checksum": str(zlib.crc32(text.encode())),
    }
    write_tensors(path, tensors, metadata)


def write_tensors(path: PathLike, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """Write a plain safetensors file, all at once. Equal arguments give equal bytes."""
    data = memoryview(safetensors.numpy.save(_as_stored(tensors), metadata))
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    # safetensors writes the metadata in a random order.
    header = json.dumps(json.loads(bytes(data[_LENGTH_BYTES:end])), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # It keeps the tensors aligned.
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(f"The model's structure takes more than the {MAX_HEADER_BYTES >> 20} MiB that a file allows.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines([len(header).to_bytes(_LENGTH_BYTES, "little"), header, data[end:]])


def _as_stored(tensors: Tensors) -> Tensors:
    """safetensors writes memory as it lies, whatever the strides and the byte order."""
    return {name: np.asarray(array, array.dtype.newbyteorder("="), order="C") for name, array in tensors.items()}


def read_file(path: PathLike) -> Contents:
    """Read any safetensors file. One that Sennit wrote is checked against its checksums."""
    with Path(path).open("rb") as file:
        header_bytes = _header_length(path, file)
        try:
            with safetensors.safe_open(path, framework="numpy") as opened:
                document = _document(path, opened.metadata() or {})
                tensors = _read_tensors(path, opened, file, header_bytes)
        except (safetensors.SafetensorError, TypeError) as error:
            raise FormatError(f"{path} is truncated, damaged or not a safetensors file ({error}).") from None
    if document is not None:
        _verify(path, tensors, document["checksums"])
    return Contents(tensors, document)


def _header_length(path: PathLike, file: BinaryIO) -> int:
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    size = os.fstat(file.fileno()).st_size
    if header_bytes > min(size, MAX_HEADER_BYTES):
        raise FormatError(
            f"{path} is truncated or is not a safetensors file: it has {size} bytes, and claims a header of "
            f"{header_bytes} (the limit is {MAX_HEADER_BYTES >> 20} MiB)."
        )
    return header_bytes


def _read_tensors(path: PathLike, opened: safetensors.safe_open, file: BinaryIO, header_bytes: int) -> Tensors:
    """`opened` has checked the header already. `file` is the same file, just before its header."""
    header: JsonObject = {}
    tensors = {}
    for name in opened.keys():  # noqa: SIM118
        dtype = opened.get_slice(name).get_dtype()
        if dtype in _PACKED:
            raise FormatError(f"{path} holds {name!r} as {dtype}. Sennit reads floats of 8 bits or more.")
        if dtype in _FLOAT8:
            header = header or json.loads(file.read(header_bytes))
            start, end = header[name]["data_offsets"]
            file.seek(_LENGTH_BYTES + header_bytes + start)
            tensors[name] = np.frombuffer(file.read(end - start), _FLOAT8[dtype]).reshape(header[name]["shape"]).copy()
        else:
            tensors[name] = opened.get_tensor(name)
    return tensors


def _document(path: PathLike, metadata: dict[str, str]) -> JsonObject | None:
    if metadata.get("format") != "sennit" and "sennit" not in metadata:
        return None
    version = metadata.get("format_version", "")
    if not version.isdecimal() or len(version) > 18 or int(version) == 0:
        raise FormatError(f"{path} is damaged: its format version is {version[:20]!r}.")
    require_known_version(path, int(version))
    text = metadata.get("sennit", "")
    if metadata.get("checksum") != str(zlib.crc32(text.encode())):
        raise FormatError(f"{path} is damaged: its structure does not match its checksum.")
    with interpreting(path):
        document = json.loads(text)
        return {**document, "checksums": dict(document["checksums"]), "version": int(version)}


def require_known_version(path: PathLike, version: int) -> None:
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{path} is from a newer Sennit: it has format version {version}, and this one reads up to "
            f"{FORMAT_VERSION}. Upgrade Sennit."
        )


def _verify(path: PathLike, tensors: Tensors, expected: dict[str, int]) -> None:
    found = {name: _checksum(array) for name, array in tensors.items()}
    for name in sorted({*found, *expected}):
        if found.get(name) != expected.get(name):
            raise FormatError(f"{path} is damaged: {name!r} does not match its checksum.")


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
    description = f"{array.dtype}{list(array.shape)}".encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(description))
