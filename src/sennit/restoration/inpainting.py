"""`inpaint`: shrink groups of like patches, put back the known pixels, and repeat more gently."""

import collections
import math
from collections.abc import Callable

import numpy as np

from sennit.core.types import ArrayInput
from sennit.restoration.groups import Grouping, reference_corners, shrink_groups
from sennit.restoration.pictures import (
    checked_plane,
    colors_of,
    from_opponents,
    to_opponents,
    to_pixels,
    to_planes,
)
from sennit.restoration.tiles import Advance, Tile, progress, tiles
from sennit.unsup.preprocessing.samples import require_unmasked

_GROUPING = Grouping(size=8, members=48, stride=7, radius=20)
# The noise that each pass assumes, in deviations of the known pixels.
_NOISE_LEVELS = np.geomspace(0.8, 0.07, 20).tolist()
# The share of its last change by which the estimate is carried on before each pass.
_MOMENTUM = 0.7
# The share of what a pass took from the known pixels that is added to them for the next.
_INSISTENCE = 0.7
_SMOOTHING_SWEEPS = 8
_EXTREME_SHARE = 0.001


def inpaint(
    image: ArrayInput, known: ArrayInput | None = None, *, alpha: bool = False, progress_bar: bool | None = None
) -> np.ndarray:
    """Fill the missing pixels of a picture, with atoms learned from the picture itself.

    The holes are first filled smoothly. Then twenty passes, like those of `denoise` but for ever weaker noise, make
    each patch more like its group, and after each the known pixels are put back. It suits scattered pixels, scratches
    and text; the middle of a hole much wider than a patch stays smooth. It runs on all cores of the CPU.

    Args:
        image: Integers or floats, `(h, w)` or `(h, w, c)`, at least 8×8. The channels are grey or RGB, and a second
            or fourth is alpha. Missing pixels may hold anything, NaN too. Masked entries count as missing.
        known: `(h, w)`, or in the shape of `image`. It is false or zero for the pixels to fill.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        A new NumPy array with the shape, dtype and alpha of `image`. The known pixels are exactly as they were, and
        the others lie within their range.

    Example:
        >>> stripes = jnp.tile(jnp.arange(32.0) // 4 % 2, (32, 1))
        >>> known = jax.random.bernoulli(jax.random.key(0), 0.5, (32, 32))
        >>> bool(jnp.abs(inpaint(stripes * known, known) - stripes).max() < 0.1)
        True
    """
    with progress("Inpainting", progress_bar) as advance:
        return inpaint_plane(image, known, alpha=alpha, advance=advance)


def inpaint_plane(
    image: ArrayInput, known: ArrayInput | None = None, *, alpha: bool = False, advance: Advance = lambda share: None
) -> np.ndarray:
    """`inpaint` for one picture, calling `advance` with each share of the work that is done."""
    result = checked_plane("inpaint", image, alpha).copy()
    colors = colors_of(result, alpha)
    is_known = _known_entries(image, ~np.isnan(result) if known is None else known, result.shape, alpha)
    parts = tiles(*colors.shape[:2])
    low, high = _known_range(colors, is_known, parts)

    waiting = collections.deque(tile for tile in parts if not is_known[tile.core].all())
    share = 1 / max(len(waiting), 1) / len(_NOISE_LEVELS)
    while waiting:
        tile = waiting.popleft()
        if not is_known[tile.context].any(axis=(0, 1)).all():  # It must wait for a neighbour.
            waiting.append(tile)
            continue
        values = _filled(colors[tile.context], is_known[tile.context], lambda: advance(share))[tile.core_in_context]
        np.copyto(colors[tile.core], to_pixels(values, result.dtype, low, high), where=~is_known[tile.core])
        # Later tiles go on from these pixels, so a hole that spans several has no seam.
        is_known[tile.core] = True
    return result


def _known_entries(image: ArrayInput, known: ArrayInput, shape: tuple[int, ...], alpha: bool) -> np.ndarray:
    """A new boolean array, `(h, w, 1)` or `(h, w, 3)`."""
    require_unmasked("known", known)
    mask = np.asarray(known)
    if mask.shape not in (shape, shape[:2], (*shape[:2], 1)):
        raise ValueError(f"The mask has shape {mask.shape}, but the image is {shape[0]}×{shape[1]}.")
    if mask.dtype != bool and not ((mask == 0) | (mask == mask.max())).all():
        raise ValueError("known must be true or false at each pixel, but it has other values. Compare it to a level.")
    is_known = colors_of(mask, alpha and mask.shape == shape) != 0
    if isinstance(image, np.ma.MaskedArray):
        is_known = is_known & ~colors_of(np.ma.getmaskarray(image), alpha)
    if not is_known.any(axis=(0, 1)).all():
        raise ValueError("No pixel is known, so there is nothing to fill the others from.")
    return is_known


def _known_range(colors: np.ndarray, is_known: np.ndarray, parts: list[Tile]) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for tile in parts:
        values = colors[tile.core]
        values = values[np.broadcast_to(is_known[tile.core], values.shape)].astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError("A known pixel holds NaN or infinity. Mark it as not known.")
        low = values.min(initial=low)
        high = values.max(initial=high)
    return low, high


def _filled(colors: np.ndarray, is_known: np.ndarray, advance: Callable[[], None]) -> np.ndarray:
    """Float64 values `(h, w, c)` for one tile."""
    is_known = np.broadcast_to(is_known, colors.shape)
    origin, unit = _mean_and_deviation(colors[is_known].astype(np.float64))
    observed = to_planes(np.where(is_known, colors.astype(np.float64), origin), origin, unit or 1.0)
    planes = _filled_planes(observed, np.ascontiguousarray(np.moveaxis(is_known, -1, 0)), advance)
    return origin + unit * np.moveaxis(planes, 0, -1).astype(np.float64)


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """Without the extremes, since one hot pixel or star would make all other detail look like noise."""
    low, high = np.quantile(values, [_EXTREME_SHARE, 1 - _EXTREME_SHARE], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    if low == high:
        return float(low), 0.0
    shares = (values.clip(low, high) - low) / (high - low)  # Whose squares neither overflow nor vanish.
    return float(low + (high - low) * shares.mean()), float((high - low) * shares.std())


def _filled_planes(observed: np.ndarray, is_known: np.ndarray, advance: Callable[[], None]) -> np.ndarray:
    from scipy.ndimage import maximum_filter

    size = _GROUPING.size
    has_hole = maximum_filter(~is_known.all(axis=0), size, origin=-(size // 2))  # By the corner of a patch.
    estimate = previous = np.stack([_smooth_fill(plane, known) for plane, known in zip(observed, is_known)])
    owed = np.zeros_like(estimate)
    for turn, sigma in enumerate(_NOISE_LEVELS):
        references = reference_corners(has_hole.shape, _GROUPING, turn)
        references = references[has_hole[references[:, 0], references[:, 1]]]
        ahead = estimate + _MOMENTUM * (estimate - previous)
        pilot = to_opponents(ahead)
        shrunk = shrink_groups(to_opponents(ahead + owed), pilot, pilot[0], references, _GROUPING, sigma**2)
        shrunk = from_opponents(shrunk)

        owed = np.where(is_known, _INSISTENCE * (owed + observed - shrunk), 0)
        previous, estimate = estimate, np.where(is_known, observed, shrunk)
        advance()
    return estimate


def _smooth_fill(plane: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Fill the holes of a plane from a filled copy at half the size, then even them out."""
    from scipy.ndimage import uniform_filter

    if is_known.all():
        return plane
    counts = _block_sums(is_known.astype(np.float32))
    means = _block_sums(np.where(is_known, plane, 0)) / np.maximum(counts, 1)
    coarse = _smooth_fill(means, counts > 0)

    height, width = plane.shape
    filled = np.where(is_known, plane, coarse.repeat(2, axis=0).repeat(2, axis=1)[:height, :width])
    for _ in range(_SMOOTHING_SWEEPS):
        filled = np.where(is_known, plane, uniform_filter(filled, 3))
    return filled


def _block_sums(plane: np.ndarray) -> np.ndarray:
    """Over blocks of 2×2."""
    height, width = plane.shape
    even = np.pad(plane, [(0, height % 2), (0, width % 2)])
    return even[::2, ::2] + even[::2, 1::2] + even[1::2, ::2] + even[1::2, 1::2]
