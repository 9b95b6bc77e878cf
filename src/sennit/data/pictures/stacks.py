"""What a picture file holds: stacks of pages, with their stored values. A photo is a stack of one."""

import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.data.pictures.metadata import Metadata
from sennit.data.pixels import Encoding, upright

Pages = Iterable[tuple[int, np.ndarray]]
"""New pages `(h, w, samples)` in any order, each with its number in the file."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """Pages of one form on a grid. As a sequence it gives planes `(h, w, c)`: all the channels at one place."""

    read: Callable[[int], np.ndarray]  # From a page's number to its upright samples.
    page_shape: tuple[int, ...]  # `(h, w, samples)`
    dtype: np.dtype
    encoding: Encoding
    numbers: np.ndarray = dataclasses.field(default_factory=lambda: np.array(0))  # The grid, of the pages' numbers.
    axes: str = ""  # A letter for each axis of the grid. Along C and S lie channels.
    rows: "Stack | None" = None  # The file's own pages, if each is only a row of one of these.

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid of planes."""
        return tuple(size for axis, size in zip(self.axes, self.numbers.shape) if axis not in "CS") or (1,)

    @functools.cached_property
    def by_plane(self) -> np.ndarray:
        """The pages' numbers, with a row for each plane."""
        channels_last = np.argsort([axis in "CS" for axis in self.axes], kind="stable")
        return self.numbers.transpose(channels_last).reshape(len(self), -1)

    @property
    def channels(self) -> int:
        """How many a plane has, with alpha."""
        return self.by_plane.shape[1] * self.page_shape[2]

    @property
    def alphas(self) -> list[int]:
        """Which of a plane's channels are alpha."""
        return [channel for channel in range(self.channels) if channel % self.page_shape[2] in self.encoding.alphas]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: int) -> np.ndarray:
        pages = [self.read(number) for number in self.by_plane[index].tolist()]
        return pages[0] if len(pages) == 1 else np.concatenate(pages, axis=-1)

    def pages(self, planes: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Cut new planes into `Pages`."""
        for numbers, plane in zip(self.by_plane.tolist(), planes, strict=True):
            yield from zip(numbers, np.split(plane, len(numbers), axis=-1))


class PictureFile(NamedTuple):
    """A file's stacks, and what is needed to store them in the same way again."""

    path: Path
    format: str  # Pillow's name for it, or "NPY".
    stacks: Sequence[Stack]
    metadata: Metadata = Metadata()
    is_animated: bool = False  # Then only the first frame is here.


def photo(
    path: Path, format: str, samples: np.ndarray, encoding: Encoding, metadata: Metadata, is_animated: bool
) -> PictureFile:
    """A file whose one page has been decoded."""
    orientation = metadata.orientation()
    page = upright(np.atleast_3d(samples), orientation)
    stack = Stack(lambda number: page, page.shape, page.dtype, encoding)
    return PictureFile(path, format, [stack], metadata.upright(orientation), is_animated)


def in_order(pages: Pages, numbers: Iterable[int], folder: Path) -> Iterator[np.ndarray]:
    """The pages with these `numbers`. Early ones wait on the disk, since a file may keep its channels far apart."""
    coming = iter(pages)
    waiting: dict[int, int] = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for wanted in numbers:
            if wanted in waiting:
                file.seek(waiting.pop(wanted))
                yield np.load(file)
                if not waiting:
                    file.truncate(0)
                continue
            for number, page in coming:
                if number == wanted:
                    yield page
                    break
                waiting[number] = file.seek(0, os.SEEK_END)
                np.save(file, np.ascontiguousarray(page))
