"""`Stream`: a model's activations, which are made or read a few sequences at a time."""

import abc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sennit.data.hookpoints import Hookpoint

_SECONDS_BETWEEN_LINES = 10

_log = logging.getLogger("sennit")


class Passage(NamedTuple):
    """One sequence of tokens, or one picture, without any padding.

    Attributes:
        number: Its place in the stream, from 0.
        length: How many rows it gives.
        tokens: The number of each token, `(length,)`, or None for a picture.
    """

    number: int
    length: int
    tokens: np.ndarray | None


class Picture(NamedTuple):
    """A picture as a model saw it. The last rows of its passage are the patches of the grid, line by line.

    Attributes:
        pixels: `(h, w, 3)`, of 8 bits.
        grid: How many patches go down it, and how many across.
    """

    pixels: np.ndarray
    grid: tuple[int, int]


class Stream(abc.ABC):
    """The activations of one layer or several, for each passage of some text or pictures.

    Attributes:
        name: What to call it in a message.
        paths: The files and folders that it comes from.
        files: Each file that those stand for.
        hookpoints: Where each layer lies.
        widths: The width of each layer.
        runs_host: Whether the rows are computed as they are read, and so `paths` hold the host's input.
    """

    name: str
    paths: list[str]
    files: Sequence[Path] = ()
    hookpoints: tuple[Hookpoint, ...]
    widths: tuple[int, ...]
    runs_host: bool

    @abc.abstractmethod
    def passages(self) -> Iterator[Passage]:
        """Every passage, in order. This costs little beside `read`, and can be done again."""

    @abc.abstractmethod
    def read(self, passages: Sequence[Passage], capacity: int | None = None) -> list[jax.Array]:
        """For each layer, the float32 rows of these passages end to end, and then zeros up to `capacity` rows."""

    def read_roughly(self, passages: Sequence[Passage], capacity: int) -> list[jax.Array]:
        """`read`, for training, where an error far below an autoencoder's own is a fair price for speed."""
        return self.read(passages, capacity)

    @abc.abstractmethod
    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        """The text of each of these tokens."""

    @abc.abstractmethod
    def picture(self, number: int) -> Picture:
        """The passage that has this number, if the stream is of pictures."""

    def of_only(self, files: list[Path]) -> Self:
        """The stream of some of its `files`. Only one that has several needs this."""
        raise NotImplementedError

    def figures(self, layer: int, model: Any, passages: Sequence[Passage]) -> dict[str, float]:
        """What the host makes of these passages with `model` in the place of one layer, if there is a host to ask."""
        return {}


def in_groups(passages: Iterable[Passage], rows: int) -> Iterator[list[Passage]]:
    """The same passages, in lists that give at most `rows` rows, or else hold only one."""
    group: list[Passage] = []
    total = 0
    for passage in passages:
        if group and total + passage.length > rows:
            yield group
            group, total = [], 0
        group.append(passage)
        total += passage.length
    if group:
        yield group


def beginning(stream: Stream, most: int | None) -> Iterator[Passage]:
    """The whole passages within a stream's first `most` tokens, and at least one."""
    total = 0
    for passage in stream.passages():
        if most is not None and total and total + passage.length > most:
            _log.info(f"Only the first {total:,} tokens of {stream.name} are used. For more, raise `max_tokens=`.")
            return
        total += passage.length
        yield passage


def lines_of_progress(noun: str = "token", total: int | None = None) -> Callable[[int], None]:
    """A function that says, now and then, how far a job has come."""
    last = time.monotonic()

    def show(done: int) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            _log.info(f"{noun} {done:,}" + (f"/{total:,}" if total else ""))

    return show
