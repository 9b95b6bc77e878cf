"""What a picture reveals about its own noise: its strength and spectrum, and whether it was clipped."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sennit.core.types import ArrayInput
from sennit.restoration.noise_models import NoiseModel, fit_models, white_noise
from sennit.restoration.pictures import OPPONENTS, Planes, Stack, checked_plane, colors_of, numbers, valid_entries
from sennit.restoration.spectra import (
    SIDE,
    cosine_coefficients,
    flat_spectra,
    jpeg_step,
    likeness,
    patch_corners,
    patches_at,
    ring_means,
)
from sennit.restoration.stripes import Stripes, find_stripes, no_stripes
from sennit.unsup.preprocessing.samples import require_unmasked

_MOST_PATCHES = 16_000
_PATCHES_TO_COMPARE = 2_000
_ENOUGH_PATCHES = 400
_PLANES_TO_MEASURE = 5
# Noise may have been clipped if this share of the values equal the lowest, or the highest.
_CLIPPED_SHARE = 1e-3
_COLOR_LIKENESS = 0.4
_PLANE_LIKENESS = 0.6


def estimate_noise(image: ArrayInput, *, axes: str | None = None, alpha: bool = False) -> float:
    """Estimate the deviation of the noise in a picture or a stack, as `denoise` models it.

    The noise may be correlated between pixels, grow with the brightness and differ between channels. It is measured
    for each frequency and level of brightness in the flattest patches. Blank areas and NaN are left out.

    Args:
        image: `(h, w)`, `(h, w, c)` or a stack.
        axes: A letter for each axis, as in `denoise`.
        alpha: Whether the last channel is alpha, which hides the pixels where it is zero.

    Returns:
        The root mean square of the noise over all pixels and channels, in the image's own units.

    Example:
        >>> round(estimate_noise(100 + 5 * jax.random.normal(jax.random.key(0), (128, 128))))
        5
    """
    require_unmasked("The image", image)
    return deviation_of(measure_planes(Stack(numbers("estimate_noise", image), axes), alpha, "estimate_noise"))


class Noise(NamedTuple):
    """The noise of channels that are denoised together: one channel, or three colours."""

    channels: list[int]
    origin: float  # The models are of mixing @ (values − origin) / unit, and its first channel is their brightness.
    unit: float
    mixing: np.ndarray
    models: list[NoiseModel]
    deviations: np.ndarray  # Of each channel, in the picture's units.
    clipped: tuple[bool, bool]  # Whether it is white noise that was clipped at the lowest value, and at the highest.
    stripes: Stripes  # To be taken off first. The models and deviations are of what is left.


def measure_planes(planes: Planes, alpha: bool, name: str) -> dict[int, list[Noise]]:
    """The noise in a few planes from all over a stack, by their index."""
    count = min(len(planes), _PLANES_TO_MEASURE)
    found = {}
    for index in ((2 * n + 1) * len(planes) // (2 * count) for n in range(count)):
        plane = checked_plane(name, planes[index], alpha)
        volume, is_valid = colors_of(plane, alpha)[None], valid_entries(plane, alpha)[None]
        found[index] = [measure(volume, is_valid, channels) for channels in channel_sets(volume, is_valid)]
    return found


def deviation_of(measured: dict[int, list[Noise]]) -> float:
    """The root mean square over the planes and their channels."""
    noises = itertools.chain(*measured.values())
    deviations = np.concatenate([np.hypot(noise.deviations, noise.stripes.deviations) for noise in noises])
    return math.hypot(*deviations) / math.sqrt(len(deviations))


def channel_sets(volume: np.ndarray, is_valid: np.ndarray) -> list[list[int]]:
    """Three channels of a volume `(planes, h, w, c)` are colours if they show the same things. Others stand alone."""
    apart = [[channel] for channel in range(volume.shape[-1])]
    if len(apart) != 3:
        return apart
    sample = _sample(volume, is_valid, [0, 1, 2], _PATCHES_TO_COMPARE)
    if not sample.patches.size:
        return apart
    coefficients = cosine_coefficients(sample.patches)
    structure, grain, ratio = np.transpose([likeness(*pair) for pair in itertools.combinations(coefficients, 2)])
    # Grey that is stored as RGB has one noise, which each channel must be rid of in full.
    is_grey = (sample.patches == sample.patches[0]).all()
    are_colors = max(structure.mean(), grain.mean()) > _COLOR_LIKENESS and ratio.max() < 200 and not is_grey
    return [[0, 1, 2]] if are_colors else apart


def like_planes(volume: np.ndarray, is_valid: np.ndarray, channels: list[int]) -> Iterator[slice]:
    """Runs of planes that show much the same, each with noise of its own that is about as strong."""
    start = 0
    for index in range(1, len(volume)):
        pair = slice(index - 1, index + 1)
        # Set side by side as channels, the two are sampled at the same places.
        both, valid = (np.concatenate(array[pair][..., channels], axis=-1)[None] for array in (volume, is_valid))
        patches = _sample(both, valid, list(range(2 * len(channels))), _PATCHES_TO_COMPARE).patches
        if patches.size:
            structure, grain, ratio = likeness(*cosine_coefficients(np.sum(np.split(patches, 2), axis=1)))
            if structure > _PLANE_LIKENESS and grain < 0.6 and ratio < 2:
                continue
        yield slice(start, index)
        start = index
    yield slice(start, len(volume))


def measure(volume: np.ndarray, is_valid: np.ndarray, channels: list[int], sigma: float | None = None) -> Noise:
    """The noise in these channels of a volume `(planes, h, w, c)`. With `sigma` it is white, of that deviation."""
    patches, corners, origin, unit, shown = _sample(volume, is_valid, channels, _MOST_PATCHES)
    mixing = OPPONENTS if len(channels) == 3 else np.eye(1)
    stripes = no_stripes(volume.shape, len(channels))
    if sigma is not None:
        models = [white_noise(1.0)] * len(channels)
        return Noise(channels, origin, sigma, mixing, models, np.full(len(channels), sigma), _piles(patches), stripes)
    if not patches.size:
        return Noise(channels, origin, 0.0, mixing, [], np.zeros(len(channels)), (False, False), stripes)

    stripes = find_stripes(volume, is_valid, channels)
    planes, tops, lefts = (axis[:, None] for axis in corners)
    offsets = stripes.at(planes, tops + np.arange(SIDE), lefts + np.arange(SIDE)) if stripes.deviations.any() else None
    coefficients = cosine_coefficients(patches if offsets is None else patches - np.moveaxis(offsets, -1, 0) / unit)
    if len(channels) == 3:
        mixing = mixing / _channel_gains(coefficients)
    step = jpeg_step(patches, corners) * math.sqrt(len(channels))
    mixed = np.einsum("ij,j...->i...", mixing, coefficients)
    levels = mixed[0, :, 0]
    ends = tuple(mixing[0] @ extreme(patches, axis=(1, 2, 3)) for extreme in (np.min, np.max))
    surviving = float(np.mean(np.abs(mixed[0, :, 1:]) > step))
    models = fit_models([flat_spectra(channel, levels) for channel in mixed], ends, step, surviving)
    variances = np.array([model.variance_at(levels).mean() for model in models])
    deviations = unit * np.sqrt(np.linalg.inv(mixing) ** 2 @ variances / shown)
    if not deviations.all():
        return Noise(channels, origin, 0.0, mixing, [], 0 * deviations, (False, False), stripes)

    # In units of the noise, so that float32 holds the picture whatever its range.
    scale = math.sqrt(variances.mean())
    models = [NoiseModel(m.levels / scale, m.variances / scale**2 / shown, m.spectrum) for m in models]
    # Photon noise fades towards black, where a pile of zeros is no clipping. Clipped white noise fades much less.
    darkest = models[0].variance_at(np.quantile(levels, 0.05) / scale)
    is_white = models[0].spectrum is None and darkest > 0.25 * models[0].variances.max()
    clipped = _piles(patches) if is_white else (False, False)
    return Noise(channels, origin, unit * scale, mixing, models, deviations, clipped, stripes)


def _channel_gains(coefficients: np.ndarray) -> np.ndarray:
    """Divisors that even out the noise of three colours. A camera's is even enough, and they are then 1."""
    few = coefficients[:, :: max(coefficients.shape[1] // _PATCHES_TO_COMPARE, 1)]
    fine = [np.median(ring_means(flat_spectra(channel, channel[:, 0]).flat)[:, 4:].mean(axis=1)) for channel in few]
    return np.sqrt(fine / np.mean(fine)) if max(fine) > 2.5 * min(fine) > 0 else np.ones(3)


class _Sample(NamedTuple):
    patches: np.ndarray  # `(channels, n, 8, 8)`, as (values − origin) / unit.
    corners: tuple[np.ndarray, ...]
    origin: float
    unit: float
    shown: float  # The share of their pixels that are valid. The others hold the patch's mean.


def _sample(volume: np.ndarray, is_valid: np.ndarray, channels: list[int], most: int) -> _Sample:
    """Patches that show the noise: those with no part in a bar, a mask or a saturated area, and few invalid pixels."""
    if len(channels) == 1:
        volume, is_valid = (array[..., channels[0], None] for array in (volume, is_valid))
    corners = patch_corners(volume.shape, most)
    patches, valid = patches_at(volume, corners), patches_at(is_valid, corners) > 0
    shown = valid.mean(axis=(0, 2, 3))
    keep = (shown >= np.sort(shown)[-min(4 * _ENOUGH_PATCHES, len(shown) // 4 + 1)]) & valid.any(axis=(2, 3)).all(0)
    patches, valid = patches[:, keep], valid[:, keep]
    origin, unit = 0.0, 1.0
    if keep.any():
        origin = float(np.quantile(patches[valid][::7], 0.5, method="nearest"))
        patches = np.where(valid, patches - origin, 0)
        unit = float(np.abs(patches).max()) or 1.0
        patches /= unit
        if not valid.all():
            means = patches.sum(axis=(2, 3), keepdims=True) / valid.sum(axis=(2, 3), keepdims=True)
            patches = np.where(valid, patches, means)
    is_live = _show_noise(patches)
    chosen = np.flatnonzero(keep)[is_live]
    share = float(shown[chosen].mean()) if len(chosen) else 1.0
    return _Sample(patches[:, is_live], tuple(axis[chosen] for axis in corners), origin, unit, share)


def _show_noise(patches: np.ndarray) -> np.ndarray:
    """Which patches are not constant, nor in part so. None of a drawing's are, since its edges are no noise."""
    across = (patches[..., 1:] == patches[..., :-1]).all(axis=0)
    down = (patches[..., 1:, :] == patches[..., :-1, :]).all(axis=0)
    ties = (across.sum(axis=(1, 2)) + down.sum(axis=(1, 2))) / (2 * SIDE * (SIDE - 1))
    is_live = ties < 1
    if not is_live.any():
        return is_live
    # Sparse photons and weak noise leave runs of equal pixels too, but the first are white and the second is faint.
    runs = (across[..., 1:] & across[..., :-1]).mean(axis=(1, 2))
    if np.median(runs[is_live]) > 0.25:
        varied = patches[0, is_live]
        rings = ring_means(cosine_coefficients(varied) ** 2).mean(axis=0)
        if rings[2] > 4 * rings[7] and np.median(np.ptp(varied, axis=(1, 2))) > 0.1 * np.ptp(varied):
            return np.zeros_like(is_live)
    has_blank_side = across[:, [0, -1]].all(axis=2).any(axis=1) | down[:, :, [0, -1]].all(axis=1).any(axis=1)
    return is_live & ~(has_blank_side & (ties > 0.1 + 3 * np.quantile(ties[is_live], 0.25)))


def _piles(patches: np.ndarray) -> tuple[bool, bool]:
    """Whether the histogram ends in a pile on a level stretch, at each end. That of sparse photons falls steeply."""
    counts = np.unique(patches[:, :, ::3, ::3], return_counts=True)[1]
    if len(counts) < 16:
        return False, False

    def is_pile(end: np.ndarray) -> bool:
        is_level = end[3:5].sum() + 10 > 0.6 * end[1:3].sum()
        return bool(end[0] > max(_CLIPPED_SHARE * counts.sum(), 2 * end[1], 30) and is_level)

    return is_pile(counts), is_pile(counts[::-1])
