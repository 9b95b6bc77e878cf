"""`Images`: the pictures in several files as one sequence."""

import bisect
import itertools
import logging
import math
import os
from collections.abc import Iterable

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.formats import open_file
from sennit.data.pixels import over_background, plain_encoding, require_size, white_level, with_channels
from sennit.data.sources import ImageSource, Opened, RowSource

_VALUES_AT_ONCE = 1 << 20


class Images:
    """Image files, each page and channel of TIFF files, and stacks in array files, in order. Each is decoded when read.

    Args:
        files: Files that each hold one picture or several. `open_data` takes folders too.
    """

    def __init__(self, files: Iterable[str | os.PathLike[str] | Opened]) -> None:
        self._sources = [_pictures(file) for file in files]
        self._starts = list(itertools.accumulate(map(len, self._sources), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        """What to call a picture in a message.

        Args:
            index: The picture's number among all the files' pictures.

        Returns:
            Its file, with its page or its index in a stack.
        """
        source, place = self._find(index)
        return source.name(place)

    def read(self, index: int, *, color: bool | None = None) -> np.ndarray:
        """Decode a picture, and turn it upright.

        Args:
            index: The picture's number among all the files' pictures.
            color: True for three channels and False for one. By default it has as many as the file.

        Returns:
            Float32 pixels `(h, w, 1)` or `(h, w, 3)`. Integers are scaled to 0..1, transparent pixels lie over
            mid-grey, and pixels that the file marks as missing are NaN.
        """
        source, place = self._find(index)
        name = source.name(place)
        with reading(name):
            pixels = np.asarray(source.read(place))
        if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3) or pixels.dtype.kind != "f":
            raise DataError(
                f"The reader of {name} gave {pixels.dtype} of shape {pixels.shape}, not floats (h, w, 1) or (h, w, 3)."
            )
        pixels = pixels.astype(np.float32, copy=False)
        if color is not None:
            pixels = with_channels(pixels, color=color)
        return np.ascontiguousarray(pixels)

    def _find(self, index: int) -> tuple[ImageSource, int]:
        index = range(len(self))[index]
        file = bisect.bisect_right(self._starts, index) - 1
        return self._sources[file], index - self._starts[file]


def _pictures(file: str | os.PathLike[str] | Opened) -> ImageSource:
    name, source = file if isinstance(file, Opened) else open_file(file)
    return source if isinstance(source, ImageSource) else _ArrayImages(name, source)


class _ArrayImages:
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
        return over_background(plain_encoding(samples.shape[2]).light(self.name(index), samples, self._white))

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
                "or images more than four pixels high and wide as (n, height, width, channels), or pass `rows=True`."
            )
        case (_, _, _):
            return "nhw"
        case (_, _, _, 1 | 3 | 4):
            return "nhwc"
        case (_, 1 | 3, _, _):
            return "nchw"
    raise DataError(
        f"{name} has shape {shape}, but a stack of images is (n, height, width) or (n, height, width, channels) "
        "with 1, 3 or 4 channels. To read every axis but the last as rows, pass `rows=True`."
    )
