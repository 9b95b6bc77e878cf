"""Samples from a matrix on disk, which is never held in memory."""

import logging
import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from sennit.data.errors import DataError
from sennit.data.rows import Rows, row_numbers
from sennit.devices.processes import from_all, from_first, own_share
from sennit.recipes import datasets
from sennit.recipes.datasets import Dataset, Matrix, Sampler
from sennit.recipes.outliers import Fence
from sennit.recipes.settings import Options, Settings

_VALUES_AT_ONCE = 1 << 21
# Narrow rows are shuffled within windows of this many values, so that reads stay close together.
_WINDOW_VALUES = 1 << 23
# A row of this many features is worth a read of its own, so its window is what a system's cache can hold.
_WIDE = 256
_WIDE_WINDOW_VALUES = 1 << 30
_MOST_WINDOW_ROWS = 1 << 22
# Enough to spread over data that is sorted.
_HELD_OUT_BLOCKS = 20
_NO_ROWS = np.zeros(0, np.int64)


class _Survey(NamedTuple):
    checksum: int
    outliers: int
    left_out: np.ndarray


class RowSampler(Sampler):
    """Each row is a sample."""

    defaults: ClassVar[Options] = {"whiten": False}
    foreign_options = datasets.IMAGE_OPTIONS
    refusal = "{flag} is for images, but {data} is a matrix."

    def __init__(self, rows: Rows) -> None:
        super().__init__(datasets.first_and_count(rows.names[0], len(rows.names)), rows.columns)
        self.rows = rows

    def outline(self) -> object:
        three = np.linspace(0, len(self.rows) - 1, 3).astype(int)
        return self.rows.shape, self.columns, self.rows[three].tobytes()

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def dataset(self, settings: Settings, validation: Sampler | None = None) -> Dataset:
        rows, shape = self.rows, self.sample_shape(settings)
        if len(rows) < 3:
            raise DataError(f"{self.name} has {len(rows)} rows, but training and holding out need at least 3.")
        most = datasets.rows_in_memory(shape)
        held = _NO_ROWS if validation else _rows_to_hold_out(rows, settings, min(datasets.MOST_HELD_OUT, most))
        fitting = _random_rows(Without(rows, held), min(datasets.MOST_FITTED, most))
        fence = from_first(Fence.around(fitting, by_column=bool(settings.standardize)))
        survey = self._survey(fence, settings)
        if len(survey.left_out):
            fitting = fitting[~fence.excludes(fitting)]

        outliers = survey.outliers
        held_out: Matrix
        if validation:
            validation = self._alike(validation)
            other = validation._survey(fence, settings)
            held_out = Without(validation.rows, other.left_out)
            outliers += other.outliers
        else:
            held_out = _shared(rows, _at_most(np.setdiff1d(held, survey.left_out), most))
        if not len(held_out):
            name = (validation or self).name
            raise DataError(f"{name}: every held-out row is an outlier. Check its units, or pass --keep-outliers.")
        training = Without(rows, np.union1d(held, survey.left_out))
        window = _window(rows, settings)
        return Dataset(self.name, shape, training, held_out, fitting, survey.checksum, window, outliers, self.columns)

    def blocks(self, sample_shape: tuple[int, ...], stride: int | None) -> Iterator[np.ndarray]:
        width, features = self.rows.shape[1], math.prod(sample_shape)
        if width != features:
            raise DataError(f"{self.name} has a width of {width}, but the model takes {features} features.")
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, len(self.rows), step):
            yield self.rows[start : start + step]

    def _alike(self, other: Sampler) -> "RowSampler":
        if not isinstance(other, RowSampler) or other.rows.shape[1] != self.rows.shape[1]:
            raise DataError(f"{other.name} is no matrix of width {self.rows.shape[1]}, as {self.name} is.")
        return other

    def _survey(self, fence: Fence, settings: Settings) -> _Survey:
        """One pass over every row, which also checks that every value is finite."""
        found = [_NO_ROWS]

        def find_outliers(first: int, block: np.ndarray) -> None:
            found.append(first + np.flatnonzero(fence.excludes(block)))

        checksum = datasets.checksum(self.rows, find_outliers)
        outliers = _joined(np.concatenate(found))
        if settings.keep_outliers or settings.version is None:
            left_out = _NO_ROWS
            fate = "They are kept, so they may set the scale and flatter the figures."
        else:
            left_out = outliers
            fate = "They are left out of training and of the figures, unless you pass --keep-outliers."
        if len(outliers):
            logging.getLogger("sennit").warning(
                f"{len(outliers):,} of the {len(self.rows):,} rows of {self.name} are outliers, far from all the rest. "
                f"The first is row {outliers[0]}, counting from 0. {fate}"
            )
        return _Survey(checksum, len(outliers), left_out)


class Without:
    """A matrix less its rows at `skipped`, which ascend."""

    def __init__(self, rows: Matrix, skipped: np.ndarray) -> None:
        self._rows = rows
        self._kept_before = skipped - np.arange(len(skipped))
        self.shape = (len(rows) - len(skipped), rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        kept = row_numbers(index, len(self))
        return self._rows[kept + np.searchsorted(self._kept_before, kept, side="right")]


def _window(rows: Rows, settings: Settings) -> int:
    """How many rows are shuffled together. Neighbouring tokens are alike, and should not meet in a batch."""
    width = rows.shape[1]
    if settings.version and (settings.rows or width >= _WIDE):
        return min(_MOST_WINDOW_ROWS, _WIDE_WINDOW_VALUES // width)
    return max(1, _WINDOW_VALUES // width)


def _rows_to_hold_out(rows: Rows, settings: Settings, most: int) -> np.ndarray:
    """Whole sequences, or else blocks of rows: a row whose neighbours are trained on would flatter the model."""
    if settings.version is None:
        return _one_in_each_stretch(len(rows), most)
    block = rows.sequence_length
    if block == 1 or len(rows) < 10 * block:
        block = max(1, min(len(rows) // 10, most) // _HELD_OUT_BLOCKS)
    blocks = _one_in_each_stretch(len(rows) // block, max(_HELD_OUT_BLOCKS, most // block))
    return (block * blocks[:, None] + np.arange(block)).ravel()


def _one_in_each_stretch(count: int, most: int) -> np.ndarray:
    """A tenth of `count` places, or `most` if that is fewer, spread over the whole range."""
    period = max(min(10, count), math.ceil(count / most))
    # At a fixed place in each stretch, data whose classes take turns would lose a whole class.
    places = np.random.default_rng(0).integers(period, size=count // period)
    return places + period * np.arange(len(places))


def _random_rows(rows: Matrix, most: int) -> np.ndarray:
    return _shared(rows, _some_of(len(rows), most))


def _at_most(numbers: np.ndarray, most: int) -> np.ndarray:
    return numbers[_some_of(len(numbers), most)]


def _some_of(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` places, ascending."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _shared(rows: Matrix, index: np.ndarray) -> np.ndarray:
    """`rows[index]`, of which each process reads its share."""
    share = own_share(len(index))
    mine = slice(share.start, share.stop)
    result = np.zeros((len(index), rows.shape[1]), np.float32)
    result[mine] = rows[index[mine]]
    return from_all(result).sum(0)


def _joined(numbers: np.ndarray) -> np.ndarray:
    """Every process's 64-bit numbers, end to end."""
    counts = from_all(np.array(len(numbers)))
    padded = np.pad(numbers, (0, counts.max() + 1 - len(numbers)))
    # They travel as halves, since JAX would cut them to 32 bits.
    everyones = np.ascontiguousarray(from_all(padded.view(np.uint32))).view(np.int64)
    return np.concatenate([own[:count] for own, count in zip(everyones, counts)])
