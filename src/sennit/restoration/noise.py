"""What a picture reveals about its own noise: how strong it is, and whether it was clipped."""

import math
from typing import NamedTuple

import numpy as np

from sennit.core.types import ArrayInput
from sennit.restoration.pictures import checked_plane, colors_of
from sennit.restoration.tiles import tiles
from sennit.unsup.preprocessing.patches import grid_patches, sample_patches
from sennit.unsup.preprocessing.samples import require_unmasked

_SIZE = 7
_MOST_PATCHES = 30_000
# Fewer patches than this show too little of their covariance.
_FEWEST_PATCHES = 400
# A cosine pattern is coarse if its two frequencies add up to at most this.
_COARSE = 4
# Noise has been clipped if this share of the values equal the lowest, or the highest.
_CLIPPED_SHARE = 1e-3
_DRIFT_RADIUS = 12


def estimate_noise(image: ArrayInput, *, alpha: bool = False) -> float:
    """Estimate the deviation of the white noise in a picture.

    Noise adds the same variance to every direction in the space of patches, and a picture fills only some directions.
    So this takes the patches with the least coarse structure, and finds the level at which the eigenvalues of their
    fine detail flatten out.

    Args:
        image: `(h, w)`, or `(h, w, c)` with grey or RGB channels and perhaps alpha, which is ignored.

    Returns:
        The deviation σ in each channel, in the image's own units.

    Example:
        >>> round(estimate_noise(100 + 5 * jax.random.normal(jax.random.key(0), (128, 128))))
        5
    """
    require_unmasked("The image", image)
    colors = colors_of(checked_plane("estimate_noise", image, alpha), alpha)
    return noise_level(colors, value_range(colors))


class Range(NamedTuple):
    """The lowest and the highest value of a picture, and whether values seem to have been clipped to each."""

    low: float
    high: float
    is_low_clipped: bool
    is_high_clipped: bool


def value_range(colors: np.ndarray) -> Range:
    """The `Range` of `(h, w, c)` values, which must be finite."""
    with np.errstate(invalid="ignore"):
        low, high = colors.min(), colors.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError("The image holds NaN or infinity. Fill those pixels first, with inpaint.")

    def is_common(value: float) -> bool:
        count = sum(np.count_nonzero(colors[tile.core] == value) for tile in tiles(*colors.shape[:2]))
        return bool(count > max(_CLIPPED_SHARE * colors.size, colors.shape[2]))

    return Range(float(low), float(high), is_common(low), is_common(high))


def noise_level(colors: np.ndarray, limits: Range) -> float:
    """`estimate_noise` for `(h, w, c)` values."""
    span = limits.high - limits.low
    if span == 0:
        return 0.0
    height, width, channels = colors.shape
    if height * width <= _MOST_PATCHES:
        patches = grid_patches(colors, _SIZE, 1)
    else:
        patches = sample_patches(colors, _SIZE, _MOST_PATCHES)
    variances = []
    for channel in range(channels):
        chosen = _showing_all_noise(patches[..., channel].astype(np.float64), limits)
        # Measured from a pixel of its own, a patch keeps its detail however far off the picture's extremes are.
        variances.append(_noise_variance((chosen - chosen[:, :1, :1]) / span))
    return span * math.sqrt(np.mean(variances))


def without_noise(values: np.ndarray, noise: np.ndarray, sigma: float, limits: Range) -> np.ndarray:
    """`values − noise`, both `(h, w, c)`, corrected for clipping, which lightens shadows and darkens highlights."""
    from scipy.ndimage import gaussian_filter

    if not (limits.is_low_clipped or limits.is_high_clipped):
        return values - noise
    # Clipped noise is lopsided, so a group of like patches misses its mean. What is removed should average zero.
    drift = gaussian_filter(noise, _DRIFT_RADIUS, axes=(0, 1))
    return _before_clipping(values - noise + drift, sigma, limits)


def _before_clipping(means: np.ndarray, sigma: float, limits: Range) -> np.ndarray:
    """The values that have these means once noise is added and the sum is clipped."""
    from scipy.special import ndtr

    def mean_excess(distance: np.ndarray) -> np.ndarray:
        """The mean of max(noise − distance, 0)."""
        t = np.minimum(distance / sigma, 10)
        return sigma * (np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi) - t * ndtr(-t))

    # The table is dense near the two ends, where it bends.
    near = np.linspace(0, min(6 * sigma, (limits.high - limits.low) / 2), 64, endpoint=False)
    values = np.concatenate([limits.low + near, limits.high - near[::-1]])
    raised = limits.is_low_clipped * mean_excess(values - limits.low)
    lowered = limits.is_high_clipped * mean_excess(limits.high - values)
    return np.interp(means, values + raised - lowered, values)


def _showing_all_noise(patches: np.ndarray, limits: Range) -> np.ndarray:
    """Those patches that are neither clipped nor blank, if enough are left."""
    lowest, highest = patches.min(axis=(1, 2)), patches.max(axis=(1, 2))
    is_blank = lowest == highest
    if is_blank.mean() > 0.5:  # A drawing, whose edges are no noise.
        return patches[is_blank]
    is_clipped = (limits.is_low_clipped & (lowest == limits.low)) | (limits.is_high_clipped & (highest == limits.high))
    is_whole = ~is_blank & ~is_clipped
    return patches[is_whole] if is_whole.sum() >= 2 * _FEWEST_PATCHES else patches[~is_blank]


def _noise_variance(patches: np.ndarray) -> float:
    from scipy.fft import dctn

    coefficients = dctn(patches, axes=(1, 2), norm="ortho")
    frequency = np.add.outer(range(_SIZE), range(_SIZE))
    coarse = coefficients[:, (frequency > 0) & (frequency <= _COARSE)]
    fine = coefficients[:, frequency > _COARSE]

    # The noise in the fine coefficients is independent of that in the coarse, so this choice does not bias it.
    structure = np.sum(coarse**2, axis=1)
    fine = fine[structure <= np.median(structure)]
    if len(fine) < _FEWEST_PATCHES:
        return float(np.mean(fine**2))

    # The eigenvalues of noise alone lie evenly about their mean. Those of the picture are larger, and drag it up.
    eigenvalues = np.linalg.eigvalsh(fine.T @ fine / len(fine)).clip(min=0)
    while len(eigenvalues) > 2 and eigenvalues.mean() > 1.02 * np.median(eigenvalues):
        eigenvalues = eigenvalues[:-1]
    return float(eigenvalues.mean())
