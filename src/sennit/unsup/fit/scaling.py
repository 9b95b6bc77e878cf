"""Fitting the preprocessing that brings any data to the units in which the recipes' defaults hold."""

import logging
import math

import numpy as np

from sennit.core.param import State
from sennit.data.errors import DataError
from sennit.unsup.fit.datasets import MOST_HELD_OUT, Dataset, Matrix
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.settings import Settings
from sennit.unsup.preprocessing.contrast import PatchNorm
from sennit.unsup.preprocessing.whitening import standardization, zca_whitening

_MOST_WHITENED_FEATURES = 4096
# A patch whose variance is below this share of the pixels' squared range is mostly noise, and should stay small.
_FLAT = 0.1 / 144


def require_possible(settings: Settings, sample_shape: tuple[int, ...]) -> None:
    """Refuse, before any data is read, what `fit_preprocessor` could not do."""
    features = math.prod(sample_shape)
    if settings.whiten and features > _MOST_WHITENED_FEATURES:
        repair = "Pass `whiten=False`, or lower `patch=`." if settings.patch else "Pass `whiten=False`."
        raise ValueError(
            f"Whitening takes at most {_MOST_WHITENED_FEATURES} features, but a sample has {features}. {repair}"
        )


def fit_preprocessor(dataset: Dataset, settings: Settings) -> Preprocessor:
    """Contrast normalisation for patches, what the settings ask for, and then a mean variance of 1."""
    if settings.preprocess is False:
        return Preprocessor.unchanged(dataset.features)
    # A signal is preprocessed a moment at a time, so that it may have any length.
    shape = dataset.sample_shape[1:] if len(dataset.sample_shape) == 2 else dataset.sample_shape
    rows = dataset.fitting.reshape(-1, math.prod(shape))
    contrast = whitening = column_scale = None
    if settings.standardize:
        column_scale = State(_deviations(rows, dataset.held_out), full_precision=True)
        rows = rows / np.asarray(column_scale)
    elif len(shape) == 1 and settings.standardize is None and not settings.rows:
        _warn_if_one_column_rules(dataset, rows)
    try:
        if len(shape) > 1:
            contrast = _contrast(rows)
            rows = np.asarray(contrast(rows))
        if settings.whiten:
            # A smaller ridge would amplify the noise of JPEG photos until the filters learn that.
            whitening = zca_whitening(rows, ridge=1.0, relative=True)
            rows = np.asarray(whitening(rows))
        scale = standardization(rows)
    except ValueError as error:
        raise DataError(f"{dataset.name}, read as float32: {error}") from None
    of_rows = {"columns": dataset.columns, "column_scale": column_scale, "origin": dataset.origin, "fill": dataset.fill}
    return Preprocessor(shape, contrast, whitening, scale, **of_rows)  # type: ignore[arg-type]


def pixel_range(preprocess: Preprocessor) -> float | None:
    """How widely the pixels of the training images ranged, or None for a model of a matrix."""
    if preprocess.contrast is None:
        return None
    return math.sqrt(preprocess.contrast.eps / _FLAT / math.prod(preprocess.sample_shape))


def _deviations(rows: np.ndarray, held_out: Matrix) -> np.ndarray:
    """Of each column. A constant one takes its own size, so that no rounding of it is blown up."""
    varies, sizes = np.ptp(rows, axis=0) > 0, np.abs(rows[0])
    if not varies.all():  # If its only other values are held out, they would swamp the figures in their raw units.
        sizes = np.maximum(sizes, np.abs(held_out[:MOST_HELD_OUT].reshape(-1, len(sizes))).max(0))
    deviations = np.where(varies, rows.std(0, dtype=float), sizes)
    return np.where(deviations > 0, deviations, 1).astype(np.float32)


def _warn_if_one_column_rules(dataset: Dataset, rows: np.ndarray) -> None:
    variances = rows.var(0, dtype=float)
    if len(variances) > 2 and variances.max() > 0.9 * variances.sum():
        column = (dataset.columns or range(len(variances)))[variances.argmax()]
        logging.getLogger("sennit").warning(
            f"The column {column!r} of {dataset.name} has {variances.max() / variances.sum():.1%} of the "
            "variance, so the model will learn little else. If their units differ, pass `standardize=True`."
        )


def _contrast(patches: np.ndarray) -> PatchNorm:
    if not np.ptp(patches, axis=1).any():
        raise ValueError("The data is constant: every patch is flat, so there is nothing to learn.")
    some = patches[:: math.ceil(len(patches) / 2000)]
    darkest, brightest = np.quantile(some, [0.001, 0.999])
    span = float(brightest - darkest or np.ptp(patches))
    return PatchNorm(_FLAT * patches.shape[1] * span**2)
