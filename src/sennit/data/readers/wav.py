"""WAV files, through SciPy."""

from pathlib import Path

import numpy as np
from scipy.io import wavfile

from sennit.data.errors import DataError
from sennit.data.stored import StoredArray, stretches, unpacked


def open_wav(path: Path) -> StoredArray:
    """The samples `(time, channels)`, with integers scaled so that full scale is -1 to 1."""
    _, samples = wavfile.read(path)
    if not samples.size:
        raise DataError(f"{path} holds no samples.")
    samples = samples.reshape(len(samples), -1)
    full_scale = 1.0 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.dtype.itemsize - 1)
    silence = full_scale if samples.dtype.kind == "u" else 0.0
    blocks = ((samples[rows] - silence) / full_scale for rows in stretches(samples.shape))
    return unpacked(blocks, samples.shape[1:], np.result_type(samples.dtype, np.float32))
