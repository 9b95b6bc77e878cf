"""Cutting square patches from images, in NumPy."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sennit.core.errors import require_sizes

_DRAWS_AT_ONCE = 4096
_MOST_DRAWS_PER_PATCH = 1000


def sample_patches(
    images: Any, size: int, count: int, *, seed: int | np.random.Generator = 0, min_std: float = 0.0
) -> np.ndarray:
    """`count` random patches `(count, size, size, c)` in the images' dtype, every position being equally likely.

    `images` is one image, `(h, w)` or `(h, w, c)`; a stack `(n, h, w, c)`; or a list of images of any sizes.
    A 3-D array is one image, so pass a grey stack as `stack[..., None]`. With a positive `min_std`, only patches
    whose standard deviation exceeds it are kept; if fewer than one in a thousand do, that is a `ValueError`.

    >>> sample_patches([jnp.ones((20, 30)), jnp.ones((8, 8))], 8, 100).shape
    (100, 8, 8, 1)
    """
    require_sizes("sample_patches", size=size, count=1 if count == 0 else count)
    if not min_std >= 0:
        raise ValueError(f"sample_patches: min_std must be zero or positive, got {min_std}.")
    if isinstance(images, list | tuple):
        windows = [_windows(image, size, f"Image {i}") for i, image in enumerate(images)]
    else:
        windows = [_windows(images, size, "The image")]
    if not any(map(len, windows)):
        raise ValueError("sample_patches needs at least one image.")
    if len(channels := {view.shape[-1] for view in windows}) > 1:
        raise ValueError(f"The images must have one number of channels, but have {sorted(channels)}.")
    rng = np.random.default_rng(seed)
    if min_std == 0 or count == 0:
        return _draw(windows, count, rng)
    kept, found, drawn = [], 0, 0
    while found < count:
        if drawn > _MOST_DRAWS_PER_PATCH * (found + 20):
            raise ValueError(
                f"Only {found} of {drawn} patches have a standard deviation above {min_std}. Lower min_std."
            )
        patches = _draw(windows, _DRAWS_AT_ONCE, rng)
        kept.append(patches[patches.std(axis=(1, 2, 3), dtype=float) > min_std])
        found, drawn = found + len(kept[-1]), drawn + len(patches)
    return np.concatenate(kept)[:count]


def grid_patches(image: Any, size: int, stride: int | None = None) -> np.ndarray:
    """The whole patches `(n, size, size, c)` of an image on a grid, row by row. By default they do not overlap.

    >>> grid_patches(jnp.arange(8).reshape(2, 4), 2)[..., 0].tolist()
    [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    """
    stride = size if stride is None else stride
    require_sizes("grid_patches", size=size, stride=stride)
    windows = _windows(image, size, "The image")[:, ::stride, ::stride]
    return windows.copy().reshape(-1, *windows.shape[3:])


def _windows(images: Any, size: int, name: str) -> np.ndarray:
    """A view `(n, rows, columns, size, size, c)` of every patch."""
    images = np.asarray(images)
    if images.ndim not in (2, 3, 4):
        raise ValueError(f"{name} must have shape (h, w), (h, w, c) or (n, h, w, c), got {images.shape}.")
    stack = images if images.ndim == 4 else np.atleast_3d(images)[None]
    if min(stack.shape[1:3]) < size:
        raise ValueError(f"{name} is {stack.shape[1]}×{stack.shape[2]}, smaller than a patch of {size}×{size}.")
    return np.moveaxis(sliding_window_view(stack, (size, size), axis=(1, 2)), 3, -1)  # type: ignore[call-overload]


def _draw(windows: list[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    starts = np.cumsum([0, *(np.prod(view.shape[:3]) for view in windows)])
    positions = rng.integers(starts[-1], size=count)
    order = np.argsort(positions)
    bounds = np.searchsorted(positions[order], starts)
    patches = np.empty((count, *windows[0].shape[3:]), np.result_type(*{view.dtype for view in windows}))
    for i in np.flatnonzero(np.diff(bounds)):
        places = order[bounds[i] : bounds[i + 1]]
        patches[places] = windows[i][np.unravel_index(positions[places] - starts[i], windows[i].shape[:3])]
    return patches
