"""What a report is measured on: arrays with a file of their tokens, or a stream of text or pictures."""

import abc
import base64
import io
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sennit.data.errors import DataError
from sennit.data.padding import padding_in
from sennit.data.rows import Rows
from sennit.data.streams import Passage, Picture, Stream, beginning, in_groups
from sennit.data.tokens import Excerpt, read_excerpt, require_tokens_for
from sennit.files.container import JsonObject
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.preprocessor import Preprocessor

_SAMPLE_ROWS = 2000
_FEWEST_SAMPLE_PASSAGES = 8
_ROWS_A_READ = 4096
_THUMBNAIL = (128, 128)


class Corpus(abc.ABC):
    """Numbered rows, and the text or pictures that they come from. A transcoder's have a second side, the target.

    Attributes:
        name: What to call it.
        noun: What to call a row.
        length: The number of rows, with any padding.
        padding: How many of them are padding, which nothing here gives.
        has_text: Whether each row has a token.
        pictures: How many pictures there are.
    """

    name: str
    noun: str
    length: int
    padding = 0
    has_text: bool
    pictures = 0

    @abc.abstractmethod
    def blocks(self, size: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """In order, the numbers of 1 to `size` rows at a time, and each side's rows."""

    @abc.abstractmethod
    def sample(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Random rows of each side to judge outliers by, and which of them begin a sequence."""

    @abc.abstractmethod
    def surroundings(self, rows: np.ndarray, context: int) -> JsonObject:
        """For the page: the `sequences` and `positions` of these rows, and their `text` or `pictures`, if known."""


class ArrayCorpus(Corpus):
    """The first `most` rows of arrays or tables, each side with the preprocessing that it is for."""

    noun = "row"

    def __init__(
        self, sides: list[tuple[Rows, Preprocessor]], tokens: Path | None, most: int | None, *, are_tokens: bool
    ) -> None:
        self._rows = rows = sides[0][0]
        self._readers = [side.precise if preprocess.origin else side.__getitem__ for side, preprocess in sides]
        self._tokens = tokens
        self.name, self.length, self.has_text = name_of(rows), min(len(rows), most or len(rows)), tokens is not None
        if tokens:
            require_tokens_for(tokens, self.name, len(rows), rows._sequences)
        padding = padding_in(rows, are_tokens=are_tokens)
        self._padding = padding[: np.searchsorted(padding, self.length)]
        self.padding = len(self._padding)
        if self.padding == self.length:
            raise DataError(f"{self.name} holds only padding: each of its rows has one value throughout.")

    def blocks(self, size: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        for first in range(0, self.length, size):
            numbers = np.arange(first, min(first + size, self.length))
            if len(numbers := numbers[~self._are_padding(numbers)]):
                yield numbers, [read(numbers) for read in self._readers]

    def sample(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        ranks = _some_of(self.length - self.padding, _SAMPLE_ROWS)
        numbers = ranks + np.searchsorted(self._padding - np.arange(self.padding), ranks, side="right")
        sequences = self._rows._sequences
        are_first = sequences.are_first(numbers) | self._are_padding(numbers - 1) if sequences else None
        return [read(numbers) for read in self._readers], are_first

    def surroundings(self, rows: np.ndarray, context: int) -> JsonObject:
        found: JsonObject = {}
        if self._rows.sequence_length > 1:
            found["sequences"], found["positions"] = np.stack(np.divmod(rows, self._rows.sequence_length)).tolist()
        if self._tokens:
            around = _around(rows, context, len(self._rows))
            around = around[~self._are_padding(around)]
            found["text"] = _text(read_excerpt(self._tokens, around, self._rows._sequences), around, rows, context)
        return found

    def _are_padding(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._padding, numbers, side="right") > np.searchsorted(self._padding, numbers)


class StreamCorpus(Corpus):
    """The `beginning` of a stream of one layer."""

    noun = "token"

    def __init__(self, stream: Stream, most: int) -> None:
        self._stream, self.name = stream, stream.name
        self._count = self.length = 0
        for passage in beginning(stream, most):
            self._count, self.length = self._count + 1, self.length + passage.length
            self.has_text = passage.tokens is not None
        if not self.length:
            raise DataError(f"{self.name} has no tokens.")
        self.pictures = 0 if self.has_text else self._count

    def blocks(self, size: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        done = 0
        for group in in_groups(self.passages(), _ROWS_A_READ):
            rows = self._read(group)
            for first in range(0, len(rows), size):
                block = rows[first : first + size]
                yield done + first + np.arange(len(block)), [block]
            done += len(rows)

    def sample(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        count = max(_FEWEST_SAMPLE_PASSAGES, math.ceil(_SAMPLE_ROWS * self._count / self.length))
        chosen = set(_some_of(self._count, count).tolist())
        passages = [passage for place, passage in enumerate(self.passages()) if place in chosen]
        rows = np.concatenate([self._read(group) for group in in_groups(passages, _ROWS_A_READ)])
        are_first = np.concatenate([np.arange(passage.length) == 0 for passage in passages])
        some = _some_of(len(rows), _SAMPLE_ROWS)
        return [rows[some]], are_first[some]

    def surroundings(self, rows: np.ndarray, context: int) -> JsonObject:
        around = _around(rows, context if self.has_text else 0, self.length + context)
        sequences, positions, tokens = np.zeros((3, len(around)), np.int64)
        pictures, first = {}, 0
        for passage in self.passages():
            own = slice(*np.searchsorted(around, [first, first + passage.length]))
            sequences[own], positions[own] = passage.number, around[own] - first
            if passage.tokens is not None:
                tokens[own] = passage.tokens[positions[own]]
            elif own.start < own.stop:
                pictures[str(passage.number)] = _thumbnail(self._stream.picture(passage.number), passage.length)
            first += passage.length
        places = np.searchsorted(around, rows)
        found: JsonObject = {"sequences": sequences[places].tolist(), "positions": positions[places].tolist()}
        if not self.has_text:
            return {**found, "pictures": pictures}
        end = np.searchsorted(around, first)
        distinct, tokens = np.unique(tokens[:end], return_inverse=True)
        excerpt = Excerpt(self._stream.token_texts(distinct.tolist()), tokens, positions[:end] == 0)
        return {**found, "text": _text(excerpt, around[:end], rows, context)}

    def passages(self) -> Iterator[Passage]:
        """Those that hold its rows."""
        return itertools.islice(self._stream.passages(), self._count)

    def _read(self, passages: list[Passage]) -> np.ndarray:
        length = sum(passage.length for passage in passages)
        (rows,) = self._stream.read(passages, max(length, _ROWS_A_READ))
        return np.asarray(rows)[:length]


def _some_of(total: int, count: int) -> np.ndarray:
    # Evenly spaced rows could all be first tokens.
    return np.random.default_rng(0).choice(total, min(total, count), replace=False)


def _around(rows: np.ndarray, context: int, length: int) -> np.ndarray:
    """The rows within `context` of any of these, each once and in order."""
    around = np.unique(np.unique(rows)[:, None] + np.arange(-context, context + 1))
    return around[(around >= 0) & (around < length)]


def _text(excerpt: Excerpt, around: np.ndarray, rows: np.ndarray, context: int) -> JsonObject:
    """The tokens of the rows `around`, and the place of each of `rows` among them. Text does not run over a gap."""
    return {
        "context": context,
        "vocabulary": excerpt.vocabulary,
        "tokens": excerpt.tokens.tolist(),
        "beginnings": np.flatnonzero(excerpt.begins | (np.diff(around, prepend=-2) > 1)).tolist(),
        "places": np.searchsorted(around, rows).tolist(),
    }


def _thumbnail(picture: Picture, length: int) -> JsonObject:
    from PIL import Image  # It would slow every import of Sennit.

    image, file = Image.fromarray(picture.pixels), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=80, optimize=True)
    return {
        "jpeg": base64.b64encode(file.getvalue()).decode(),
        "grid": [int(count) for count in picture.grid],
        "first_patch": int(length - math.prod(picture.grid)),
    }
