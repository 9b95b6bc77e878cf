"""`denoise`: from a user's picture or stack, through its noise model and its tiles, and back."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.restoration.bias import before_clipping, dithered, is_like_photons, without_drift
from sennit.restoration.dictionaries import patch_atoms
from sennit.restoration.noise import Noise, channel_sets, deviation_of, like_planes, measure, measure_planes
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
from sennit.restoration.shrinkage import clean_volume
from sennit.restoration.tiles import Advance, part_of, progress, silently, tiles
from sennit.unsup.preprocessing.samples import require_unmasked

# A stack is denoised in slabs of at most this many planes, and of fewer if they would pass this size.
_SLAB = 12
_SLAB_BYTES = 1 << 28
# A constant square of this side is no chance, nor one of JPEG's blocks.
_BLANK_SIDE = 17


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
    source = Stack(array, axes)
    with progress("Denoising", progress_bar) as advance:
        denoised = denoise_planes(source, sigma, shape=source.shape, alpha=alpha, model=model, advance=advance)
        if axes is None and len(source) == 1:  # A large photo is spared a copy.
            return next(denoised.planes).reshape(array.shape)
        result = np.empty_like(array)
        target = Stack(result, axes)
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
                read = [checked_plane("denoise", planes[index], alpha) for index in indices.tolist()]
                slab, known = (np.stack(read), []) if len(read) > 1 else (read[0][None], measured.get(indices[0], []))
                yield from _denoised(slab, sigma, alpha, atoms, known, part_of(advance, len(slab) / len(planes)))

    return Denoised(deviation_of(measured) if sigma is None else sigma, results())


def _denoised(
    slab: np.ndarray, sigma: float | None, alpha: bool, atoms: np.ndarray | None, known: list[Noise], advance: Advance
) -> np.ndarray:
    """For consecutive planes. `known` is their noise, if that has been measured."""
    result = slab.copy()
    source, target = (array.reshape(*slab.shape[:3], -1) for array in (slab, result))
    volume, colors, is_valid = colors_of(source, alpha), colors_of(target, alpha), valid_entries(source, alpha)
    sets = [noise.channels for noise in known] or channel_sets(volume, is_valid)
    if atoms is not None and atoms.shape[1] == 3:
        known, sets = [], [[0, 1, 2]]
    is_grey = len(sets) == 3 and all(np.array_equal(volume[..., 0], volume[..., channel]) for channel in (1, 2))
    sets = sets[:1] if is_grey else sets
    for number, channels in enumerate(sets):
        for run in like_planes(volume, is_valid, channels):
            noise = known[number] if known else measure(volume[run], is_valid[run], channels, sigma)
            part = np.s_[run, ..., channels[0] : channels[-1] + 1]
            share = len(volume[run]) / len(volume) / len(sets)
            _denoise_run(volume[part], is_valid[part], noise, atoms, colors[part], part_of(advance, share))
    if is_grey:
        colors[..., 1:] = colors[..., :1]
    return result


def _denoise_run(
    volume: np.ndarray, is_valid: np.ndarray, noise: Noise, atoms: np.ndarray | None, out: np.ndarray, advance: Advance
) -> None:
    """Write to `out` what changes in planes `(planes, h, w, c)` that share their noise model."""
    low, high = value_range(volume, is_valid)
    if noise.unit == 0 or low >= high:
        advance(1)
        return
    parts = tiles(volume.shape[1], volume.shape[2], len(volume))
    for tile in parts:
        core, context, core_in_context = (np.s_[:, rows, columns] for rows, columns in tile)
        valid = is_valid[context] & ~_is_blank(volume[context])
        is_shown = np.moveaxis(valid, -1, 0)
        values = np.where(valid, volume[context].astype(np.float64) - noise.stripes.at(*context), noise.origin)
        noisy = mixed(noise.mixing, smooth_fill(to_volume(values, noise.origin, noise.unit), is_shown))
        clean = clean_volume(noisy, noise.models, atoms, part_of(advance, 1 / len(parts)))

        removed = noisy - clean
        is_counted = is_like_photons(removed[0], noise.models[0])
        if is_counted or any(noise.clipped):
            removed = without_drift(removed, clean[0], is_shown.all(axis=0), noise.models[0])
        removed = np.moveaxis(mixed(np.linalg.inv(noise.mixing), removed), 0, -1)
        values = (values - noise.unit * removed.astype(np.float64))[core_in_context]
        if any(noise.clipped):
            values = before_clipping(values, noise, low, high)
        if is_counted and volume.dtype.kind in "iu":
            values = dithered(values)
        np.copyto(out[core], to_pixels(values, out.dtype, low, high), where=valid[core_in_context])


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
