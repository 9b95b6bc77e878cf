"""What 8×8 patches reveal in the cosine basis: the spectrum of the flattest, and which channels or planes are alike."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SIDE = 8
# Each of the 64 cosine patterns lies in a ring of frequencies: 0 is the mean, 1 the two slopes, and 7 the finest.
RINGS = np.digitize(np.hypot(*np.indices((SIDE, SIDE))).ravel(), [0.5, 1.2, 2.3, 3.3, 4.6, 6.2, 8])
RING_SIZES = np.bincount(RINGS)
_RING_MEANS = (RINGS[:, None] == np.arange(len(RING_SIZES))) / RING_SIZES
_FINE, _COARSE = RINGS >= 6, (RINGS == 1) | (RINGS == 2)

_FEWEST_PATCHES = 100
_PATCHES_IN_A_BIN = 1400
_MOST_BINS = 10
# The flattest patches of a bin, and the flat ones, as shares of it.
_SHARES = (0.06, 0.3)

_JPEG_LUMA = np.array([0.299, 0.587, 0.114])
_JPEG_PATTERNS = [1, SIDE, SIDE + 1]
_JPEG_STEPS = np.arange(2, 33)


def patch_corners(shape: tuple[int, ...], most: int) -> tuple[np.ndarray, ...]:
    """The planes, rows and columns of at most `most` patches spread over a volume `(planes, h, w, ...)`."""
    places = (shape[0], shape[1] - SIDE + 1, shape[2] - SIDE + 1)
    count = math.prod(places)
    chosen = np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, False))
    return np.unravel_index(chosen, places)


def patches_at(volume: np.ndarray, corners: tuple[np.ndarray, ...]) -> np.ndarray:
    """Float64 patches `(channels, n, 8, 8)` of a volume `(planes, h, w, channels)`."""
    patches = sliding_window_view(volume, (SIDE, SIDE), axis=(1, 2))[corners]
    with np.errstate(invalid="ignore"):
        return np.ascontiguousarray(patches.swapaxes(0, 1), np.float64)


def cosine_coefficients(patches: np.ndarray) -> np.ndarray:
    """`(..., 64)` for patches `(..., 8, 8)`, but with a patch's mean in place of the first."""
    from scipy.fft import dctn

    # Measured from a pixel of its own, a patch keeps its detail however far it is from zero.
    coefficients = dctn(patches - patches[..., :1, :1], axes=(-2, -1), norm="ortho").reshape(*patches.shape[:-2], -1)
    coefficients[..., 0] = coefficients[..., 0] / SIDE + patches[..., 0, 0]
    return coefficients


def ring_means(energies: np.ndarray) -> np.ndarray:
    """`(..., 8)` for `(..., 64)`."""
    return np.einsum("...k,kr->...r", energies, _RING_MEANS)


class FlatSpectra(NamedTuple):
    """For each bin of brightness, the mean energy `(bins, 64)` of each pattern in the patches with least structure."""

    levels: np.ndarray
    counts: np.ndarray
    flattest: np.ndarray
    flat: np.ndarray


def flat_spectra(coefficients: np.ndarray, levels: np.ndarray) -> FlatSpectra:
    """Measure patches `(n, 64)` that have these levels of brightness.

    A ring is measured in the patches that are flattest in the other rings. Their noise is nearly independent of its
    own, so the choice leaves out the picture without making the noise look weaker.
    """
    rows = []
    for members in _brightness_bins(levels):
        energies = coefficients[members] ** 2
        energies[:, 0] = 0
        rings = ring_means(energies)
        usual = np.quantile(rings, 0.25, axis=0) + 1e-6 * np.median(rings[:, 1:]) + np.finfo(float).tiny
        structure = np.log(rings + 0.3 * usual) * np.minimum(RING_SIZES, 8) * (np.arange(8) > 0)
        order = np.argsort(structure.sum(axis=1, keepdims=True) - structure, axis=0)
        counts = [max(int(share * len(members)), min(len(members), _FEWEST_PATCHES // 2)) for share in _SHARES]
        chosen = np.take_along_axis(energies, order[: counts[1], RINGS], axis=0)
        level = levels[members[order[: counts[1], -2]]].mean()
        rows.append((level, len(members), chosen[: counts[0]].mean(axis=0), chosen.mean(axis=0)))
    return FlatSpectra(*map(np.array, zip(*rows)))


def _brightness_bins(levels: np.ndarray) -> list[np.ndarray]:
    """Indices of like levels. Bins hold equal shares, but are cut further where few patches span many levels."""
    order = np.argsort(levels, kind="stable")
    count = int(np.clip(len(levels) // _PATCHES_IN_A_BIN, 1, _MOST_BINS))
    low, high = np.quantile(levels, [0.002, 0.998], method="nearest")
    by_width = np.searchsorted(levels[order], low + (high - low) * np.array([0.07, 0.15, 0.3, 0.55]))
    cuts = [len(levels) * n // count for n in range(count + 1)]
    for cut in by_width:
        if min(abs(cut - other) for other in cuts) >= 2 * _FEWEST_PATCHES:
            cuts.append(cut)
    return [order[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]


class Likeness(NamedTuple):
    """How two channels or planes compare, patch by patch."""

    structure: float  # The correlation of what they show, without the noise.
    grain: float  # The correlation of their finest detail, which is mostly noise.
    grain_ratio: float  # The energy of the stronger grain over that of the weaker.


def likeness(first: np.ndarray, second: np.ndarray) -> Likeness:
    """Compare the coefficients `(n, 64)` of patches at the same places."""
    tiny = np.finfo(float).tiny
    grains = [np.mean(x[:, _FINE] ** 2, axis=1) for x in (first, second)]
    strengths = [float(np.median(grain)) + tiny for grain in grains]
    coarse = [x[:, _COARSE] for x in (first, second)]
    energies = [np.mean(x**2, axis=1) for x in coarse]
    # A few strong edges must not decide.
    weights = 1 / (np.sum([energy / (energy.mean() + tiny) for energy in energies], axis=0) + 2)
    signals = [max(np.mean(weights * (energy - grain)), 0) for energy, grain in zip(energies, grains)]
    # Where neither shows anything but noise, they are alike.
    faint = 0.1 * math.sqrt(strengths[0]) * math.sqrt(strengths[1]) * weights.mean() + tiny
    shared = np.mean(weights * np.mean(coarse[0] * coarse[1], axis=1))
    structure = (shared + faint) / (math.sqrt(signals[0]) * math.sqrt(signals[1]) + faint)
    products = np.mean(first[:, _FINE] * second[:, _FINE], axis=1)
    grain = np.median(products / (np.sqrt(grains[0]) * np.sqrt(grains[1]) + tiny))
    return Likeness(float(structure), float(grain), max(strengths) / min(strengths))


def jpeg_step(patches: np.ndarray, corners: tuple[np.ndarray, ...]) -> float:
    """The step to which JPEG has rounded the coarse patterns of these patches `(channels, n, 8, 8)`, or 0 if none.

    Only patches on its grid of blocks, wherever that lies, have coefficients that are whole multiples of a step.
    """
    values = np.unique(patches[0, :, ::4, ::4])
    if not 16 <= len(values) <= 256:
        return 0.0
    grey_level = np.diff(values).min()
    luma = np.einsum("c,c...->...", _JPEG_LUMA, patches) if len(patches) == 3 else patches[0]
    coefficients = cosine_coefficients(luma)[:, _JPEG_PATTERNS].T / grey_level
    phases = corners[1] % SIDE * SIDE + corners[2] % SIDE
    places = (np.arange(len(coefficients))[:, None] * SIDE**2 + phases).ravel()
    sizes = np.abs(coefficients).ravel().clip(max=1e4).astype(np.float32)

    def fit(step: int) -> np.ndarray:
        """From 0 to 1 for each pattern and phase. Zeros are multiples of any step, and few values prove little."""
        is_telling = sizes > step / 2
        votes = np.cos(np.float32(2 * math.pi / step) * sizes) * is_telling
        total, count = (np.bincount(places, x, len(coefficients) * SIDE**2) for x in (votes, is_telling))
        return (total / (count + 10)).reshape(len(coefficients), -1)

    fits = np.array([fit(step) for step in _JPEG_STEPS.tolist()])
    by_phase = fits.max(axis=0).mean(axis=0)
    if by_phase.max() < np.median(by_phase) + 0.25:
        return 0.0
    return float(grey_level * np.median(_JPEG_STEPS[fits[..., by_phase.argmax()].argmax(axis=0)]))
