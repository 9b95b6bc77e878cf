"""The noise of one channel, as a variance that follows the brightness times a spectrum, fitted to flat patches."""

import math
from typing import NamedTuple

import numpy as np

from sennit.restoration.spectra import RING_SIZES, RINGS, SIDE, FlatSpectra, ring_means

# Noise is as strong in the flattest patches as in the flat ones, and texture is not. Between these ratios of their
# deviations, correlated grain goes from being taken for noise to being taken for texture.
_UNEVENNESS = (1.17, 1.27)
# JPEG adds this much to the ratio for faint grain, which ends between these shares of the picture's range.
_UNEVENNESS_OF_JPEG = 0.28
_FAINT_CONTRAST = (0.028, 0.04)
# Between these shares of the range, the flattest patches go from calm to busy.
_BUSY_CONTRAST = (0.032, 0.05)
# A ring's energy in the flat patches over that in the flattest: for noise, and for the most even textures.
_NOISE_GAIN, _TEXTURE_GAIN = 1.12, 1.6
_SMEAR_GAIN = (1.08, 1.18)
# The deviation of JPEG's own error in the coarsest patterns, in steps of its rounding.
_JPEG_PEAK_ERROR = 0.7
# Its variance over all patterns, in squared steps: in a smooth picture, and in a detailed one.
_JPEG_VARIANCE = (0.06, 0.33)
# Flat blocks, whose fine noise JPEG has erased, understate the variance in the others by this factor.
_JPEG_ERASURE = 1.25
# JPEG leaves the colour differences of flat blocks no noise to measure, so their peak is set by that of brightness.
_CHROMA_PEAKS = (1.4, 3.0)
# Real noise is less regular than its model, so the filter's spectrum is drawn towards its peak by an exponent, and
# raised by a gain. Both grow as JPEG's step goes between these multiples of the peak's deviation.
_JPEG_SHARE = (0.2, 0.7)
_WHITENING, _GAIN = (0.2, 0.95), (1.0, 1.35)
_TINY = 1e-300


class NoiseModel(NamedTuple):
    """Stationary noise whose variance depends on the brightness."""

    levels: np.ndarray  # Rising levels of brightness, between which the variance is linear.
    variances: np.ndarray
    spectrum: np.ndarray | None = None  # `(8, 8)`: what to remove of each pattern, in variances. None if white.

    def variance_at(self, levels: np.ndarray) -> np.ndarray:
        """The variance of pixels that are this bright without their noise."""
        return np.interp(levels, self.levels, self.variances)


def white_noise(variance: float) -> NoiseModel:
    """The same at every brightness."""
    return NoiseModel(np.zeros(1), np.array([variance]))


class _Measured(NamedTuple):
    """One channel's curve, whose mean is 1, and the energies `(64,)` that go with that mean."""

    levels: np.ndarray
    curve: np.ndarray
    flattest: np.ndarray
    flat: np.ndarray


def fit_models(
    channels: list[FlatSpectra], ends: tuple[float, float], jpeg_step: float, surviving: float
) -> list[NoiseModel]:
    """For one channel, or for brightness and two colour differences.

    The levels run between `ends`. `surviving` is the share of the brightness's coefficients that exceed `jpeg_step`.
    """
    measured = [_pooled(spectra, ends) for spectra in channels]
    rings = [(ring_means(channel.flattest), ring_means(channel.flat)) for channel in measured]
    floors = [_white_floor(*pair) for pair in rings]
    contrast = math.sqrt(rings[0][0][3]) / (ends[1] - ends[0])
    trust = _trust(*rings[0], channels[0].counts.sum(), contrast, jpeg_step)
    if not (trust or jpeg_step):
        return [NoiseModel(channel.levels, floor * channel.curve) for channel, floor in zip(measured, floors)]

    spectra = [
        floor
        + trust * (_correlated(channel.flattest, channel.flat, contrast, index > 0, jpeg_step > 0) - floor)
        + _TINY
        for index, (channel, floor) in enumerate(zip(measured, floors))
    ]
    first_peak = max(spectra[0][0, 0], (_JPEG_PEAK_ERROR * jpeg_step) ** 2)
    jpeg_share = jpeg_step / math.sqrt(first_peak)
    whitening, gain = (float(np.interp(jpeg_share, _JPEG_SHARE, span)) for span in (_WHITENING, _GAIN))
    least, most = _CHROMA_PEAKS[0] * first_peak * min(jpeg_share / _JPEG_SHARE[1], 1), _CHROMA_PEAKS[1] * first_peak
    peaks = [first_peak, *(np.clip(spectrum[0, 0], least, most) for spectrum in spectra[1:])]

    is_coarsest = RINGS.reshape(SIDE, SIDE) <= 1
    spectra = [np.where(is_coarsest, peak, np.minimum(spectrum, peak)) for spectrum, peak in zip(spectra, peaks)]
    # JPEG adds error to the coefficients that survive it. Flat patches show that only for those that the noise lifts.
    unseen = 3.7 * surviving * jpeg_step**2 - 0.9 * _JPEG_ERASURE * sum(spectrum.mean() for spectrum in spectra)
    rounding = np.clip(unseen, *np.multiply(_JPEG_VARIANCE, jpeg_step**2))

    models = []
    for (levels, curve, _, _), spectrum, peak in zip(measured, spectra, peaks):
        variance = spectrum.mean()
        if jpeg_step:
            variance = _JPEG_ERASURE * variance + rounding / len(channels)
            curve = np.sqrt(curve)  # Erasing the weakest noise exaggerates the curve.
        removed = gain * spectrum ** (1 - whitening) * peak**whitening
        models.append(NoiseModel(levels, variance * curve, removed / variance))
    return models


def _pooled(spectra: FlatSpectra, ends: tuple[float, float]) -> _Measured:
    strengths, weights = _strengths(spectra)
    levels, variances = _curve(spectra.levels, strengths, weights, ends)
    mean = np.average(np.interp(spectra.levels, levels, variances), weights=spectra.counts)
    shares = mean * weights / strengths
    return _Measured(levels, variances / mean, shares @ spectra.flattest, shares @ spectra.flat)


def _strengths(spectra: FlatSpectra) -> tuple[np.ndarray, np.ndarray]:
    """The relative variance of the noise in each bin, and weights that are low for bins with no flat patches."""
    flat = ring_means(spectra.flat)
    flat, flattest = (
        np.log(rings + 1e-9 * flat.max(axis=1, keepdims=True) + _TINY) for rings in (flat, ring_means(spectra.flattest))
    )
    steepness = flat[:, 2:4].mean(axis=1) - flat[:, 4:7].mean(axis=1)
    weights = np.sqrt(spectra.counts) * np.exp(-2 * np.maximum(steepness - np.quantile(steepness, 0.3), 0))
    weights /= weights.sum()
    # The rings in which the flattest and the flat patches agree are those that hold only noise.
    purity = RING_SIZES[2:] / (np.maximum(weights @ (flat - flattest)[:, 2:], 0) + 0.05) ** 2
    return np.exp(flat[:, 2:] @ purity / purity.sum()), weights


def _trust(flattest: np.ndarray, flat: np.ndarray, count: int, contrast: float, jpeg_step: float) -> float:
    """From 0 to 1: how much of the rings' energy above a white floor is noise."""
    # Only rings that stand above the floor by more than chance have a say, and of those the two most even.
    excess, flat_excess = flattest[3:7] - flattest[5:].min(), flat[3:7] - flat[5:].min()
    is_clear = excess > (0.22 + 12 / math.sqrt(count)) * flattest[5:].min()
    if not is_clear.any():
        return 0.0
    gains = np.maximum(flat_excess[is_clear] / excess[is_clear], flat[3:7][is_clear] / flattest[3:7][is_clear])
    unevenness = math.sqrt(np.sort(gains)[:2].mean())
    # A small picture shows less of a texture's variety, so there a spectrum that keeps rising counts against it.
    unevenness += max(math.sqrt(flattest[2] / (flattest[3] + _TINY)) - 1.4, 0) * max(25 / math.sqrt(count) - 0.2, 0)
    unevenness += np.interp(contrast, _BUSY_CONTRAST, (0, 0.05))  # A mistake would cost more.
    if jpeg_step:
        # JPEG leaves faint noise uneven and steep. Strong noise passes through it, so strong and steep is texture.
        is_faint = np.interp(contrast, _FAINT_CONTRAST, (1, 0))
        unevenness -= _UNEVENNESS_OF_JPEG * (is_faint if flattest[3] < 2 * flattest[4] else 2 * is_faint - 1)
    return float(np.interp(unevenness, _UNEVENNESS, (1, 0)))


def _white_floor(flattest: np.ndarray, flat: np.ndarray) -> float:
    """The variance of the white part of the noise."""
    finest, even = (
        min(np.average(rings[6:], weights=RING_SIZES[6:]), 1.05 * rings[5:].min()) for rings in (flattest, flat)
    )
    # Where the spectrum slopes and even its finest rings are uneven, much of what they hold is texture.
    is_textured = np.interp(flattest[3] / (finest + _TINY), (1.3, 2), (0, 1))
    textured = finest * min(1.12 * finest / (even + _TINY), 1) ** 3
    return float(even + is_textured * (textured - even))


def _correlated(flattest: np.ndarray, flat: np.ndarray, contrast: float, is_chroma: bool, is_jpeg: bool) -> np.ndarray:
    """The spectrum `(8, 8)`, without what the picture adds: it must level off towards the coarsest patterns."""
    rings = np.minimum(ring_means(flat), 1.4 * ring_means(flattest)) + _TINY
    if not is_jpeg:
        # The more a ring gains from the flattest patches to the flat ones, the more picture even the flattest hold.
        gains = ring_means(flat) / (ring_means(flattest) + _TINY)
        least = max(gains[2:].min(), 1)
        rings = ring_means(flattest) * min(least, 1.4) / np.maximum(gains / least, 1) ** 0.5 + _TINY
    # Where even the flattest patches are busy, their texture may vary as little as `_TEXTURE_GAIN`.
    shares = np.interp(ring_means(flat) / (ring_means(flattest) + _TINY), (_NOISE_GAIN, _TEXTURE_GAIN), (1, 0.1))
    cautious = np.minimum(np.maximum.accumulate((shares * ring_means(flattest))[::-1])[::-1] + _TINY, rings)
    if not is_chroma:
        rings *= (cautious / rings)[np.arange(len(rings)).clip(3)] ** np.interp(contrast, _BUSY_CONTRAST, (0, 1))
    # Smeared noise levels off late, but unlike texture it is even in the coarse rings too.
    persistence = np.interp((ring_means(flat) / (ring_means(flattest) + _TINY))[2:5].max(), _SMEAR_GAIN, (0.95, 0.7))
    for ring in () if is_chroma else (3, 2, 1):
        growth = max((rings[ring + 1] / rings[ring + 2]) ** (0.7 if is_jpeg else persistence), 1.15)
        rings[ring] = min(rings[ring], growth * rings[ring + 1])
    spectrum = flat * (rings / (ring_means(flat) + _TINY))[RINGS]
    spectrum[RINGS <= 1] = rings[1]
    spectrum = spectrum.reshape(SIDE, SIDE)
    # Stripes lie along an axis of the spectrum, and other regular patterns are peaks in it.
    spectrum[0, 2:] = np.minimum(spectrum[0, 2:], 2 * spectrum[1, 2:])
    spectrum[2:, 0] = np.minimum(spectrum[2:, 0], 2 * spectrum[2:, 1])
    falling = np.minimum.accumulate(np.minimum.accumulate(spectrum, axis=0), axis=1)
    return np.minimum(spectrum, 2 * falling).clip(1e-4 * rings[1])


def _curve(
    levels: np.ndarray, strengths: np.ndarray, weights: np.ndarray, ends: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Variance against brightness: a line, as photons give, bent towards the bins that can be relied on."""
    typical = math.exp(weights @ np.log(strengths))
    spread = np.ptp(levels)
    if len(levels) < 3 or spread == 0:
        return levels[:1], np.array([typical])

    strengths = strengths / typical
    knots = np.array([min(ends[0], levels[0]), *levels, max(ends[1], levels[-1])])
    design = np.stack([np.ones_like(knots), (knots - levels[0]) / spread], axis=1)
    line = np.array([1, *strengths, 1])
    for _ in range(8):
        misfit = np.log(strengths / line[1:-1])
        say = np.sqrt(weights / (1 + (misfit / 0.25) ** 2)) / np.sqrt(line[1:-1] * np.maximum(strengths, line[1:-1]))
        solution = np.linalg.lstsq(design[1:-1] * say[:, None], strengths * say)[0]
        line = np.maximum(design @ solution, 0.5 * strengths.min())

    # Texture only adds, so a bin below the line is believed, and one above it only as far as it is flat.
    misfit = np.log(strengths / line[1:-1])
    misfit = np.where(misfit > 0, np.minimum(misfit, 1) * weights / weights.max(), misfit)
    variances = line * np.exp(np.pad(misfit, 1, mode="edge"))
    if math.sqrt(np.cov(np.log(variances[1:-1]), aweights=weights, ddof=0)) < 0.1:
        return levels[:1], np.array([typical])
    variances[0] = min(variances[0], variances[1])
    variances[-1] = max(variances[-1], variances[-2])
    return knots, typical * variances
