"""Arrays of three or four axes as stacks of images."""

import logging
import math

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.pixels import over_background, require_size, scaled, white_level
from sennit.data.sources import RowSource

_VALUES_AT_ONCE = 1 << 20


class Stack:
    """The images in one array, as an `ImageSource`."""

    def __init__(self, name: str, array: RowSource) -> None:
        self._name = name
        self._array = array
        self._axes = _axes(name, array.shape)
        sizes = dict(zip(self._axes, array.shape))
        require_size(name, sizes["h"], sizes["w"])
        self._white = white_level(array.dtype, self._largest)
        if self._axes == "nhw":
            self._warn_if_doubtful()

    def __len__(self) -> int:
        return 1 if self._axes == "hwc" else self._array.shape[0]

    def name(self, index: int) -> str:
        return self._name if self._axes == "hwc" else f"{self._name}[{index}]"

    def read(self, index: int) -> np.ndarray:
        if self._axes == "hwc":
            samples = self._stretch(0, self._array.shape[0])
        else:
            samples = np.atleast_3d(self._stretch(index, 1)[0])
        if self._axes == "nchw":
            samples = np.moveaxis(samples, 0, -1)
        name = self.name(index)
        return over_background(name, scaled(name, samples, self._white))

    def _stretch(self, first: int, count: int) -> np.ndarray:
        with reading(self._name):
            return self._array[np.arange(first, min(first + count, self._array.shape[0]))]

    def _largest(self) -> int:
        count, *image_shape = self._array.shape
        step = max(1, _VALUES_AT_ONCE // math.prod(image_shape))
        return max(self._stretch(first, step).max() for first in range(0, count, step))

    def _warn_if_doubtful(self) -> None:
        if len(self) == 3:
            logging.getLogger("sennit").warning(
                "%s of shape %s is read as three grey images. If it is one colour picture, put its channels last.",
                self._name,
                self._array.shape,
            )


def _axes(name: str, shape: tuple[int, ...]) -> str:
    """What each axis means. A size of four or less is taken for channels rather than for a side."""
    match shape:
        case (height, width, 3 | 4) if min(height, width) > 4:
            return "hwc"
        case (_, _, 1 | 2 | 3 | 4) | (_, 1, _) | (_, 1 | 3, _, 3 | 4):
            raise DataError(
                f"{name} has the ambiguous shape {shape}. Save a matrix as (samples, features), "
                "or images more than four pixels high and wide as (n, height, width, channels), or pass --rows."
            )
        case (_, _, _):
            return "nhw"
        case (_, _, _, 1 | 3 | 4):
            return "nhwc"
        case (_, 1 | 3, _, _):
            return "nchw"
    raise DataError(
        f"{name} has shape {shape}, but a stack of images is (n, height, width) or (n, height, width, channels) "
        "with 1, 3 or 4 channels. To read every axis but the last as rows, pass --rows."
    )
