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


class SignalSampler(Sampler):
    """Windows of `patch` rows, none of which spans two files. The last tenth of each file is held out."""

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
        cuts = ends if validation else np.maximum(starts, ends - np.maximum(length, (ends - starts) // 10))
        trained = _spread_over(starts, cuts, length, _MOST_WINDOWS)
        held = _spread_over(*(judged._files() if validation else (cuts, ends)), length, _MOST_HELD_OUT)
        if not (len(trained) and len(held)):
            raise DataError(
                f"{(judged if len(trained) else self).name} is too short to train on one window of {length} rows and "
                "hold out another. Lower `kernel=` or `patch=`."
            )
        centering = Centering.of(self.rows, _thinned(np.arange(len(self.rows)), datasets.MOST_FITTED), settings)
        rows = centering.applied(self.rows)
        training = _Windows(rows, trained, length)
        held_out = _Windows(centering.applied(judged.rows) if validation else rows, held, length)[:]
        fitting = training[_thinned(np.arange(len(trained)), min(_MOST_FITTED, datasets.rows_in_memory(shape)))]
        checksum = datasets.checksum(rows)
        return Dataset(self.name, shape, training, held_out, fitting, checksum, None, 0, self.columns, *centering)

    def _files(self) -> tuple[np.ndarray, np.ndarray]:
        ends = np.cumsum(self.rows.file_lengths)
        return ends - self.rows.file_lengths, ends


def clock_columns(rows: Rows) -> list[str]:
    """The columns of a table that rise steadily at every row, as its times do. They are no channels."""
    first = rows.precise(slice(min(rows.file_lengths[0], _ROWS_TO_TELL_A_CLOCK)))
    steps = np.diff(first, axis=0)
    rises = (steps > 0).all(0) & (steps.max(0, initial=0) < 3 * steps.min(0, initial=np.inf))
    names = rows.columns or tuple(map(str, range(rows.shape[1])))
    return [] if rises.all() else [name for name, is_clock in zip(names, rises) if is_clock]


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


def _spread_over(starts: np.ndarray, ends: np.ndarray, length: int, most: int) -> np.ndarray:
    """Where up to about `most` windows begin, evenly spread over these stretches of rows."""
    step = max(1, math.ceil(np.maximum(ends - starts - length + 1, 0).sum() / most))
    return np.concatenate([np.arange(start, end - length + 1, step) for start, end in zip(starts, ends)])


def _thinned(numbers: np.ndarray, most: int) -> np.ndarray:
    return numbers[:: math.ceil(len(numbers) / most)]
