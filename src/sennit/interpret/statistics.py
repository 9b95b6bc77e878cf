"""One pass over any number of rows, to find how well a model explains them and what each unit responds to."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from sennit.data.errors import DataError
from sennit.data.rows import Rows
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.encoding import Coder
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.outliers import Fence
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.preprocessor import Preprocessor

ALWAYS_ON = 0.9
"""A unit is always on if it is active in more than this share of the rows."""

_ROWS_FOR_THE_FENCE = 2000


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


@dataclasses.dataclass
class Statistics:
    """What was found. Outliers are in nothing but their own count.

    Attributes:
        firings: The number of rows in which each unit is not zero, `(n_code,)`.
        leaders: Each unit's top examples.
        spread: That of the rows that the model should give.
        error: The sum of squared errors.
        outliers: The number of rows that were left out.
    """

    firings: np.ndarray
    leaders: Leaders
    spread: Spread
    error: float = 0.0
    outliers: int = 0

    def add(self, numbers: np.ndarray, codes: csr_array, output: np.ndarray, target: np.ndarray) -> None:
        """Take in the rows that have these numbers."""
        self.firings += np.bincount(codes.indices, minlength=len(self.firings))
        self.leaders.add(np.repeat(numbers, np.diff(codes.indptr)), codes.indices, codes.data)
        self.spread.add(target)
        self.error += float(np.square(np.subtract(output, target, dtype=float)).sum())

    def figures(self) -> dict[str, float | None]:
        """The usual measures. Rows that are all the same have no variance to explain."""
        rows = self.spread.count
        return {
            "rows": rows,
            "outliers": self.outliers,
            "variance_explained": 1 - self.error / self.spread.total if self.spread.total else None,
            "active_units": float(self.firings.sum() / rows),
            "dead_fraction": float(np.mean(self.firings == 0)),
            "always_on_fraction": float(np.mean(self.firings > ALWAYS_ON * rows)),
        }


def gather_statistics(
    pipeline: Pipeline,
    rows: Rows,
    target: Rows | None,
    *,
    examples: int,
    keep_outliers: bool,
    progress: Callable[[int], object] = lambda done: None,
) -> Statistics:
    """Run a model over `rows`, in memory that does not grow with their number. A transcoder needs its `target`."""
    sides = (
        [(rows, pipeline.preprocess)] if target is None else [(rows, pipeline.preprocess), (target, pipeline.output)]
    )
    fences = [] if keep_outliers else [_fence(*side) for side in sides]
    n_code, n_out = pipeline.model.decoder.weight.shape
    statistics = Statistics(np.zeros(n_code, np.int64), Leaders(n_code, examples), Spread(n_out))
    coder = Coder(pipeline)
    size = min(len(rows), rows_at_once(max(n_code, n_out, rows.shape[1])))
    name = name_of(rows)
    for first in range(0, len(rows), size):
        blocks = [(side.precise if own.origin else side.__getitem__)(slice(first, first + size)) for side, own in sides]
        is_outlier = np.zeros(len(blocks[0]), bool)
        for fence, block in zip(fences, blocks):
            is_outlier |= fence.excludes(block)
        statistics.outliers += int(is_outlier.sum())
        if len(kept := np.flatnonzero(~is_outlier)):
            codes, output = coder.reconstruct(blocks[0][kept])
            if not np.isfinite(output).all():
                row = first + kept[np.argwhere(~np.isfinite(output))[0, 0]]
                raise DataError(f"{name}: sample {row} has values too large for the model.")
            statistics.add(first + kept, codes, output, blocks[-1][kept])
        progress(first + len(is_outlier))
    return statistics


def _fence(rows: Rows, preprocess: Preprocessor) -> Fence:
    # Evenly spaced rows could all be first tokens.
    some = np.random.default_rng(0).choice(len(rows), min(len(rows), _ROWS_FOR_THE_FENCE), replace=False)
    are_first = rows._sequences.are_first(some) if rows._sequences else None
    return Fence.around(
        rows.precise(some) if preprocess.origin else rows[some],
        by_column=preprocess.column_scale is not None,
        are_first=are_first,
    )
