"""`denoise`: from a user's picture or stack, through its noise model and its tiles, and back."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.restoration.dictionaries import patch_atoms
from sennit.restoration.noise import Noise, channel_sets, deviation_of, like_planes, measure, measure_planes
from sennit.restoration.passes import clean_volume
from sennit.restoration.pictures import (
    Planes,
    Stack,
    checked_plane,
    colors_of,
    mixed,
    numbers,
    smooth_fill,
    to_pixels,
    to_volume,
    valid_entries,
    value_range,
)
from sennit.restoration.tiles import Advance, part_of, progress, silently, tiles
from sennit.unsup.preprocessing.samples import require_unmasked

# A stack is denoised in slabs of at most this many planes, and of fewer if they would pass this size.
_SLAB = 12
_SLAB_BYTES = 1 << 28
_DRIFT_RADIUS = 12
# A constant square of this side is no chance, nor one of JPEG's blocks.
_BLANK_SIDE = 17
# Rounding to an integer moves a value under this by up to 1% or more.
_FEW_COUNTS = 50


def denoise(
    image: ArrayInput,
    sigma: float | None = None,
    *,
    axes: str | None = None,
    alpha: bool = False,
    model: Module | ArrayInput | None = None,
    progress_bar: bool | None = None,
) -> np.ndarray:
    """Remove the noise from a picture or a stack, with a noise model and atoms learned from the picture itself.

    The noise may be correlated between pixels, grow with the brightness and differ between channels. Like patches are
    gathered into groups, and each group's principal components serve as its atoms. A first pass keeps only those that
    stand above the noise, and three more apply a Wiener filter built from the last estimate. In a stack, a patch spans
    neighbouring planes if they are alike. It runs on all cores of the CPU.

    Args:
        image: Integers or floats, at least 8×8, with any number of channels. NaN and infinity are left as they are.
        sigma: If given, the noise is white, with this deviation in each channel, in the image's own units.
        axes: A letter for each axis, such as `"ZCYX"`: Y and X for the rows and columns, C or S for the channels, and
            any others for a stack. By default `"YX"` or `"YXC"`; `"ZYX"` if the last axis is at least 8 long and no
            shorter than the first.
        alpha: Whether the last channel is alpha. It is then copied, and so are the pixels where it is zero.
        model: Atoms for square patches, which then share in the first estimate: a dense `Dictionary` or another model
            with `.atoms`, a `Pipeline` from `sennit train`, or an array `(atoms, size * size * channels)`.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        A new NumPy array with the shape and dtype of `image`, and no value outside its range.

    Example:
        >>> stripes = jnp.tile(jnp.arange(64) // 8 % 2, (64, 1))
        >>> noisy = stripes + 0.2 * jax.random.normal(jax.random.key(0), (64, 64))
        >>> bool(jnp.std(denoise(noisy) - stripes) < 0.05)
        True
    """
    require_unmasked("The image", image)
    array = numbers("denoise", image)
    result = np.empty_like(array)
    source, target = Stack(array, axes), Stack(result, axes)
    with progress("Denoising", progress_bar) as advance:
        denoised = denoise_planes(source, sigma, shape=source.shape, alpha=alpha, model=model, advance=advance)
        for index, plane in enumerate(denoised.planes):
            target[index] = plane
    return result


class Denoised(NamedTuple):
    """The deviation of the noise, and the planes without it, which are made as they are asked for."""

    deviation: float
    planes: Iterator[np.ndarray]


def denoise_planes(
    planes: Planes,
    sigma: float | None = None,
    *,
    shape: tuple[int, ...] | None = None,
    alpha: bool = False,
    model: Module | ArrayInput | None = None,
    advance: Advance = silently,
) -> Denoised:
    """`denoise` for a stack that need not fit in memory.

    Args:
        planes: Each holds all channels. A few are read at once to estimate the noise, and then all in order.
        sigma: As in `denoise`.
        shape: The lengths of the axes that `planes` runs through. Neighbours lie along the last that is over 1.
        alpha: As in `denoise`.
        model: As in `denoise`.
        advance: Is called with each share of the work that is done.
    """
    if sigma is not None and not (np.ndim(sigma) == 0 and 0 <= sigma < math.inf):
        raise ValueError(f"denoise: `sigma=` must be one number that is zero or positive, got {sigma}.")
    sigma = None if sigma is None else float(sigma)
    middle = checked_plane("denoise", planes[len(planes) // 2], alpha)
    atoms = None if model is None else patch_atoms(model, colors_of(middle, alpha).shape)
    measured = measure_planes(planes, alpha, "denoise") if sigma is None else {}
    low, high = value_range(colors_of(middle, alpha), valid_entries(middle, alpha))
    if sigma is not None and sigma > high - low > 0:
        logging.getLogger("sennit").warning(
            f"`sigma=` is {sigma:g}, but the image runs from {low:g} to {high:g}. Give it in the image's own units."
        )
    run = next((length for length in reversed(shape or (len(planes),)) if length > 1), 1)
    slabs_in_a_run = math.ceil(run / np.clip(_SLAB_BYTES // middle.nbytes, 1, _SLAB))

    def results() -> Iterator[np.ndarray]:
        for start in range(0, len(planes), run):
            for indices in np.array_split(np.arange(start, start + run), slabs_in_a_run):
                slab = np.stack([checked_plane("denoise", planes[index], alpha) for index in indices.tolist()])
                known = measured.get(indices[0], []) if len(slab) == 1 else []
                _denoise_slab(slab, sigma, alpha, atoms, known, part_of(advance, len(slab) / len(planes)))
                yield from slab

    return Denoised(deviation_of(measured) if sigma is None else sigma, results())


def _denoise_slab(
    slab: np.ndarray, sigma: float | None, alpha: bool, atoms: np.ndarray | None, known: list[Noise], advance: Advance
) -> None:
    """In place. `known` is its noise, if that has been measured."""
    channels_last = slab.reshape(*slab.shape[:3], -1)
    volume, is_valid = colors_of(channels_last, alpha), valid_entries(channels_last, alpha)
    sets = [noise.channels for noise in known] or channel_sets(volume, is_valid)
    if atoms is not None and atoms.shape[1] == 3:
        known, sets = [], [[0, 1, 2]]
    for number, channels in enumerate(sets):
        span = slice(channels[0], channels[-1] + 1)
        for run in like_planes(volume, is_valid, channels):
            noise = known[number] if known else measure(volume[run], is_valid[run], channels, sigma)
            part = volume[run, ..., span]
            _denoise_run(part, is_valid[run, ..., span], noise, atoms, part_of(advance, part.size / volume.size))


def _denoise_run(
    volume: np.ndarray, is_valid: np.ndarray, noise: Noise, atoms: np.ndarray | None, advance: Advance
) -> None:
    """In place, for planes `(planes, h, w, c)` that share their noise model."""
    low, high = value_range(volume, is_valid)
    if noise.unit == 0 or low >= high:
        advance(1)
        return
    source = volume.copy()
    parts = tiles(*volume.shape[1:3], len(volume))
    for tile in parts:
        valid = is_valid[:, *tile.context] & ~_is_blank(source[:, *tile.context])
        values = np.where(valid, source[:, *tile.context].astype(np.float64), noise.origin)
        is_shown = np.moveaxis(valid, -1, 0)
        noisy = mixed(noise.mixing, smooth_fill(to_volume(values, noise.origin, noise.unit), is_shown))
        clean = clean_volume(noisy, noise.models, atoms, part_of(advance, 1 / len(parts)))
        removed = mixed(np.linalg.inv(noise.mixing), _without_drift(noisy - clean, clean[0], is_shown.all(0), noise))
        values -= noise.unit * np.moveaxis(removed, 0, -1).astype(np.float64)
        values = values[:, *tile.core_in_context]
        if any(noise.clipped):
            values = _before_clipping(values, noise, low, high)
        if volume.dtype.kind in "iu" and len(noise.channels) == 1:
            values = _dithered(values)
        np.copyto(
            volume[:, *tile.core], to_pixels(values, volume.dtype, low, high), where=valid[:, *tile.core_in_context]
        )


def _is_blank(values: np.ndarray) -> np.ndarray:
    """The pixels of `(planes, h, w, c)` in bars, masks and saturated areas, which hold no noise."""
    from scipy.ndimage import maximum_filter, minimum_filter

    edged = np.pad(values, [(0, 0), (0, 1), (0, 1), (0, 0)], mode="edge")
    is_level = ((values == edged[:, 1:, :-1]) & (values == edged[:, :-1, 1:])).all(axis=-1, keepdims=True)
    if np.count_nonzero(is_level) < _BLANK_SIDE**2 / 4:
        return np.zeros_like(is_level)
    is_inside = maximum_filter(minimum_filter(is_level, _BLANK_SIDE, axes=(1, 2)), _BLANK_SIDE, axes=(1, 2))
    if not is_inside.any():
        return is_inside
    # Squares do not reach the last pixels along a curved edge.
    nearby = maximum_filter(np.where(is_inside, values.astype(np.float64), -np.inf), 7, axes=(1, 2))
    return is_inside | (values == nearby).all(axis=-1, keepdims=True)


def _without_drift(removed: np.ndarray, brightness: np.ndarray, is_shown: np.ndarray, noise: Noise) -> np.ndarray:
    """Photon noise and clipped noise are lopsided, so a group misses its mean. What is removed should average zero."""
    from scipy.ndimage import gaussian_filter

    def around(values: np.ndarray) -> np.ndarray:
        return gaussian_filter(values * is_shown, _DRIFT_RADIUS, truncate=3, axes=(-2, -1))

    model = noise.models[0]
    sample = np.float64(removed[0, :, ::2, ::2])
    is_skewed = abs(np.mean(sample**3)) > 0.25 * np.mean(sample**2) ** 1.5
    if not (any(noise.clipped) or is_skewed or model.variances.max() > 4 * model.variances.min()):
        return removed
    # In proportion to the variance, so that a dim background takes no share of a bright neighbour's drift.
    variance = model.variance_at(gaussian_filter(brightness, 3, axes=(-2, -1))).astype(np.float32)
    # Each neighbourhood is first made right on its own terms. What its bright parts still owe keeps the sum.
    removed = removed - variance * around(removed / variance) / np.maximum(around(np.ones_like(variance)), 1e-20)
    return removed - variance * around(removed / np.maximum(around(variance), 1e-20))


def _before_clipping(means: np.ndarray, noise: Noise, low: float, high: float) -> np.ndarray:
    """The values that have these means once white noise is added and the sum is clipped."""
    from scipy.special import ndtr

    def mean_excess(distance: np.ndarray, sigma: float) -> np.ndarray:
        """The mean of max(noise − distance, 0)."""
        t = np.minimum(distance / sigma, 10)
        return sigma * (np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi) - t * ndtr(-t))

    channels = []
    for channel, sigma in zip(np.moveaxis(means, -1, 0), noise.deviations):
        # The table is dense near the two ends, where it bends.
        near = np.linspace(0, min(6 * sigma, (high - low) / 2), 64, endpoint=False)
        values = np.concatenate([low + near, high - near[::-1]])
        raised = noise.clipped[0] * mean_excess(values - low, sigma)
        lowered = noise.clipped[1] * mean_excess(high - values, sigma)
        channels.append(np.interp(channel, values + raised - lowered, values))
    return np.stack(channels, axis=-1)


def _dithered(values: np.ndarray) -> np.ndarray:
    """Offsets under a half for small counts, so that rounding keeps their mean: a background of 0.3 is not lost."""
    rows, columns = np.ogrid[: values.shape[1], : values.shape[2]]
    offsets = (0.7548776662 * rows + 0.5698402910 * columns) % 1 - 0.5  # Roberts's evenly spread sequence.
    return values + offsets[..., None] * (np.abs(values) < _FEW_COUNTS)
