"""The safetensors container: checksums, limits and the format version."""

import collections
import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from sennit.devices.shards import in_rows
from sennit.files.writing import PathLike, replacing

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 32 << 20

Tensors: TypeAlias = dict[str, np.ndarray]
"""In place of NumPy's, an array may be one of JAX's that is cut over devices."""
JsonObject: TypeAlias = dict[str, Any]

# A file begins with the length of its header, in this many bytes.
_LENGTH_BYTES = 8
_LARGEST_CHECKSUM = 2**32 - 1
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


def write_file(path: PathLike, tensors: Tensors, document: JsonObject, *, is_writer: bool = True) -> None:
    """Write tensors and the document that describes them, with checksums of both.

    If a tensor is cut over several processes, all must call this. One that is no writer only hands over its parts.
    """

    def metadata(checksums: dict[str, int]) -> dict[str, str]:
        text = json.dumps({**document, "checksums": checksums})
        versioned = {"format": "sennit", "format_version": str(FORMAT_VERSION)}
        return {**versioned, "sennit": text, "checksum": str(zlib.crc32(text.encode()))}

    if is_writer:
        _write(path, tensors, metadata)
        return
    for name in _entries(tensors):
        collections.deque(in_rows(tensors[name]), maxlen=0)


def write_tensors(path: PathLike, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """Write a plain safetensors file. Equal arguments give equal bytes."""
    _write(path, tensors, lambda _: metadata)


def _write(path: PathLike, tensors: Tensors, metadata: Callable[[dict[str, int]], dict[str, str] | None]) -> None:
    """safetensors would want all the bytes in memory at once. The header comes last, when the checksums are known."""
    entries, checksums = _entries(tensors), dict.fromkeys(tensors, _LARGEST_CHECKSUM)

    def header() -> bytes:
        notes = metadata(checksums)
        fields = entries if notes is None else {**entries, "__metadata__": notes}
        return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()

    room = len(header()) + len(str(_LARGEST_CHECKSUM))  # For that of the document.
    room += -room % 8  # It keeps the tensors aligned.
    if room > MAX_HEADER_BYTES:
        raise ValueError(f"The model's structure takes more than the {MAX_HEADER_BYTES >> 20} MiB that a file allows.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.seek(_LENGTH_BYTES + room)
        for name in entries:
            checksums[name] = _checksum(tensors[name], file.write)
        file.seek(0)
        file.writelines([room.to_bytes(_LENGTH_BYTES, "little"), header().ljust(room)])


def _entries(tensors: Tensors) -> JsonObject:
    """The header's entries, in the order and with the names of dtypes that safetensors gives one value of each."""
    sample = safetensors.numpy.save({name: np.zeros(1, _native(array)) for name, array in tensors.items()})
    found = json.loads(sample[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(sample[:_LENGTH_BYTES], "little")])
    entries, end = {}, 0
    for name in sorted(found, key=lambda name: found[name]["data_offsets"]):
        start, end = end, end + tensors[name].nbytes
        entries[name] = found[name] | {"shape": tensors[name].shape, "data_offsets": [start, end]}
    return entries


def _native(array: np.ndarray) -> np.dtype:
    return array.dtype.newbyteorder("=")


def read_file(path: PathLike, *, mapped: bool = False) -> Contents:
    """Read any safetensors file. One that Sennit wrote is checked against its checksums.

    With `mapped`, its matrices stay on disk, as read-only views.
    """
    with Path(path).open("rb") as file:
        header_bytes = _header_length(path, file)
        try:
            with safetensors.safe_open(path, framework="numpy") as opened:
                document = _document(path, opened.metadata() or {})
                tensors = _read_tensors(path, opened, file, header_bytes, mapped)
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


def _read_tensors(
    path: PathLike, opened: safetensors.safe_open, file: BinaryIO, header_bytes: int, mapped: bool
) -> Tensors:
    """`opened` has checked the header already. `file` is the same file, just before its header."""
    header = json.loads(file.read(header_bytes))
    tensors: Tensors = {}
    for name in opened.keys():  # noqa: SIM118
        dtype, shape, (start, end) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype in _PACKED:
            raise FormatError(f"{path} holds {name!r} as {dtype}. Sennit reads floats of 8 bits or more.")
        if dtype in _FLOAT8:
            file.seek(_LENGTH_BYTES + header_bytes + start)
            tensors[name] = np.frombuffer(file.read(end - start), _FLOAT8[dtype]).reshape(shape).copy()
        elif mapped and len(shape) > 1 and end > start:
            first_row = opened.get_slice(name)[:1]
            tensors[name] = np.memmap(file, first_row.dtype, "r", _LENGTH_BYTES + header_bytes + start, tuple(shape))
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


def _checksum(array: np.ndarray, take: Callable[[memoryview], object] = len) -> int:
    """Covers the dtype and the shape too, which the header could otherwise change unnoticed. `take` gets the bytes."""
    total = zlib.crc32(f"{_native(array)}{list(array.shape)}".encode())
    for block in in_rows(array):
        data = np.asarray(block, _native(array), order="C").reshape(-1).view(np.uint8).data
        take(data)
        total = zlib.crc32(data, total)
    return total
