"""How much each unit of a fitted model is used on some rows."""

import math

import numpy as np
from scipy import sparse

from sennit.devices.shards import fetched
from sennit.unsup.fit.encoding import Coder
from sennit.unsup.fit.pipeline import Pipeline

_ROWS_FOR_ENERGIES = 2048


def usual_peaks(pipeline: Pipeline, rows: np.ndarray) -> np.ndarray:
    """Each unit's largest activation on raw rows. A unit that is never active takes the median of the others'."""
    coder = Coder(pipeline)
    peaks = np.zeros(coder.code_shape, np.float32)
    for codes in coder.entries(rows):
        np.maximum.at(peaks, codes.indices, np.abs(codes.data))
    return np.where(peaks > 0, peaks, np.median(peaks[peaks > 0]) if peaks.any() else 1).astype(np.float32)


def energies(pipeline: Pipeline, rows: np.ndarray) -> np.ndarray:
    """The sum of squares of what each unit adds to some of these raw rows."""
    codes = sparse.vstack(list(Coder(pipeline).entries(rows[:: math.ceil(len(rows) / _ROWS_FOR_ENERGIES)])), "csr")
    sums = np.bincount(codes.indices, np.square(codes.data), codes.shape[1])
    return np.asarray(sums * fetched((pipeline.model.atoms**2).sum(1)))
