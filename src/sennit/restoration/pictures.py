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
OPPONENTS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
_SMOOTHING_SWEEPS = 8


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


def valid_entries(plane: np.ndarray, alpha: bool) -> np.ndarray:
    """Which entries of `colors_of(plane, alpha)` are finite and visible."""
    is_finite = np.isfinite(colors_of(plane, alpha))
    return is_finite & (plane[..., -1:] != 0) if alpha else is_finite


def value_range(values: np.ndarray, is_valid: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest of the valid values, or zeros if there are none."""
    if not is_valid.any():
        return 0.0, 0.0
    some = values[np.unravel_index(is_valid.argmax(), is_valid.shape)]
    return float(values.min(where=is_valid, initial=some)), float(values.max(where=is_valid, initial=some))


def to_volume(values: np.ndarray, origin: float, unit: float) -> np.ndarray:
    """(values − origin) / unit in float32, with the channels first."""
    scaled = (np.moveaxis(values, -1, 0) - origin) / unit
    return np.ascontiguousarray(scaled.clip(-_LARGEST_VALUE, _LARGEST_VALUE), np.float32)


def to_pixels(values: np.ndarray, dtype: np.dtype, low: float, high: float) -> np.ndarray:
    """Float64 values, kept between `low` and `high`, as the nearest numbers of the picture's type."""
    values = values.clip(low, high)
    return (np.rint(values) if dtype.kind in "iu" else values).astype(dtype)


def mixed(matrix: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """New channels, each a row of `matrix` times the old ones."""
    flat = np.ascontiguousarray(volume).reshape(len(volume), -1)  # For which einsum has a vectorised loop.
    return np.einsum("ij,jk->ik", matrix.astype(volume.dtype, order="C"), flat).reshape(-1, *volume.shape[1:])


def smooth_fill(planes: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Fill the holes of planes `(..., h, w)` from a filled copy at half the size, then even them out."""
    from scipy.ndimage import uniform_filter

    height, width = planes.shape[-2:]
    if is_known.all() or height == width == 1:
        return planes
    counts = _block_sums(is_known.astype(np.float32))
    means = _block_sums(np.where(is_known, planes, 0)) / np.maximum(counts, 1)
    coarse = smooth_fill(means, counts > 0)

    filled = np.where(is_known, planes, coarse.repeat(2, axis=-2).repeat(2, axis=-1)[..., :height, :width])
    for _ in range(_SMOOTHING_SWEEPS):
        filled = np.where(is_known, planes, uniform_filter(filled, 3, axes=(-2, -1)))
    return np.ascontiguousarray(filled)


def _block_sums(planes: np.ndarray) -> np.ndarray:
    """Over blocks of 2×2."""
    even = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(0, length % 2) for length in planes.shape[-2:]])
    return even[..., ::2, ::2] + even[..., ::2, 1::2] + even[..., 1::2, ::2] + even[..., 1::2, 1::2]
