"""The pixels that a mask file marks for `inpaint`."""

from pathlib import Path

import numpy as np

from sennit.data.errors import DataError
from sennit.data.pictures.loading import Pictures, load_array, load_picture, map_array
from sennit.data.pictures.stacks import Stack
from sennit.data.pixels import with_channels

# So little of the way to white counts as marked: the faint edge of a letter spoils a fill too.
_FAINTEST = 0.01


class Mask:
    """For each plane of `stack`, booleans `(h, w, 1)` or `(h, w, c)` that are true for the pixels to fill."""

    def __init__(self, path: Path, stack: Stack, invert: bool) -> None:
        self._path, self._stack = path, stack
        is_array = path.suffix.lower() == ".npy"
        self._pages = _ArrayPages(path, stack, invert) if is_array else _PaintedPages(path, invert)
        if len(self._pages) not in (1, len(stack), stack.numbers.size):
            raise DataError(
                f"{path} has {len(self._pages)} pages, but the image has {len(stack)} plane(s) on "
                f"{stack.numbers.size} page(s). Give one mask for all, or one for each."
            )
        self._in_file_order = np.sort(stack.numbers, axis=None)
        self._first = self._page(0)

    def __getitem__(self, plane: int) -> np.ndarray:
        if len(self._pages) in (1, len(self._stack)):
            return self._page(plane) if len(self._pages) > 1 else self._first
        pages = map(self._page, np.searchsorted(self._in_file_order, self._stack.by_plane[plane]).tolist())
        return np.dstack([np.broadcast_to(page, self._stack.page_shape) for page in pages])

    def _page(self, index: int) -> np.ndarray:
        page, (height, width, _) = self._pages[index], self._stack.page_shape
        if page.shape not in ((height, width, 1), (height, width, self._stack.channels)):
            shape = page.shape[:2] if page.shape[2] == 1 else page.shape
            raise DataError(f"{self._path}: The mask has shape {shape}, but the image is {height}×{width}.")
        return page


class _ArrayPages:
    """Whatever is not zero is marked."""

    def __init__(self, path: Path, stack: Stack, invert: bool) -> None:
        self._invert = invert
        shape = map_array(path).shape
        last = "YX" if len(shape) <= 2 or shape[-2:] == stack.page_shape[:2] else "YXC"
        [self._stack] = load_array(path, last.rjust(len(shape), "Q")).stacks

    def __len__(self) -> int:
        return len(self._stack)

    def __getitem__(self, index: int) -> np.ndarray:
        return (self._stack[index] != 0) != self._invert


class _PaintedPages:
    """The file's own extremes stand for black and white, which suits a mask of 0 and 1."""

    def __init__(self, path: Path, invert: bool) -> None:
        self._path, self._invert, self._pictures = path, invert, Pictures(path)
        extremes = [(levels.min(), levels.max()) for levels in map(self._levels, range(len(self)))]
        self._low, self._high = np.min(extremes), np.max(extremes)
        # A JPEG's ringing marks nothing, so it is cut halfway.
        self._threshold = 0.5 if load_picture(path).format == "JPEG" else _FAINTEST

    def __len__(self) -> int:
        return len(self._pictures)

    def __getitem__(self, index: int) -> np.ndarray:
        levels = self._levels(index)
        if self._low == self._high:
            return (levels > 0.5) != self._invert
        levels = (self._high - levels if self._invert else levels - self._low) / (self._high - self._low)
        if np.mean((levels > 0.1) & (levels < 0.9)) > 0.5:
            raise DataError(f"{self._path} is mostly grey, so it is no mask. Paint the pixels to fill white, on black.")
        return levels > self._threshold

    def _levels(self, index: int) -> np.ndarray:
        # GIS programs give a mask's black as its no-data value.
        return np.nan_to_num(with_channels(self._pictures.read(index), color=False))
