"""Fitting the preprocessing that brings any data to the units in which the recipes' defaults hold."""

import math

import numpy as np

from sennit.data.errors import DataError
from sennit.recipes.datasets import Dataset
from sennit.recipes.settings import Settings
from sennit.unsup.models.pipeline import Preprocessor
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.whitening import standardization, zca_whitening

_MOST_WHITENED_FEATURES = 4096
# A patch whose variance is below this share of the pixels' squared range is mostly noise, and should stay small.
_FLAT = 0.1 / 144


def require_possible(settings: Settings, sample_shape: tuple[int, ...]) -> None:
    """Refuse, before any data is read, what `fit` could not do."""
    features = math.prod(sample_shape)
    if settings.whiten and features > _MOST_WHITENED_FEATURES:
        repair = "Pass --no-whiten, or lower --patch." if settings.patch else "Pass --no-whiten."
        raise ValueError(
            f"Whitening takes at most {_MOST_WHITENED_FEATURES} features, but a sample has {features}. {repair}"
        )


def fit(dataset: Dataset, settings: Settings) -> Preprocessor:
    """Contrast normalisation for patches, whitening if it is asked for, and then a mean variance of 1."""
    rows = dataset.fitting
    contrast = whitening = None
    try:
        if len(dataset.sample_shape) > 1:
            contrast = _contrast(rows)
            rows = np.asarray(contrast(rows))
        if settings.whiten:
            # A smaller ridge would amplify the noise of JPEG photos until the filters learn that.
            whitening = zca_whitening(rows, ridge=1.0, relative=True)
            rows = np.asarray(whitening(rows))
        scale = standardization(rows)
    except ValueError as error:
        raise DataError(f"{dataset.name}, read as float32: {error}") from None
    return Preprocessor(dataset.sample_shape, contrast, whitening, scale)


def pixel_range(preprocess: Preprocessor) -> float | None:
    """How widely the pixels of the training images ranged, or None for a model of a matrix."""
    if preprocess.contrast is None:
        return None
    return math.sqrt(preprocess.contrast.eps / _FLAT / math.prod(preprocess.sample_shape))


def _contrast(patches: np.ndarray) -> PatchNorm:
    if not np.ptp(patches, axis=1).any():
        raise ValueError("The data is constant: every patch is flat, so there is nothing to learn.")
    some = patches[:: math.ceil(len(patches) / 2000)]
    darkest, brightest = np.quantile(some, [0.001, 0.999])
    span = float(brightest - darkest or np.ptp(patches))
    return PatchNorm(_FLAT * patches.shape[1] * span**2)
