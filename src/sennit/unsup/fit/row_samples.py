"""Samples from a matrix on disk, which is never held in memory."""

import logging
import math
from typing import NamedTuple

import numpy as np

from sennit.data.errors import DataError
from sennit.data.folders import warn_if_out_of_order
from sennit.data.padding import padding_in
from sennit.data.rows import Rows, row_numbers
from sennit.devices.processes import from_all, from_first, own_share
from sennit.unsup.fit import datasets
from sennit.unsup.fit.centering import Centering
from sennit.unsup.fit.datasets import Dataset, Matrix, Sampler, name_of
from sennit.unsup.fit.outliers import MOST_OUTLIERS_FITTED, Fence, OutlierUnits
from sennit.unsup.fit.settings import Settings

# Narrow rows are shuffled within windows of this many values, so that reads stay close together.
_WINDOW_VALUES = 1 << 23
# A row of this many features is worth a read of its own, so its window is what a system's cache can hold.
_WIDE = 256
_WIDE_WINDOW_VALUES = 1 << 30
_MOST_WINDOW_ROWS = 1 << 22
# Enough to spread over data that is sorted.
_HELD_OUT_BLOCKS = 20
_NO_ROWS = np.zeros(0, np.int64)
_NOT_AUTOENCODERS = ("dictionary", "psd")

_log = logging.getLogger("sennit")


class _Survey(NamedTuple):
    checksums: list[int]
    outliers: np.ndarray
    left_out: np.ndarray


class RowSampler(Sampler):
    """Each row is a sample. With a `target`, whatever is done to a row is done to the target's row of that number."""

    foreign_options = datasets.IMAGE_OPTIONS
    refusal = "{option} is for images, but {data} is a matrix."

    def __init__(self, rows: Rows, target: Rows | None = None) -> None:
        super().__init__(name_of(rows), rows.shape[1], rows.columns)
        self.kind = "table" if rows.is_table else "matrix"
        self.defaults = {"whiten": False, "standardize": rows.is_table or None}
        self.rows = rows
        self.target = target
        self._sides = [rows] if target is None else [rows, target]
        if target is not None:
            require_aligned(rows, target)

    def outline(self) -> object:
        three = np.linspace(0, len(self.rows) - 1, 3).astype(int)
        return [(side.shape, side.columns, side[three].tobytes()) for side in self._sides]

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def target_width(self) -> int | None:
        return None if self.target is None else self.target.shape[1]

    def dataset(self, settings: Settings, validation: Sampler | None = None) -> Dataset:
        rows = self.rows
        if not validation and len(rows) < 3:
            raise DataError(f"{self.name} has {len(rows)} rows, but training and holding out need at least 3.")
        judged = self._alike(validation) if validation else None
        most = min(datasets.rows_in_memory(side.shape[1:]) for side in self._sides)
        held = _NO_ROWS if judged else _rows_to_hold_out(rows, min(datasets.MOST_HELD_OUT, most))
        padding = self._padding(settings)
        held = np.setdiff1d(held, padding)
        training = Without(rows, np.union1d(held, padding))
        if not len(training):
            raise DataError(f"{self.name} has only padding to train on: each row holds one value throughout.")
        fitted = training.numbers(_some_of(len(training), min(datasets.MOST_FITTED, most)))
        centerings = [Centering.of(side, fitted, settings) for side in self._sides]
        sides = [centering.applied(side) for centering, side in zip(centerings, self._sides)]

        fitting = [_shared(side, fitted) for side in sides]
        are_first = rows._sequences.are_first(fitted) if rows._sequences else None
        by_column = bool(settings.standardize)
        fences = [from_first(Fence.around(sample, by_column=by_column, are_first=are_first)) for sample in fitting]
        survey = self._survey(sides, fences, settings, padding)
        if len(survey.left_out):
            is_outlier = np.any([fence.excludes(sample) for fence, sample in zip(fences, fitting)], axis=0)
            fitting = [sample[~is_outlier] for sample in fitting]

        outliers, units, untrained = len(survey.outliers), None, survey.left_out
        if self.target is None and not rows.is_table and (settings.rows or rows.shape[1] >= _WIDE):
            untrained, units = _with_units(sides[0], fitting[0], fences[0], survey.left_out, settings)
        _say_of_outliers(self.name, len(rows), survey, settings, has_units=units is not None)
        with_gaps = [(judged or self).rows] if centerings[0].has_gaps((judged or self).rows) else []
        held_out: list[Matrix]
        if judged:
            other_sides = [centering.applied(side) for centering, side in zip(centerings, judged._sides)]
            other_padding = judged._padding(settings)
            other = judged._survey(other_sides, fences, settings, other_padding)
            _say_of_outliers(judged.name, len(judged.rows), other, settings, has_units=units is not None)
            held_out = [Without(side, np.union1d(other.left_out, other_padding)) for side in other_sides + with_gaps]
            outliers += len(other.outliers)
        else:
            numbers = _at_most(np.setdiff1d(held, survey.left_out), most)
            held_out = [_shared(side, numbers) for side in sides + with_gaps]
        if not len(held_out[0]):
            name = (judged or self).name
            raise DataError(f"{name}: every held-out row is an outlier. Check its units, or pass `keep_outliers=True`.")

        unused, window = np.union1d(np.union1d(held, padding), untrained), _window(rows, settings)
        inputs, *targets = (
            Dataset(
                name_of(raw),
                raw.shape[1:],
                # A table is usually small, and is then far quicker to draw from in memory.
                Without(side, unused)[:] if raw.is_table and len(raw) <= most else Without(side, unused),
                held_out[number],
                fitting[number],
                survey.checksums[number],
                window,
                outliers,
                raw.columns,
                *centerings[number],
            )
            for number, (raw, side) in enumerate(zip(self._sides, sides))
        )
        if units is not None:
            inputs = inputs._replace(training=_Rest(inputs.training, units), outlier_units=units)
        return inputs._replace(with_gaps=held_out[-1] if with_gaps else None, target=targets[0] if targets else None)

    def _alike(self, other: Sampler) -> "RowSampler":
        if not isinstance(other, RowSampler):
            raise DataError(f"{other.name} is no matrix of width {self.rows.shape[1]}, as {self.name} is.")
        for own, others in zip(self._sides, other._sides, strict=True):
            if own.shape[1] != others.shape[1]:
                raise DataError(f"{name_of(others)} is no matrix of width {own.shape[1]}, as {name_of(own)} is.")
        return other

    def _padding(self, settings: Settings) -> np.ndarray:
        padding = padding_in(self.rows, are_tokens=bool(settings.rows))
        if len(padding):
            _log.info(f"{len(padding):,} of the {len(self.rows):,} rows of {self.name} are padding, and are left out.")
        return padding

    def _survey(self, sides: list[Rows], fences: list[Fence], settings: Settings, padding: np.ndarray) -> _Survey:
        """One pass over every row, which also checks that every value is finite."""
        checksums, found = zip(*map(_checksum_and_outliers, sides, fences))
        outliers = np.setdiff1d(np.concatenate(found), padding)
        return _Survey(list(checksums), outliers, _NO_ROWS if settings.keep_outliers else outliers)


class _Rest:
    """A matrix less what the outliers' own units give."""

    def __init__(self, rows: Matrix, units: OutlierUnits) -> None:
        self._rows = rows
        self._units = units
        self.shape = rows.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self._units.rest_of(self._rows[index])


class Without:
    """A matrix less its rows at `skipped`, which ascend."""

    def __init__(self, rows: Matrix, skipped: np.ndarray) -> None:
        self._rows = rows
        self._kept_before = skipped - np.arange(len(skipped))
        self.shape = (len(rows) - len(skipped), rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self._rows[self.numbers(index)]

    def numbers(self, index: slice | np.ndarray) -> np.ndarray:
        """The numbers that these rows have in the whole matrix."""
        kept = row_numbers(index, len(self))
        return kept + np.searchsorted(self._kept_before, kept, side="right")


def require_aligned(rows: Rows, target: Rows) -> None:
    """A transcoder's target must have a row for each row, and the same sequences if both have any."""
    if len(rows) != len(target):
        raise DataError(
            f"{name_of(rows)} has {len(rows):,} rows, but its target {name_of(target)} has {len(target):,}. "
            "Give one target for each row, in the same order."
        )
    if rows._sequences and target._sequences and (lengths := rows._sequences.first_difference(target._sequences)):
        raise DataError(
            f"{name_of(rows)} has sequences of {lengths[0]:,} rows, but its target {name_of(target)} of "
            f"{lengths[1]:,}. Save both as (sequences, positions, width)."
        )
    if len(rows.names) != len(target.names):  # Otherwise a wrong order is the same on both sides.
        warn_if_out_of_order([*rows.names, *target.names])


def _with_units(
    rows: Rows, ordinary: np.ndarray, fence: Fence, outliers: np.ndarray, settings: Settings
) -> tuple[np.ndarray, OutlierUnits | None]:
    """The rows that are outliers even with units of their own, and those units."""
    if settings.model in _NOT_AUTOENCODERS:
        return outliers, None
    units = from_first(OutlierUnits.of(ordinary, rows[_at_most(outliers, MOST_OUTLIERS_FITTED)], settings))
    if units is None:
        return outliers, None
    blocks = np.array_split(outliers, math.ceil(len(outliers) / MOST_OUTLIERS_FITTED))
    return outliers[from_first(np.concatenate([fence.excludes(units.rest_of(rows[block])) for block in blocks]))], units


def _say_of_outliers(name: str, count: int, survey: _Survey, settings: Settings, *, has_units: bool) -> None:
    if not len(survey.outliers):
        return
    level, fate = (
        logging.WARNING,
        "They are left out of training and the figures, unless you pass `keep_outliers=True`.",
    )
    if settings.keep_outliers:
        level, fate = logging.INFO, "They are kept, so they may set the scale and flatter the figures."
    elif has_units:
        level, fate = logging.INFO, "They get units of their own, and are left out of the scale and the figures."
    _log.log(
        level,
        f"{len(survey.outliers):,} of the {count:,} rows of {name} are outliers, far from all the rest. "
        f"The first is row {survey.outliers[0]}, counting from 0. {fate}",
    )


def _checksum_and_outliers(rows: Rows, fence: Fence) -> tuple[int, np.ndarray]:
    found = [_NO_ROWS]

    def find_outliers(first: int, block: np.ndarray) -> None:
        found.append(first + np.flatnonzero(fence.excludes(block)))

    checksum = datasets.checksum(rows, find_outliers)
    return checksum, _joined(np.concatenate(found))


def _window(rows: Rows, settings: Settings) -> int:
    """How many rows are shuffled together. Neighbouring tokens are alike, and should not meet in a batch."""
    width = rows.shape[1]
    if settings.rows or width >= _WIDE:
        return min(_MOST_WINDOW_ROWS, _WIDE_WINDOW_VALUES // width)
    return max(1, _WINDOW_VALUES // width)


def _rows_to_hold_out(rows: Rows, most: int) -> np.ndarray:
    """Whole sequences, or else blocks of rows: a row whose neighbours are trained on would flatter the model."""
    if (sequences := rows._sequences) and sequences.count >= 10:
        most_sequences = max(_HELD_OUT_BLOCKS, most * sequences.count // len(rows))
        return sequences.rows_of(one_in_each_stretch(sequences.count, most_sequences))
    block = max(1, min(len(rows) // 10, most) // _HELD_OUT_BLOCKS)
    blocks = one_in_each_stretch(len(rows) // block, max(_HELD_OUT_BLOCKS, most // block))
    return (block * blocks[:, None] + np.arange(block)).ravel()


def one_in_each_stretch(count: int, most: int) -> np.ndarray:
    """A tenth of `count` places, or `most` if that is fewer, spread over the whole range."""
    period = max(min(10, count), math.ceil(count / most))
    # At a fixed place in each stretch, data whose classes take turns would lose a whole class.
    places = np.random.default_rng(0).integers(period, size=count // period)
    return places + period * np.arange(len(places))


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
