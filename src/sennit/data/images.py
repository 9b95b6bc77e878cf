"""`Images`: the pictures in several files as one sequence."""

import bisect
import itertools
import os
from collections.abc import Iterable

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.formats import open_file
from sennit.data.pixels import with_channels
from sennit.data.sources import ImageSource, Opened
from sennit.data.stacks import Stack


class Images:
    """Image files, pages of TIFF files and stacks in array files, in order. Each is decoded when it is read.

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
    return source if isinstance(source, ImageSource) else Stack(name, source)
