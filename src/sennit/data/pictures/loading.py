"""The one reader of picture files."""

import functools
import math
from pathlib import Path

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.pictures import png, tiff
from sennit.data.pictures.photos import read_photo
from sennit.data.pictures.stacks import PictureFile, Stack
from sennit.data.pixels import Encoding, over_background, require_size, white_level


def load_picture(path: Path) -> PictureFile:
    """A file's stored values. Its first bytes choose the decoder, since downloads are often misnamed."""
    start = _start(path)
    if start.startswith(tiff.SIGNATURES):
        return tiff.read_tiff(path)
    with reading(path), tiff.decoder_logs():
        return png.read_png(path) if start == png.SIGNATURE else read_photo(path)


def map_array(path: Path) -> np.ndarray:
    """The array in a `.npy` file, still on the disk."""
    with reading(path):
        return np.lib.format.open_memmap(path, "r")


def load_array(path: Path, axes: str) -> PictureFile:
    """A `.npy` file as a stack, with a letter in `axes` for each axis. No channel is alpha, since none says so."""
    array = map_array(path)
    grid, found, last = axes.partition("YX")
    if len(axes) != array.ndim or not found or last not in ("", "C", "S") or {"X", "Y"} & {*grid}:
        raise DataError(
            f"{path} has shape {array.shape}, which `axes={axes}` does not fit. "
            "Give a letter for each axis, ending in YX, or in YXC if the channels are last."
        )
    if not array.size:
        raise DataError(f"{path} is empty: its shape is {array.shape}.")
    grid_shape, page_shape = array.shape[: len(grid)], (*array.shape[len(grid) :], 1)[:3]
    require_size(path, *page_shape[:2])
    dtype = array.dtype.newbyteorder("=")

    def read(number: int) -> np.ndarray:
        # Mapped anew for each page, since what has been read through a mapping counts as the process's memory.
        return np.array(map_array(path)[np.unravel_index(number, grid_shape)], dtype, order="C").reshape(page_shape)

    numbers = np.arange(math.prod(grid_shape)).reshape(grid_shape)
    encoding = Encoding("rgb" if page_shape[2] == 3 else "grey")
    return PictureFile(path, "NPY", [Stack(read, page_shape, dtype, encoding, numbers, grid)])


class Pictures:
    """A picture file as an `ImageSource`, with an image for each page, or for each channel of one that is no colour."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Other formats have one image, and are not decoded until that is asked for.
        self._stacks = load_picture(path).stacks if _start(path).startswith(tiff.SIGNATURES) else []
        self._views = [
            (number, view, stack)
            for stack in self._stacks
            for number in stack.numbers.ravel().tolist()
            for view in range(len(stack.encoding.views(stack.page_shape[2])))
        ]
        self._views.sort(key=lambda place: place[:2])

    def __len__(self) -> int:
        return len(self._views) or 1

    def name(self, index: int) -> str:
        if len(self) == 1:
            return str(self._path)
        number, view, stack = self._views[index]
        channel = f", channel {view + 1}" if len(stack.encoding.views(stack.page_shape[2])) > 1 else ""
        return f"{self._path} (page {number + 1}{channel})"

    def read(self, index: int) -> np.ndarray:
        number, view, stack = self._views[index] if self._views else (0, 0, load_picture(self._path).stacks[0])
        white = stack.encoding.white or white_level(stack.dtype, lambda: self._largest)
        return over_background(stack.encoding.light(self.name(index), stack.read(number), white, view))

    @functools.cached_property
    def _largest(self) -> int:
        """Of all the pages, so that a value means the same on each."""
        pages = ((s.encoding, s.read(n)) for s in self._stacks if s.dtype.kind in "iu" for n in s.numbers.flat)
        return max(int(page.max(initial=0, where=~encoding.holes(page))) for encoding, page in pages)


def _start(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(len(png.SIGNATURE))
