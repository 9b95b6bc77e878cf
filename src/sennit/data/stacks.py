"""Arrays of three or four axes as stacks of images."""

import logging

import numpy as np

from sennit.data.errors import DataError
from sennit.data.pixels import over_background, require_size, scaled, white_level, with_channels
from sennit.data.stored import StoredArray


class Stack:
    """The images in one array file, read one at a time."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self._axes = _axes(array.name, array.shape)
        require_size(array.name, *(array.shape[self._axes.index(axis)] for axis in "hw"))
        self._white = white_level(array.dtype, array.largest)

    def __len__(self) -> int:
        return 1 if self._axes == "hwc" else self._array.shape[0]

    def name(self, i: int) -> str:
        return self._array.name if self._axes == "hwc" else f"{self._array.name}[{i}]"

    def read(self, i: int, *, color: bool) -> np.ndarray:
        if self._axes == "hwc":
            samples = self._array.take(np.arange(self._array.shape[0]))
        else:
            samples = np.atleast_3d(self._array.take(np.array([i]))[0])
        if self._axes == "nchw":
            samples = np.moveaxis(samples, 0, -1)
        return with_channels(over_background(self.name(i), scaled(self.name(i), samples, self._white)), color=color)


def _axes(name: str, shape: tuple[int, ...]) -> str:
    """What each axis means. A size of four or less is taken for channels rather than for a side."""
    match shape:
        case (height, width, 3 | 4) if min(height, width) > 4:
            return "hwc"
        case (_, _, 1 | 2 | 3 | 4) | (_, 1, _) | (_, 1 | 3, _, 3 | 4):
            raise DataError(
                f"{name} has the ambiguous shape {shape}. Save a matrix as (samples, features), "
                "or images more than four pixels high and wide as (n, height, width, channels)."
            )
        case (count, _, _):
            if count == 3:
                logging.getLogger("sennit").warning(
                    "%s of shape %s is read as three grey images. If it is one colour picture, put its channels last.",
                    name,
                    shape,
                )
            return "nhw"
        case (_, _, _, 1 | 3 | 4):
            return "nhwc"
        case (_, 1 | 3, _, _):
            return "nchw"
    raise DataError(
        f"{name} has shape {shape}, but a stack of images is (n, height, width) or (n, height, width, channels) "
        "with 1, 3 or 4 channels."
    )
