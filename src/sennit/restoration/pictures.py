"""Between a user's picture, in its own type and with its alpha, and the float32 planes that are restored."""

import numpy as np

from sennit.core.types import ArrayInput
from sennit.unsup.preprocessing.samples import require_real

LARGEST_PATCH = 8
# Beyond this, a sum of squares could overflow float32.
_LARGEST_VALUE = 1e15
# Brightness and two colour differences. The rows are orthonormal, so white noise stays white.
_OPPONENTS = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


def checked_picture(name: str, image: ArrayInput) -> np.ndarray:
    """`image` as a NumPy array that the function `name` can restore."""
    picture = np.asarray(image)
    require_real(f"The image of {name}", picture)
    if picture.dtype.kind == "b" or not np.can_cast(picture.dtype, np.longdouble):
        raise TypeError(f"{name} needs an image of integers or floats, not of {picture.dtype}.")
    if picture.ndim not in (2, 3) or np.atleast_3d(picture).shape[2] not in (1, 2, 3, 4):
        raise ValueError(
            f"{name} needs one image, (h, w) or (h, w, c) with 1 to 4 channels last, but got shape {picture.shape}."
        )
    height, width = picture.shape[:2]
    if min(height, width) < LARGEST_PATCH:
        raise ValueError(f"The image is {height}×{width}, smaller than a patch of {LARGEST_PATCH}×{LARGEST_PATCH}.")
    return picture


def colors_of(picture: np.ndarray) -> np.ndarray:
    """A view `(h, w, 1)` or `(h, w, 3)`. Of two or four channels, the last is alpha."""
    channels = np.atleast_3d(picture)
    return channels[..., :3] if channels.shape[2] >= 3 else channels[..., :1]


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
    if len(planes) == 1:
        return planes
    return np.einsum("ij,j...->i...", matrix, planes, order="C")
