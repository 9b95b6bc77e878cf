"""Samples from a matrix on disk, which is never held in memory."""

import logging
import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from sennit.data.errors import DataError
from sennit.data.rows import Rows, row_numbers
from sennit.devices.processes import from_all, from_first, own_share
from sennit.recipes import datasets
from sennit.recipes.datasets import Dataset, Matrix, Sampler
from sennit.recipes.outliers import Fence
from sennit.recipes.settings import Options, Settings

_VALUES_AT_ONCE = 1 << 21
# Rows are shuffled within windows of this many values.
_WINDOW_VALUES = 1 << 23


class RowSampler(Sampler):
    """Each row is a sample."""

    defaults: ClassVar[Options] = {"whiten": False}
    foreign_options = datasets.IMAGE_OPTIONS
    refusal = "{flag} is for images, but {data} is a matrix."

    def __init__(self, rows: Rows) -> None:
        super().__init__(datasets.first_and_count(rows.names[0], len(rows.names)))
        self.rows = rows

    def outline(self) -> object:
        three = np.linspace(0, len(self.rows) - 1, 3).astype(int)
        return self.rows.shape, self.rows[three].tobytes()

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def dataset(self, settings: Settings) -> Dataset:
        rows, shape = self.rows, self.sample_shape(settings)
        if len(rows) < 3:
            raise DataError(f"{self.name} has {len(rows)} rows, but training and holding out need at least 3.")
        most = datasets.rows_in_memory(shape)
        held = _one_in_each_stretch(len(rows), min(datasets.MOST_HELD_OUT, most))
        fitting = _random_rows(Without(rows, held), min(datasets.MOST_FITTED, most))
        fence = from_first(Fence.around(fitting))
        checksum, outliers = _survey(rows, fence)

        keeps_outliers = bool(settings.keep_outliers) or settings.version is None
        self._warn_of(outliers, keeps_outliers)
        skipped = held
        if not keeps_outliers:
            fitting = fitting[~fence.excludes(fitting)]
            skipped = np.union1d(held, outliers)
            held = np.setdiff1d(held, outliers)
        if not len(held):
            raise DataError(f"{self.name}: every held-out row is an outlier. Pass --keep-outliers.")
        window = _WINDOW_VALUES // rows.shape[1] or 1
        return Dataset(
            self.name, shape, Without(rows, skipped), _shared(rows, held), fitting, checksum, window, len(outliers)
        )

    def blocks(self, sample_shape: tuple[int, ...], stride: int | None) -> Iterator[np.ndarray]:
        width, features = self.rows.shape[1], math.prod(sample_shape)
        if width != features:
            raise DataError(f"{self.name} has a width of {width}, but the model takes {features} features.")
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, len(self.rows), step):
            yield self.rows[start : start + step]

    def _warn_of(self, outliers: np.ndarray, are_kept: bool) -> None:
        if not len(outliers):
            return
        if are_kept:
            fate = "They are kept, so they may set the scale and flatter the figures."
        else:
            fate = "They are left out of training and of the figures, unless you pass --keep-outliers."
        logging.getLogger("sennit").warning(
            f"{len(outliers):,} of the {len(self.rows):,} rows of {self.name} are outliers, far from all the rest. "
            f"The first is row {outliers[0]}, counting from 0. {fate}"
        )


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


def _one_in_each_stretch(count: int, most: int) -> np.ndarray:
    """A tenth of `count` places, or `most` if that is fewer, spread over the whole range."""
    period = max(min(10, count), math.ceil(count / most))
    # At a fixed place in each stretch, data whose classes take turns would lose a whole class.
    places = np.random.default_rng(0).integers(period, size=count // period)
    return places + period * np.arange(len(places))


def _random_rows(rows: Matrix, most: int) -> np.ndarray:
    chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), most), replace=False)
    return _shared(rows, np.sort(chosen))


def _shared(rows: Matrix, index: np.ndarray) -> np.ndarray:
    """`rows[index]`, of which each process reads its share."""
    share = own_share(len(index))
    mine = slice(share.start, share.stop)
    result = np.zeros((len(index), rows.shape[1]), np.float32)
    result[mine] = rows[index[mine]]
    return from_all(result).sum(0)


def _survey(rows: Rows, fence: Fence) -> tuple[int, np.ndarray]:
    """The checksum and the outliers' numbers, from one pass that also checks that every value is finite."""
    found = [np.zeros(0, np.int64)]
    checksum = datasets.checksum(rows, lambda first, block: found.append(first + np.flatnonzero(fence.excludes(block))))
    return checksum, _joined(np.concatenate(found))


def _joined(numbers: np.ndarray) -> np.ndarray:
    """Every process's 64-bit numbers, end to end."""
    counts = from_all(np.array(len(numbers)))
    padded = np.pad(numbers, (0, counts.max() + 1 - len(numbers)))
    # They travel as halves, since JAX would cut them to 32 bits.
    everyones = np.ascontiguousarray(from_all(padded.view(np.uint32))).view(np.int64)
    return np.concatenate([own[:count] for own, count in zip(everyones, counts)])
