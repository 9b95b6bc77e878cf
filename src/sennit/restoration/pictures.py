"""Between a user's array, with its axes, type and alpha, and the float32 planes that are restored."""

import math
from typing import Protocol

import numpy as np

from sennit.core.types import ArrayInput
from sennit.unsup.preprocessing.samples import require_real

LARGEST_PATCH = 8
# Beyond this, a sum of squares could overflow float32.
_LARGEST_VALUE = 1e15
# Brightness and two colour differences. The rows are orthonormal, so white noise stays white.
_OPPONENTS = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


class Planes(Protocol):
    """Pictures `(h, w)` or `(h, w, c)` of one shape and type, which may be read only when they are asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


def default_axes(shape: tuple[int, ...]) -> str:
    """The axes of an array that does not name them. A short first axis before a long last one counts planes."""
    if len(shape) not in (2, 3):
        raise ValueError(
            f"An array of shape {shape} is not one image, (h, w) or (h, w, c). Name the axes of a stack, as in "
            '`axes="ZCYX"`.'
        )
    if len(shape) == 2:
        return "YX"
    return "ZYX" if shape[2] >= max(shape[0], LARGEST_PATCH) else "YXC"


class Stack:
    """An array with named axes, as a sequence of planes `(h, w, c)`."""

    def __init__(self, array: np.ndarray, axes: str | None) -> None:
        names = default_axes(array.shape) if axes is None else axes.upper()
        if len(names) != array.ndim or len(set(names)) != len(names) or not {"Y", "X"} <= set(names):
            raise ValueError(
                f"`axes=` must have a different letter for each axis of the shape {array.shape}, with Y and X among "
                f"them, but it is {axes!r}."
            )
        if not array.size:
            raise ValueError(f"The image is empty: its shape is {array.shape}.")
        outer = [axis for axis, name in enumerate(names) if name not in "YXCS"]
        self._view = array.transpose(*outer, *(names.index(name) for name in "YXCS" if name in names))
        self.shape = self._view.shape[: len(outer)]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: int) -> np.ndarray:
        plane = self._view[np.unravel_index(index, self.shape)]
        return plane.reshape(*plane.shape[:2], -1)

    def __setitem__(self, index: int, plane: np.ndarray) -> None:
        target = self._view[np.unravel_index(index, self.shape)]
        target[...] = plane.reshape(target.shape)


def numbers(name: str, image: ArrayInput) -> np.ndarray:
    """`image` as a NumPy array of a type that the function `name` can restore."""
    array = np.asarray(image)
    require_real(f"The image of {name}", array)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} needs an image of integers or floats, not of {array.dtype}.")
    return array


def checked_plane(name: str, image: ArrayInput, alpha: bool) -> np.ndarray:
    """One picture, `(h, w)` or `(h, w, c)`, that the function `name` can restore."""
    plane = numbers(name, image)
    if plane.ndim not in (2, 3):
        raise ValueError(f"{name} needs planes of shape (h, w) or (h, w, c), not {plane.shape}.")
    height, width, channels = np.atleast_3d(plane).shape
    if min(height, width) < LARGEST_PATCH:
        raise ValueError(f"The image is {height}×{width}, smaller than a patch of {LARGEST_PATCH}×{LARGEST_PATCH}.")
    if channels <= alpha:
        raise ValueError("With `alpha=True` the last channel is alpha, and the image has no other.")
    return plane


def colors_of(plane: np.ndarray, alpha: bool) -> np.ndarray:
    """A view `(h, w, c)` of the channels that are not alpha."""
    channels = np.atleast_3d(plane)
    return channels[..., :-1] if alpha else channels


def to_planes(colors: np.ndarray, origin: float, unit: float) -> np.ndarray:
    """(colors − origin) / unit as float32 planes `(channels, h, w)`."""
    scaled = (np.moveaxis(colors, -1, 0).astype(np.float64) - origin) / unit
    return np.ascontiguousarray(scaled.clip(-_LARGEST_VALUE, _LARGEST_VALUE), np.float32)


def to_pixels(values: np.ndarray, dtype: np.dtype, low: float, high: float) -> np.ndarray:
    """Float64 values, kept between `low` and `high`, as the nearest numbers of the picture's type."""
    values = values.clip(low, high)
    return (np.rint(values) if dtype.kind in "iu" else values).astype(dtype)


def to_opponents(planes: np.ndarray) -> np.ndarray:
    """Red, green and blue are much alike. Their brightness and differences are not, so each can be shrunk alone."""
    return _mixed(_OPPONENTS, planes)


def from_opponents(planes: np.ndarray) -> np.ndarray:
    """Undo `to_opponents`."""
    return _mixed(_OPPONENTS.T, planes)


def _mixed(matrix: np.ndarray, planes: np.ndarray) -> np.ndarray:
    if len(planes) != 3:
        return planes
    return np.einsum("ij,j...->i...", matrix, planes, order="C")
