"""One pass over any number of rows, to find how well a model explains them and what each unit responds to."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sennit.data.errors import DataError
from sennit.data.streams import lines_of_progress
from sennit.interpret.report.corpora import Corpus
from sennit.unsup.fit.encoding import Coder
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.outliers import Fence
from sennit.unsup.fit.pipeline import Pipeline

ALWAYS_ON = 0.9
"""A unit is always on if it is active in more than this share of the rows."""

PERCENTILES = (75, 75, 50, 50, 25, 25, 5, 5)
"""Where each of a unit's lower examples lies among its activations."""

_SAMPLE_SIZE = 128
_BINS = 32


class Leaders:
    """Each unit's entries of largest magnitude so far, largest first. Of equal ones, the earlier row leads.

    Attributes:
        values: `(n_code, count)`, with 0 where a unit has had fewer entries.
        rows: The row of each, `(n_code, count)`.
    """

    def __init__(self, n_code: int, count: int) -> None:
        self.values = np.zeros((n_code, count), np.float32)
        self.rows = np.zeros((n_code, count), np.int64)

    def add(self, rows: np.ndarray, units: np.ndarray, values: np.ndarray) -> None:
        """Take in entries of later rows, in the order of those rows."""
        count = self.values.shape[1]
        contends = np.abs(values) > np.abs(self.values[units, -1])
        changed = np.unique(units[contends])
        units = np.concatenate([np.repeat(changed, count), units[contends]])
        values = np.concatenate([self.values[changed].ravel(), values[contends]])
        rows = np.concatenate([self.rows[changed].ravel(), rows[contends]])
        order = np.lexsort((-np.abs(values), units))
        firsts = np.searchsorted(units[order], changed)
        kept = order[firsts[:, None] + np.arange(count)]
        self.values[changed], self.rows[changed] = values[kept], rows[kept]


class Reservoirs:
    """A uniform random sample of each unit's entries, by Vitter's algorithm R. Attributes are those of `Leaders`."""

    def __init__(self, n_code: int) -> None:
        self.values = np.zeros((n_code, _SAMPLE_SIZE), np.float32)
        self.rows = np.zeros((n_code, _SAMPLE_SIZE), np.int64)
        self._random = np.random.default_rng(0)

    def add(self, rows: np.ndarray, units: np.ndarray, values: np.ndarray, earlier: np.ndarray) -> None:
        """Take in entries, each of which follows `earlier` others of its unit."""
        slots = np.where(earlier < _SAMPLE_SIZE, earlier, self._random.integers(earlier + 1))
        kept = slots < _SAMPLE_SIZE
        self.values[units[kept], slots[kept]] = values[kept]
        self.rows[units[kept], slots[kept]] = rows[kept]

    def at_percentiles(self) -> tuple[np.ndarray, np.ndarray]:
        """The values and the rows of the entries on either side of each of the `PERCENTILES`, by magnitude."""
        last = np.maximum(np.count_nonzero(self.values, axis=1)[:, None] - 1, 0)
        ranks = last * (100 - np.array(PERCENTILES)) // 100 + np.arange(len(PERCENTILES)) % 2
        order = np.argsort(-np.abs(self.values), axis=1, kind="stable")
        slots = np.take_along_axis(order, np.minimum(ranks, last), 1)
        return np.take_along_axis(self.values, slots, 1), np.take_along_axis(self.rows, slots, 1)


class Histograms:
    """Exact counts of each unit's entries in equal bins, which merge in pairs whenever an entry lies past the last.

    Attributes:
        counts: `(n_code, 2, bins)`, by magnitude: first the positive entries, then the negative ones.
        exponents: A unit's bins reach to 2 to this power.
    """

    def __init__(self, n_code: int) -> None:
        self.counts = np.zeros((n_code, 2, _BINS), np.int64)
        self.exponents = np.full(n_code, -200, np.int32)

    def add(self, units: np.ndarray, values: np.ndarray) -> None:
        """Take in entries."""
        exponents = self.exponents.copy()
        np.maximum.at(exponents, units, np.frexp(values)[1])
        grown = np.flatnonzero(exponents > self.exponents)
        old = self.counts[grown]
        which, signs, bins = np.nonzero(old)
        doublings = np.minimum(exponents - self.exponents, _BINS.bit_length())[grown[which]]
        self.counts[grown], self.exponents = 0, exponents
        np.add.at(self.counts, (grown[which], signs, bins >> doublings), old[which, signs, bins])
        bins = (_BINS * np.ldexp(np.abs(values), -exponents[units])).astype(int)
        np.add.at(self.counts, (units, (values < 0).astype(int), bins), 1)

    def as_json(self) -> dict[str, list]:
        """For each unit the width of a bin, how many bins lie below 0, and the counts from left to right."""
        used = ((self.counts > 0) * np.arange(1, _BINS + 1)).max(2).tolist()
        return {
            "widths": np.ldexp(1 / _BINS, self.exponents).tolist(),
            "negative": [below for _, below in used],
            "counts": [
                counts[1, :below][::-1].tolist() + counts[0, :above].tolist()
                for counts, (above, below) in zip(self.counts, used)
            ],
        }


class Spread:
    """The sum of squared distances of rows from their own mean, built up a block at a time."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.mean = np.zeros(width)
        self.total = 0.0

    def add(self, rows: np.ndarray) -> None:
        """Take in one row or more."""
        mean = rows.mean(0, dtype=float)
        step, share = mean - self.mean, len(rows) / (self.count + len(rows))
        self.total += float(np.square(rows - mean).sum() + step @ step * self.count * share)
        self.mean += share * step
        self.count += len(rows)


class Examples(NamedTuple):
    """The examples of one unit after another: its top ones, whose percentile is 100, and then its lower ones."""

    counts: np.ndarray
    values: np.ndarray
    rows: np.ndarray
    percentiles: np.ndarray


class Statistics:
    """What was found. Outliers are in nothing but their own count.

    Attributes:
        firings: The number of rows in which each unit is not zero, `(n_code,)`.
        histograms: Of each unit's activations.
        outliers: The number of rows that were left out.
    """

    def __init__(self, n_code: int, n_out: int, examples: int) -> None:
        self.firings = np.zeros(n_code, np.int64)
        self.histograms = Histograms(n_code)
        self.outliers = 0
        self._leaders = Leaders(n_code, examples)
        self._reservoirs = Reservoirs(n_code)
        self._spread = Spread(n_out)
        self._error = 0.0

    def add(self, numbers: np.ndarray, codes: csr_array, output: np.ndarray, target: np.ndarray) -> None:
        """Take in the rows that have these numbers."""
        by_unit = codes.tocsc()
        counts = np.diff(by_unit.indptr)
        rows, units, values = numbers[by_unit.indices], np.repeat(np.arange(len(counts)), counts), by_unit.data
        self._leaders.add(rows, units, values)
        self._reservoirs.add(rows, units, values, self.firings[units] + np.arange(len(units)) - by_unit.indptr[units])
        self.histograms.add(units, values)
        self.firings += counts
        self._spread.add(target)
        self._error += float(np.square(np.subtract(output, target, dtype=float)).sum())

    @property
    def mean(self) -> np.ndarray:
        """The mean of the rows that the model should give."""
        return self._spread.mean

    def figures(self) -> dict[str, float | None]:
        """The usual measures. Rows that are all the same have no variance to explain."""
        rows = self._spread.count
        return {
            "rows": rows,
            "outliers": self.outliers,
            "variance_explained": 1 - self._error / self._spread.total if self._spread.total else None,
            "l0": float(self.firings.sum() / rows),
            "dead_fraction": float(np.mean(self.firings == 0)),
            "always_on_fraction": float(np.mean(self.firings > ALWAYS_ON * rows)),
        }

    def examples(self) -> Examples:
        """No unit has the same row twice."""
        top = self._leaders.values.shape[1]
        lower_values, lower_rows = self._reservoirs.at_percentiles()
        values, rows = np.hstack([self._leaders.values, lower_values]), np.hstack([self._leaders.rows, lower_rows])
        is_shown = values != 0
        for column in range(top, rows.shape[1]):
            is_shown[:, column] &= ~(is_shown[:, :column] & (rows[:, :column] == rows[:, [column]])).any(1)
        percentiles = np.broadcast_to([*top * [100], *PERCENTILES], rows.shape)
        return Examples(is_shown.sum(1), values[is_shown], rows[is_shown], percentiles[is_shown])


def gather_statistics(pipeline: Pipeline, corpus: Corpus, *, examples: int, keep_outliers: bool) -> Statistics:
    """Run a model over a corpus, in memory that does not grow with its size."""
    fences = [] if keep_outliers else _fences(pipeline, corpus)
    n_code, n_out = pipeline.model.decoder.weight.shape
    statistics, coder = Statistics(n_code, n_out, examples), Coder(pipeline)
    scale = column_scale(pipeline)
    show = lines_of_progress(corpus.noun, corpus.length)
    for numbers, sides in corpus.blocks(rows_at_once(max(n_code, n_out, *pipeline.preprocess.sample_shape))):
        is_outlier = np.zeros(len(numbers), bool)
        for fence, side in zip(fences, sides):
            is_outlier |= fence.excludes(side)
        statistics.outliers += int(is_outlier.sum())
        if len(kept := np.flatnonzero(~is_outlier)):
            codes, output = coder.reconstruct(sides[0][kept])
            if not np.isfinite(output).all():
                row = numbers[kept[np.argwhere(~np.isfinite(output))[0, 0]]]
                raise DataError(f"{corpus.name}: sample {row} has values too large for the model.")
            statistics.add(numbers[kept], codes, output / scale, sides[-1][kept] / scale)
        show(numbers[-1] + 1)
    return statistics


def column_scale(pipeline: Pipeline) -> np.ndarray | float:
    """What the model's output is measured in: each column's standard deviation if it has them, or the data's units."""
    scale = pipeline.output.column_scale
    return 1.0 if scale is None else np.asarray(scale.value)


def _fences(pipeline: Pipeline, corpus: Corpus) -> list[Fence]:
    sides, are_first = corpus.sample()
    return [
        Fence.around(side, by_column=preprocess.column_scale is not None, are_first=are_first)
        for side, preprocess in zip(sides, (pipeline.preprocess, pipeline.output))
    ]
