"""The text of each row of a matrix, from a file that is never held whole."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.sequences import SequenceMap

_TOKENS_AT_ONCE = 1 << 16
_HOW_TO_DECODE = "For token numbers, save [tokenizer.decode([number]) for number in sequence]."

Pieces = Iterator[tuple[list[str], bool]]
"""Tokens that follow one another, and whether they are one whole sequence."""


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """The tokens of some rows.

    Attributes:
        vocabulary: Each distinct token once.
        tokens: For each row, its token's place in `vocabulary`.
        begins: For each row, whether it is the first of its sequence.
    """

    vocabulary: list[str]
    tokens: np.ndarray
    begins: np.ndarray


def require_tokens_for(path: Path, name: str, rows: int, sequences: SequenceMap | None) -> None:
    """Check a whole file, and that it has a token for each row of the data `name`, in the same sequences."""
    count, conflict = 0, None
    for tokens, is_sequence in _pieces(path):
        if sequences and is_sequence and not conflict:
            (length,) = sequences.lengths(np.array([count]))
            if len(tokens) not in (0, length, rows):
                conflict = f"{path} has a sequence of {len(tokens):,} tokens where {name} has one of {length:,} rows."
        count += len(tokens)
    if count != rows:
        conflict = f"{path} has {count:,} tokens, but {name} has {rows:,} rows."
    if conflict:
        raise DataError(f"{conflict} Give one token for each row, in the same order.")


def read_excerpt(path: Path, rows: np.ndarray, sequences: SequenceMap | None) -> Excerpt:
    """The tokens of `rows`, which ascend. The data's `sequences` divide them too, as the file's own lists do."""
    places: dict[str, int] = {}
    found = np.zeros(len(rows), np.int64)
    begins = sequences.are_first(rows) if sequences else rows == 0
    first = 0
    for tokens, is_sequence in _pieces(path):
        start, stop = np.searchsorted(rows, [first, first + len(tokens)])
        found[start:stop] = [places.setdefault(tokens[row], len(places)) for row in (rows[start:stop] - first).tolist()]
        if is_sequence:
            begins[start:stop] |= rows[start:stop] == first
        first += len(tokens)
    return Excerpt(list(places), found, begins)


def _pieces(path: Path) -> Pieces:
    if path.suffix.lower() not in _READERS:
        raise DataError(f"Tokens must be in one of the formats {' '.join(_READERS)}, got {path}.")
    with reading(path):
        yield from _READERS[path.suffix.lower()](path)


def _json_lines(path: Path) -> Pieces:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                tokens = json.loads(line)
            except ValueError:
                tokens = None
            if isinstance(tokens, str):
                yield [tokens], False
            elif isinstance(tokens, list) and all(isinstance(token, str) for token in tokens):
                yield tokens, True
            else:
                raise DataError(f"Line {number} of {path} is no JSON string or list of strings. {_HOW_TO_DECODE}")


def _text_lines(path: Path) -> Pieces:
    # A token may be a lone carriage return, or one of Unicode's other line breaks.
    with path.open(encoding="utf-8-sig", newline="\n") as file:
        try:
            while lines := list(itertools.islice(file, _TOKENS_AT_ONCE)):
                yield [line.removesuffix("\r\n").removesuffix("\n") for line in lines], False
        except UnicodeDecodeError:
            raise DataError(f"{path} is not in UTF-8. Save it so.") from None


def _array(path: Path) -> Pieces:
    repair = "Save np.array(tokens, dtype=str)."
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError:
        raise DataError(f"{path} is damaged, or holds pickled objects, which are never loaded. {repair}") from None
    if array.dtype.kind != "U" or not array.ndim:
        raise DataError(f"{path} holds {array.dtype}{list(array.shape)}, but tokens are strings. {_HOW_TO_DECODE}")
    if array.ndim > 1:
        yield from ((sequence.ravel().tolist(), math.prod(array.shape[1:]) > 1) for sequence in array)
    else:
        for first in range(0, len(array), _TOKENS_AT_ONCE):
            yield array[first : first + _TOKENS_AT_ONCE].tolist(), False


_READERS: dict[str, Callable[[Path], Pieces]] = {".jsonl": _json_lines, ".txt": _text_lines, ".npy": _array}
