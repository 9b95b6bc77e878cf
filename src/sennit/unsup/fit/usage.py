"""How much each unit of a fitted model is used on some rows."""

import math

import numpy as np
from scipy.sparse import csr_array

from sennit.devices.shards import fetched
from sennit.unsup.fit.encoding import Coder
from sennit.unsup.fit.pipeline import Pipeline

_ROWS_AT_ONCE = 2048


def usual_peaks(pipeline: Pipeline, rows: np.ndarray) -> np.ndarray:
    """Each unit's largest activation on raw rows. A unit that is never active takes the median of the others'."""
    coder = Coder(pipeline)
    peaks = np.zeros(coder.code_shape, np.float32)
    for block in np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE)):
        codes = csr_array(coder.encode(block).codes)
        np.maximum.at(peaks, codes.indices, np.abs(codes.data))
    return np.where(peaks > 0, peaks, np.median(peaks[peaks > 0]) if peaks.any() else 1).astype(np.float32)


def energies(pipeline: Pipeline, rows: np.ndarray) -> np.ndarray:
    """The sum of squares of what each unit adds to some of these raw rows."""
    codes = csr_array(Coder(pipeline).encode(rows[:: math.ceil(len(rows) / _ROWS_AT_ONCE)]).codes)
    sums = np.bincount(codes.indices, np.square(codes.data), codes.shape[1])
    return np.asarray(sums * fetched((pipeline.model.atoms**2).sum(1)))
