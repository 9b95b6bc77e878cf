"""`inpaint`: shrink groups of like patches, put back the known pixels, and repeat more gently."""

import collections

import numpy as np

from sennit.core.types import ArrayInput
from sennit.restoration.patch_groups import Grouping, like_patches, reference_corners, shrink_groups
from sennit.restoration.pictures import (
    OPPONENTS,
    Stack,
    checked_plane,
    colors_of,
    mixed,
    numbers,
    smooth_fill,
    to_pixels,
    to_volume,
    value_range,
)
from sennit.restoration.tiles import Advance, Region, part_of, progress, silently, tiles
from sennit.unsup.preprocessing.samples import require_unmasked

# The passes take turns with these.
_GROUPINGS = (Grouping(size=8, members=32, stride=8, radius=18), Grouping(size=6, members=24, stride=6, radius=12))
# The noise that each pass assumes, in deviations of the known pixels.
_NOISE_LEVELS = np.geomspace(1.1, 0.08, 20).tolist()
# The share of its last change by which the estimate is carried on before each pass.
_MOMENTUM = 0.7
# The share of what a pass took from the known pixels that is added to them for the next.
_INSISTENCE = 0.7
_EXTREME_SHARE = 0.001
# Holes are found in blocks of this side, and the patches that fill one lie within this many blocks of it.
_BLOCK, _REACH = 8, 3


def inpaint(
    image: ArrayInput,
    known: ArrayInput | None = None,
    *,
    axes: str | None = None,
    alpha: bool = False,
    progress_bar: bool | None = None,
) -> np.ndarray:
    """Fill the missing pixels of a picture, with atoms learned from the picture itself.

    The holes are first filled smoothly. Then passes like those of `denoise`, but for ever weaker noise, make each patch
    more like its group, and after each the known pixels are put back. It suits scattered pixels, scratches and text;
    the middle of a hole much wider than a patch stays smooth. It runs on all cores of the CPU.

    Args:
        image: Integers or floats, at least 8×8, with any number of channels. NaN and masked entries are missing.
        known: `(h, w)`, or in the shape of `image`. It is false or zero for other pixels to fill, whatever they hold.
        axes: A letter for each axis, as in `denoise`. Each plane of a stack is filled from itself.
        alpha: Whether the last channel is alpha. It is then copied, and nothing is filled from pixels where it is zero.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        A new NumPy array with the shape and dtype of `image`. The known pixels are exactly as they were, and the
        others lie within their range.

    Example:
        >>> stripes = jnp.tile(jnp.arange(32.0) // 4 % 2, (32, 1))
        >>> known = jax.random.bernoulli(jax.random.key(0), 0.5, (32, 32))
        >>> bool(jnp.abs(inpaint(stripes * known, known) - stripes).max() < 0.1)
        True
    """
    result = numbers("inpaint", image).copy()
    stack, hidden = (
        Stack(result, axes),
        Stack(np.ma.getmaskarray(image if isinstance(image, np.ndarray) else result), axes),
    )
    mask = None if known is None else _truth_values(known)
    masks = Stack(mask, axes) if mask is not None and mask.shape == result.shape else None
    with progress("Inpainting", progress_bar) as advance:
        for index in range(len(stack)):
            plane = stack[index]
            is_known = _in_shape_of(plane, mask if masks is None else masks[index]) & ~hidden[index]
            stack[index] = inpaint_plane(plane, is_known, alpha=alpha, advance=part_of(advance, 1 / len(stack)))
    return result


def inpaint_plane(
    image: ArrayInput, known: ArrayInput | None = None, *, alpha: bool = False, advance: Advance = silently
) -> np.ndarray:
    """`inpaint` for one picture `(h, w)` or `(h, w, c)`, calling `advance` with each share of the work that is done."""
    plane = checked_plane("inpaint", image, alpha)
    result = plane.copy()
    colors = colors_of(result, alpha)
    is_wanted = ~colors_of(_in_shape_of(plane, None if known is None else _truth_values(known)), alpha) | np.isnan(
        colors
    )
    if not is_wanted.any():
        advance(1)
        return result
    is_known = ~is_wanted & (plane[..., -1:] != 0) if alpha else ~is_wanted
    if not is_known.any(axis=(0, 1)).all():
        raise ValueError("No pixel is known, so there is nothing to fill the others from.")
    if (np.isinf(colors) & is_known).any():
        raise ValueError("A known pixel holds infinity. Mark it as not known.")

    for channels in _channel_sets(colors, is_known):
        part = colors[..., channels]
        _fill(part, is_known[..., channels], is_wanted[..., channels], part_of(advance, part.size / colors.size))
    np.copyto(colors, colors_of(plane, alpha), where=~is_wanted)
    return result


def _truth_values(known: ArrayInput) -> np.ndarray:
    require_unmasked("known", known)
    mask = np.asarray(known)
    if mask.dtype != bool and not ((mask == 0) | (mask == mask.max())).all():
        raise ValueError("known must be true or false at each pixel, but it has other values. Compare it to a level.")
    return mask != 0


def _in_shape_of(plane: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """`(h, w, c)`. With no mask, all is known."""
    height, width = plane.shape[:2]
    if mask is not None and mask.shape not in (plane.shape, (height, width), (height, width, 1)):
        raise ValueError(f"The mask has shape {mask.shape}, but the image is {height}×{width}.")
    return np.broadcast_to(True if mask is None else np.atleast_3d(mask), np.atleast_3d(plane).shape)


def _channel_sets(colors: np.ndarray, is_known: np.ndarray) -> list[slice]:
    """Three channels are colours unless the steps between their known pixels are unrelated. Others stand alone."""
    apart = [slice(channel, channel + 1) for channel in range(colors.shape[2])]
    if len(apart) != 3:
        return apart
    rows = slice(None, None, max(colors.size >> 18, 1))
    is_whole = is_known[rows].min(axis=2)
    is_pair = is_whole[:, 2:] & is_whole[:, :-2]
    steps = colors[rows, 2:][is_pair].astype(np.float64) - colors[rows, :-2][is_pair]
    steps = steps[steps.all(axis=1)]
    if len(steps) < 100:
        return [slice(3)]
    # By the signs of the larger steps, which neither noise nor a few edges decide.
    sizes = np.abs(steps) / np.median(np.abs(steps), axis=0)
    signs = np.sign(steps[sizes.sum(axis=1) >= np.median(sizes.sum(axis=1))])
    return [slice(3)] if np.mean(signs * np.roll(signs, 1, axis=1)) > 0.15 else apart


def _fill(colors: np.ndarray, is_known: np.ndarray, is_wanted: np.ndarray, advance: Advance) -> None:
    """In place, tile by tile. All unknown entries are filled, and the wanted ones with care."""
    low, high = value_range(colors, is_known)
    waiting = collections.deque(tile for tile in tiles(*colors.shape[:2]) if not is_known[tile.core].all())
    if not waiting:
        advance(1)
    advance = part_of(advance, 1 / max(len(waiting), 1))
    while waiting:
        tile = waiting.popleft()
        known = is_known[tile.context]
        if not known.any(axis=(0, 1)).all():  # It must wait for a neighbour.
            waiting.append(tile)
            continue
        values = colors[tile.context].astype(np.float64)
        origin, unit = _mean_and_deviation(values[known])
        surroundings = _surroundings(~known)
        for box, is_own in surroundings:
            observed = to_volume(np.where(known[box], values[box], origin)[None], origin, unit or 1.0)
            has_hole = (is_wanted[tile.context][box] & ~known[box]).any(axis=2) & is_own
            is_observed = np.ascontiguousarray(np.moveaxis(known[box][None], -1, 0))
            filled = _filled(observed, is_observed, has_hole, part_of(advance, 1 / len(surroundings)))
            filled = origin + unit * np.moveaxis(filled[:, 0], 0, -1).astype(np.float64)
            np.copyto(values[box], filled, where=is_own[..., None] & ~known[box])
        is_new = ~is_known[tile.core]
        colors[tile.core][is_new] = to_pixels(values[tile.core_in_context][is_new], colors.dtype, low, high)
        # Later tiles go on from these pixels, so a hole that spans several has no seam.
        is_known[tile.core] = True


def _surroundings(is_missing: np.ndarray) -> list[tuple[Region, np.ndarray]]:
    """A box around each cluster of holes in `(h, w, c)`, and which of the box's pixels belong to that cluster."""
    from scipy.ndimage import find_objects, label, maximum_filter

    height, width = is_missing.shape[:2]
    blocks = np.logical_or.reduceat(is_missing, np.arange(0, height, _BLOCK), axis=0)
    blocks = np.logical_or.reduceat(blocks, np.arange(0, width, _BLOCK), axis=1)
    clusters = label(maximum_filter(blocks.any(axis=2), 2 * _REACH + 1))[0]
    spans = find_objects(clusters)
    if sum(clusters[span].size for span in spans) >= clusters.size:  # As for long scratches side by side.
        return [(np.s_[:, :], np.ones((height, width), bool))]
    owners = clusters.repeat(_BLOCK, axis=0).repeat(_BLOCK, axis=1)[:height, :width]
    boxes = [np.s_[_BLOCK * y.start : _BLOCK * y.stop, _BLOCK * x.start : _BLOCK * x.stop] for y, x in spans]
    return [(box, owners[box] == number) for number, box in enumerate(boxes, 1)]


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """Without the extremes, since one hot pixel or star would make all other detail look like noise."""
    low, high = np.quantile(values, [_EXTREME_SHARE, 1 - _EXTREME_SHARE], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    if low == high:
        return float(low), 0.0
    shares = (values.clip(low, high) - low) / (high - low)  # Whose squares neither overflow nor vanish.
    return float(low + (high - low) * shares.mean()), float((high - low) * shares.std())


def _filled(observed: np.ndarray, is_known: np.ndarray, has_hole: np.ndarray, advance: Advance) -> np.ndarray:
    """For a volume `(channels, 1, h, w)` whose known entries have a deviation of 1."""
    from scipy.ndimage import maximum_filter

    holes = [maximum_filter(has_hole, size, origin=-(size // 2)) for size, *_ in _GROUPINGS]  # By a patch's corner.
    mixing = OPPONENTS if len(observed) == 3 else np.eye(1)
    estimate = previous = smooth_fill(observed, is_known)
    owed = np.zeros_like(estimate)
    for number, sigma in enumerate(_NOISE_LEVELS):
        turn, kind = divmod(number, len(_GROUPINGS))
        grouping = _GROUPINGS[kind]
        references = reference_corners(observed.shape[1:], grouping, turn)
        references = references[holes[kind][references[:, 1], references[:, 2]]]
        ahead = estimate + _MOMENTUM * (estimate - previous)
        pilot = mixed(mixing, ahead)
        groups = like_patches(pilot[0], references, grouping)
        shrunk = mixed(mixing.T, shrink_groups(mixed(mixing, ahead + owed), pilot, groups, grouping, sigma**2))

        owed = np.where(is_known, _INSISTENCE * (owed + observed - shrunk), 0)
        previous, estimate = estimate, np.where(is_known, observed, shrunk)
        advance(1 / len(_NOISE_LEVELS))
    return estimate
