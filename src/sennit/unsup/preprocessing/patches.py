"""Cutting square patches from images and putting them back, in NumPy."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sennit.core.errors import require_sizes
from sennit.core.types import ArrayInput
from sennit.unsup.preprocessing.samples import require_unmasked

_DRAWS_AT_ONCE = 4096
_MOST_DRAWS_PER_PATCH = 1000
# The search for patches with contrast may fail this many times over before it gives up.
_PATIENCE = 20


def sample_patches(
    images: ArrayInput | Sequence[ArrayInput],
    size: int,
    count: int,
    *,
    seed: int | np.random.Generator = 0,
    min_std: float = 0.0,
) -> np.ndarray:
    """Cut patches at random, every position in every image being equally likely.

    Args:
        images: One image, `(h, w)` or `(h, w, c)`; a stack `(n, h, w, c)`; or a list of images of any sizes.
            A 3-D array is one image, so pass a grey stack as `stack[..., None]`.
        size: The side of a patch.
        count: How many patches to return.
        seed: A number, or a generator to draw from.
        min_std: If positive, keep only patches whose standard deviation exceeds it.

    Returns:
        Patches `(count, size, size, c)` in the images' dtype.

    Raises:
        ValueError: If an image is smaller than a patch, or fewer than one patch in a thousand passes `min_std`.

    Example:
        >>> sample_patches([jnp.ones((20, 30)), jnp.ones((8, 8))], 8, 100).shape
        (100, 8, 8, 1)
    """
    require_sizes("sample_patches", size=size)
    if count != 0:
        require_sizes("sample_patches", count=count)
    if not min_std >= 0:
        raise ValueError(f"sample_patches: min_std must be zero or positive, got {min_std}.")

    if isinstance(images, list | tuple):
        windows = [_windows(_as_stack(image, size, f"Image {i}"), size) for i, image in enumerate(images)]
    else:
        windows = [_windows(_as_stack(images, size, "The image"), size)]
    if not any(len(view) for view in windows):
        raise ValueError("sample_patches needs at least one image.")
    channels = {view.shape[-1] for view in windows}
    if len(channels) > 1:
        raise ValueError(f"The images must have one number of channels, but have {sorted(channels)}.")

    rng = np.random.default_rng(seed)
    if min_std == 0 or count == 0:
        return _draw(windows, count, rng)
    return _draw_with_contrast(windows, count, rng, min_std)


def grid_patches(image: ArrayInput, size: int, stride: int | None = None, *, cover: bool = False) -> np.ndarray:
    """Cut the patches on a regular grid, row by row.

    Args:
        image: `(h, w)` or `(h, w, c)`, or a stack `(n, h, w, c)`, whose images follow one another.
        size: The side of a patch.
        stride: The step from one patch to the next. By default it is `size`, so they do not overlap.
        cover: Where the grid stops short of the bottom or the right edge, add a row or a column of patches that
            end at that edge.

    Returns:
        A copy of the patches, `(patches, size, size, c)`, in the image's dtype.

    Example:
        >>> grid_patches(jnp.arange(8).reshape(2, 4), 2)[..., 0].tolist()
        [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    """
    if stride is None:
        stride = size
    require_sizes("grid_patches", size=size, stride=stride)
    stack = _as_stack(image, size, "The image")
    windows = _windows(stack, size)
    if cover:
        tops, lefts = (grid_starts(length, size, stride, cover=True) for length in stack.shape[1:3])
        patches = windows[:, tops[:, None], lefts]
    else:
        patches = windows[:, ::stride, ::stride].copy()
    return patches.reshape(-1, *windows.shape[3:])


def assemble_patches(patches: ArrayInput, shape: Sequence[int], stride: int | None = None) -> np.ndarray:
    """Put the patches of `grid_patches` back, averaging them where they overlap.

    Args:
        patches: `(patches, size, size, c)` or `(patches, size, size)`, cut with or without `cover`.
        shape: The shape of what they were cut from: `(h, w)`, `(h, w, c)` or `(n, h, w, c)`.
        stride: The stride that they were cut with; by default, their size.

    Returns:
        An array of that shape, in at least float32.

    Raises:
        ValueError: If some pixel lies in no patch. Cutting with `cover=True` reaches the edges.

    Example:
        >>> image = jnp.arange(35.0).reshape(5, 7)
        >>> patches = grid_patches(image, 3, 2, cover=True)
        >>> bool((assemble_patches(patches, image.shape, 2) == image).all())
        True
    """
    require_unmasked("The array of patches", patches)
    patches = np.asarray(patches)
    if patches.ndim == 3:
        patches = patches[..., None]
    if patches.ndim != 4 or patches.shape[1] != patches.shape[2]:
        raise ValueError(f"assemble_patches needs patches (patches, size, size, c), got shape {patches.shape}.")
    _, size, _, channels = patches.shape
    if stride is None:
        stride = size
    require_sizes("assemble_patches", stride=stride)

    shape = tuple(shape)
    if len(shape) == 2 and channels > 1:
        shape = (*shape, channels)
    total = _as_stack(np.zeros(shape, np.result_type(patches.dtype, float)), size, "The image")
    images, height, width, _ = total.shape
    if total.shape[-1] != channels:
        raise ValueError(f"assemble_patches: patches of {channels} channels cannot make an image of shape {shape}.")
    tops, lefts = _covering_grid(len(patches), total.shape, size, stride)

    grid = patches.reshape(images, len(tops), len(lefts), size, size, channels)
    overlaps = np.zeros((height, width, 1))
    for row, column in np.ndindex(size, size):
        rows, columns = np.ix_(tops + row, lefts + column)
        total[:, rows, columns] += grid[:, :, :, row, column]
        overlaps[rows, columns] += 1
    total /= overlaps
    return total.reshape(shape).astype(np.result_type(patches.dtype, np.float32), copy=False)


def grid_starts(length: int, size: int, stride: int, *, cover: bool) -> np.ndarray:
    """Where the patches of a grid begin along one axis."""
    starts = np.arange(0, length - size + 1, stride)
    if cover and starts[-1] + size < length:
        return np.append(starts, length - size)
    return starts


def _covering_grid(count: int, shape: tuple[int, ...], size: int, stride: int) -> list[np.ndarray]:
    """The first rows and columns of `count` patches that cover a stack of images, or the reason why they cannot."""
    images, height, width, _ = shape
    covering = [grid_starts(length, size, stride, cover=True) for length in (height, width)]
    if any(np.diff(starts).max(initial=0) > size for starts in covering):
        raise ValueError(f"assemble_patches: a stride of {stride} leaves gaps between patches of {size}×{size}.")
    needed = images * math.prod(map(len, covering))
    if count != needed:
        raise ValueError(
            f"assemble_patches: it takes {needed} patches of {size}×{size} at a stride of {stride} to cover "
            f"{height}×{width} pixels, but there are {count}. Cut them with grid_patches(image, {size}, {stride}, "
            "cover=True)."
        )
    return covering


def _as_stack(images: ArrayInput, size: int, name: str) -> np.ndarray:
    """A view `(n, h, w, c)` of images in which a patch fits."""
    require_unmasked(name, images)
    stack = np.asarray(images)
    if stack.ndim not in (2, 3, 4):
        raise ValueError(f"{name} must have shape (h, w), (h, w, c) or (n, h, w, c), got {stack.shape}.")
    if stack.ndim < 4:
        stack = np.atleast_3d(stack)[None]
    _, height, width, _ = stack.shape
    if min(height, width) < size:
        raise ValueError(f"{name} is {height}×{width}, smaller than a patch of {size}×{size}.")
    return stack


def _windows(stack: np.ndarray, size: int) -> np.ndarray:
    """A view `(n, rows, columns, size, size, c)` of every patch."""
    windows = sliding_window_view(stack, (size, size), axis=(1, 2))  # type: ignore[call-overload]
    return np.moveaxis(windows, 3, -1)


def _draw(windows: list[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """Number the positions of all images end to end, draw numbers, then visit each image once for its share."""
    firsts = np.cumsum([0, *(math.prod(view.shape[:3]) for view in windows)])
    positions = rng.integers(firsts[-1], size=count)
    order = np.argsort(positions)
    bounds = np.searchsorted(positions[order], firsts)

    dtype = np.result_type(*{view.dtype for view in windows})
    patches = np.empty((count, *windows[0].shape[3:]), dtype)
    for i in np.flatnonzero(np.diff(bounds)):
        share = order[bounds[i] : bounds[i + 1]]
        corners = np.unravel_index(positions[share] - firsts[i], windows[i].shape[:3])
        patches[share] = windows[i][corners]
    return patches


def _draw_with_contrast(windows: list[np.ndarray], count: int, rng: np.random.Generator, min_std: float) -> np.ndarray:
    kept = []
    found = drawn = 0
    while found < count:
        if drawn > _MOST_DRAWS_PER_PATCH * (found + _PATIENCE):
            raise ValueError(
                f"Only {found} of {drawn} patches have a standard deviation above {min_std}. Lower min_std."
            )
        patches = _draw(windows, _DRAWS_AT_ONCE, rng)
        deviations = patches.std(axis=(1, 2, 3), dtype=np.result_type(patches.dtype, float)).real
        kept.append(patches[deviations > min_std])
        found += len(kept[-1])
        drawn += len(patches)
    return np.concatenate(kept)[:count]
