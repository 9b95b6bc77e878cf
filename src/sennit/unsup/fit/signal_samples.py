"""Samples from a signal: windows of consecutive rows, in which each column is a channel."""

import math

import numpy as np

from sennit.data.errors import DataError
from sennit.data.rows import Rows
from sennit.unsup.fit import datasets
from sennit.unsup.fit.centering import Centering
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.settings import Settings

_MOST_WINDOWS = 50_000
_MOST_HELD_OUT = 200
_MOST_FITTED = 2000
_ROWS_TO_TELL_A_CLOCK = 1000
_STEADY = 0.98


class SignalSampler(Sampler):
    """Windows of `patch` rows, none of which spans two files. A tenth of each file is held out."""

    kind = "signal"
    foreign_options = ("color", "samples", "keep_outliers", "target", "preprocess")
    refusal = "{option} is not for a signal, which {data} is taken for."

    def __init__(self, rows: Rows) -> None:
        super().__init__(datasets.name_of(rows), rows.shape[1], rows.columns)
        self.defaults = {"whiten": False, "standardize": rows.is_table or None}
        self.rows = rows

    def outline(self) -> object:
        return self.rows.file_lengths, self.rows.columns

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        assert settings.patch is not None
        return settings.patch, self.width

    def dataset(self, settings: Settings, validation: Sampler | None = None) -> Dataset:
        shape = self.sample_shape(settings)
        length, judged = shape[0], validation or self
        if not isinstance(judged, SignalSampler) or judged.width != self.width:
            raise DataError(f"{judged.name} is no signal of {self.width} channels, as {self.name} is.")
        starts, ends = self._files()
        fitted = _thinned(np.arange(len(self.rows)), datasets.MOST_FITTED)
        centering = Centering.of(self.rows, fitted, settings, has_spikes=True)
        rows = centering.applied(self.rows)
        if validation:
            held_starts, held_ends = judged._files()
        else:
            held_starts, held_ends = np.transpose([_typical_tenth(rows, *file, length) for file in zip(starts, ends)])
            starts, ends = np.c_[starts, held_ends].ravel(), np.c_[held_starts, ends].ravel()
        trained = _spread_over(starts, ends, length, _MOST_WINDOWS)
        held = _spread_over(held_starts, held_ends, length, _MOST_HELD_OUT)
        if not (len(trained) and len(held)):
            raise DataError(
                f"{(judged if len(trained) else self).name} is too short to train on one window of {length} rows and "
                "hold out another. Lower `kernel=` or `patch=`."
            )
        training = _Windows(rows, trained, length)
        held_out = _Windows(centering.applied(judged.rows) if validation else rows, held, length)[:]
        fitting = training[_thinned(np.arange(len(trained)), min(_MOST_FITTED, datasets.rows_in_memory(shape)))]
        checksum = datasets.checksum(rows)
        return Dataset(self.name, shape, training, held_out, fitting, checksum, None, 0, self.columns, *centering)

    def _files(self) -> tuple[np.ndarray, np.ndarray]:
        ends = np.cumsum(self.rows.file_lengths)
        return ends - self.rows.file_lengths, ends


def clock_columns(rows: Rows) -> list[str]:
    """The columns of a table that rise steadily, as its times do. They are no channels."""
    first = rows.precise(slice(min(rows.file_lengths[0], _ROWS_TO_TELL_A_CLOCK)))
    rises = np.array([_is_clock(column[~np.isnan(column)]) for column in first.T])
    names = rows.columns or tuple(map(str, range(rows.shape[1])))
    return [] if rises.all() else [name for name, is_clock in zip(names, rises) if is_clock]


def _is_clock(values: np.ndarray) -> bool:
    """A clock may stand still for some rows if it is rounded, and jump where the recording paused."""
    steps = np.diff(values)
    if not steps.any() or steps.min() < 0:
        return False
    least, most = np.quantile(steps, [0.05, 0.95])
    return bool(most < 3 * least or np.corrcoef(values - values[0], np.arange(len(values)))[0, 1] > _STEADY)


class _Windows:
    """A matrix in which each row is a flattened window of another."""

    def __init__(self, rows: Rows, starts: np.ndarray, length: int) -> None:
        self._rows = rows[:] if len(rows) <= datasets.rows_in_memory(rows.shape[1:]) else rows
        self._starts = starts
        self._length = length
        self.shape = (len(starts), length * rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        numbers = self._starts[index][:, None] + np.arange(self._length)
        return self._rows[numbers.ravel()].reshape(-1, self.shape[1])


def _typical_tenth(rows: Rows, start: int, end: int, length: int) -> tuple[int, int]:
    """The stretch of a file whose power is most like the whole's. One with no event would make any model look bad."""
    size = min(end - start, max(length, (end - start) // 10))
    # It must leave room for a window to train on.
    firsts = [at for at in range(end - size, start - 1, -size or -1) if max(at - start, end - size - at) >= length]
    if not firsts:
        return end - size, end
    offsets = _thinned(np.arange(size), min(_MOST_FITTED, datasets.rows_in_memory(rows.shape[1:]) // len(firsts) + 1))
    stretches = np.stack([rows[first + offsets] for first in firsts])
    variances = stretches.var(1, dtype=float)
    usual = variances.mean(0)
    first = firsts[np.abs((variances - usual) / np.where(usual > 0, usual, 1)).sum(1).argmin()]
    return first, first + size


def _spread_over(starts: np.ndarray, ends: np.ndarray, length: int, most: int) -> np.ndarray:
    """Where up to about `most` windows begin, evenly spread over these stretches of rows."""
    step = max(1, math.ceil(np.maximum(ends - starts - length + 1, 0).sum() / most))
    return np.concatenate([np.arange(start, end - length + 1, step) for start, end in zip(starts, ends)])


def _thinned(numbers: np.ndarray, most: int) -> np.ndarray:
    return numbers[:: math.ceil(len(numbers) / most)]
