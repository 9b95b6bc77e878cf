"""Keeping the mean brightness, which lopsided noise, clipping and rounding would each shift."""

import math

import numpy as np

from sennit.restoration.noise import Noise
from sennit.restoration.noise_models import NoiseModel

_DRIFT_RADIUS = 9
# Rounding to an integer can move a value under this by more than 1%.
_FEW_COUNTS = 50


def is_like_photons(removed: np.ndarray, model: NoiseModel) -> bool:
    """Whether the noise is skewed, or depends much on the brightness."""
    sample = removed[:, ::2, ::2].astype(np.float64)
    is_skewed = abs(np.mean(sample**3)) > 0.2 * np.mean(sample**2) ** 1.5
    return bool(is_skewed or model.variances.max() > 4 * model.variances.min())


def without_drift(removed: np.ndarray, brightness: np.ndarray, is_shown: np.ndarray, model: NoiseModel) -> np.ndarray:
    """Photon noise and clipped noise are lopsided, so a group misses its mean. What is removed should average zero."""
    from scipy.ndimage import gaussian_filter

    def around(values: np.ndarray) -> np.ndarray:
        return gaussian_filter(values * is_shown, _DRIFT_RADIUS, truncate=3, axes=(-2, -1))

    # In proportion to the variance, so that a dim background takes no share of a bright neighbour's drift.
    variance = model.variance_at(gaussian_filter(brightness, 3, axes=(-2, -1))).astype(np.float32)
    # Each neighbourhood is first made right on its own terms. What its bright parts still owe keeps the sum.
    removed = removed - variance * around(removed / variance) / np.maximum(around(np.ones_like(variance)), 1e-20)
    return removed - variance * around(removed / np.maximum(around(variance), 1e-20))


def before_clipping(means: np.ndarray, noise: Noise, low: float, high: float) -> np.ndarray:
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


def dithered(values: np.ndarray) -> np.ndarray:
    """Offsets under a half for small counts, so that rounding keeps their mean: a background of 0.3 is not lost."""
    rows, columns = np.ogrid[: values.shape[1], : values.shape[2]]
    offsets = (0.7548776662 * rows + 0.5698402910 * columns) % 1 - 0.5  # Roberts's evenly spread sequence.
    return values + offsets[..., None] * (np.abs(values) < _FEW_COUNTS)
