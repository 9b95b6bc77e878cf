"""Working on a large picture one tile at a time, so that the memory needed does not grow with it."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

TILE = 1024
# Farther than a patch is sought, so that a pixel at a tile's edge has all the company it would have with no tiles.
MARGIN = 40

Region = tuple[slice, slice]
Advance = Callable[[float], None]


class Tile(NamedTuple):
    """A part of a picture."""

    core: Region  # The pixels that this tile is responsible for.
    context: Region  # Those with their margin.
    core_in_context: Region


def tiles(height: int, width: int, planes: int = 1) -> list[Tile]:
    """Tiles of nearly equal size whose cores cover the picture once, row by row. Those of many planes are smaller."""
    side = TILE / math.sqrt(max(planes / 3, 1))
    spans = itertools.product(_spans(height, side), _spans(width, side))
    return [Tile(*zip(down, across)) for down, across in spans]


def _spans(length: int, side: float) -> Iterator[tuple[slice, slice, slice]]:
    count = math.ceil(length / side)
    for start, stop in itertools.pairwise(length * n // count for n in range(count + 1)):
        first = max(start - MARGIN, 0)
        yield slice(start, stop), slice(first, min(stop + MARGIN, length)), slice(start - first, stop - first)


def silently(share: float) -> None:
    """The `Advance` that shows nothing."""


def part_of(advance: Advance, share: float) -> Advance:
    """For a step that is this share of the work."""
    return lambda done: advance(share * done)


@contextlib.contextmanager
def progress(title: str, show: bool | None) -> Iterator[Advance]:
    """A function to call with each share of the work that is done. By default, a terminal gets a bar."""
    if show is None:
        show = sys.stderr.isatty()
    if not show:
        yield silently
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.advance(task, share)
        bar.update(task, completed=1)
