"""Denoising one tile: a few passes of shrinkage over groups of like patches."""

import math
from typing import NamedTuple

import numpy as np

from sennit.restoration.dictionaries import sparse_estimate
from sennit.restoration.noise_models import NoiseModel
from sennit.restoration.patch_groups import Grouping, PatchNoise, like_patches, reference_corners, shrink_groups
from sennit.restoration.spectra import SIDE
from sennit.restoration.tiles import Advance


class _Refinement(NamedTuple):
    """A pass that gives the estimate back some of what was removed, and shrinks that with the estimate as its pilot."""

    feedback: float  # The share that is given back.
    caution: float  # The variance to remove, as a multiple of that of the noise given back.


_REFINEMENTS = (_Refinement(0.6, 1.4), _Refinement(0.3, 2.0), _Refinement(0.15, 2.8))
# For the first pass and each refinement.
_GREY = (
    Grouping(size=7, members=64, stride=6, radius=12),
    Grouping(size=8, members=48, stride=6, radius=26),
    Grouping(size=7, members=56, stride=6, radius=26),
    Grouping(size=6, members=64, stride=6, radius=26),
)
_COLOR = (
    *_GREY[:2],
    Grouping(size=5, members=64, stride=5, radius=26, jointly=True),
    Grouping(size=4, members=64, stride=4, radius=20, jointly=True),
)
_STACK = (
    Grouping(size=5, members=96, stride=5, radius=10, depth=3, reach=1),
    Grouping(size=6, members=64, stride=5, radius=14, depth=3, reach=1),
    Grouping(size=5, members=64, stride=5, radius=14, depth=3, reach=2),
    Grouping(size=4, members=64, stride=4, radius=14, depth=3, reach=2),
)
_PAIR = tuple(Grouping(size=size, members=64, stride=4, radius=16, depth=2) for size in (5, 6, 5, 4))
_FIRST_SHARPENINGS = 5
# Patches are compared in a blend of the estimate and this much of the pass's noisier input.
_NOISE_IN_THE_GUIDE = 0.3
_LEAST_VARIANCE = 1e-3


def clean_volume(noisy: np.ndarray, models: list[NoiseModel], atoms: np.ndarray | None, advance: Advance) -> np.ndarray:
    """Denoise a float32 volume `(channels, planes, h, w)`, whose first channel is its brightness."""
    from scipy.ndimage import median_filter, uniform_filter

    channels, planes = noisy.shape[:2]
    groupings = (_COLOR if channels == 3 else _GREY) if planes == 1 else _PAIR if planes == 2 else _STACK
    first, *others = (grouping._replace(depth=min(grouping.depth, planes)) for grouping in groupings)

    calm = noisy[0]
    if models[0].variances[-1] > 4 * models[0].variances[0]:
        # Patches with a stray photon in the same place would find each other, and their mean would keep it.
        calm = np.minimum(calm, median_filter(calm, (1, 3, 3)))

    # The largest variance that n samples of white noise show in d dimensions is about (1 + √(d/n))².
    strongest = (1 + first.size * math.sqrt(first.depth / first.members)) ** 2
    groups = like_patches(calm, reference_corners(noisy.shape[1:], first, 0), first)
    noise = _patch_noise(models, uniform_filter(noisy[0], (1, 3, 3)))
    estimate = shrink_groups(noisy, noisy, groups, first, strongest, noise, sharpenings=_FIRST_SHARPENINGS)
    if atoms is not None:
        sparse = [sparse_estimate(noisy[:, plane], atoms) for plane in range(planes)]
        estimate = (estimate + np.stack(sparse, axis=1)) / 2
    advance(1 / len(groupings))

    for turn, (grouping, (feedback, caution)) in enumerate(zip(others, _REFINEMENTS), 1):
        given_back = feedback * (noisy - estimate)
        guide = estimate[0] + _NOISE_IN_THE_GUIDE * feedback * (calm - estimate[0])
        groups = like_patches(guide, reference_corners(guide.shape, grouping, turn), grouping)
        noise = _patch_noise(models, estimate[0])
        estimate = shrink_groups(estimate + given_back, estimate, groups, grouping, caution * feedback**2, noise)
        advance(1 / len(groupings))
    return estimate


def _patch_noise(models: list[NoiseModel], brightness: np.ndarray) -> PatchNoise:
    if all(model.spectrum is None and np.allclose(model.variances, 1) for model in models):
        return PatchNoise()
    variances = np.stack([model.variance_at(brightness).astype(np.float32) for model in models]).clip(_LEAST_VARIANCE)
    if all(model.spectrum is None for model in models):
        return PatchNoise(variances)
    spectra = np.stack([np.ones((SIDE, SIDE)) if model.spectrum is None else model.spectrum for model in models])
    return PatchNoise(variances, spectra)
