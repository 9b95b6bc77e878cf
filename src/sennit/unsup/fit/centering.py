"""What is done to rows in float64, before training rounds them: subtracting a far origin, and filling empty cells."""

import tempfile
from typing import NamedTuple, Self

import numpy as np

from sennit.data.rows import Rows
from sennit.data.sources import Opened
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.preprocessor import GapFiller
from sennit.unsup.fit.settings import Settings
from sennit.unsup.preprocessing.gaussian import column_moments

# A column this many deviations from zero would lose a third of float32's digits.
_FAR = 256
_ROWS_FOR_THE_ORIGIN = 256
_VALUES_AT_ONCE = 1 << 21
# A wild cell is this many times as far from its column's median as this share of the cells are at most: in a Gaussian,
# ten deviations.
_TIMES_AS_FAR, _SHARE = 8, 0.8
_FEWEST_CELLS = 20


class Centering(NamedTuple):
    """The `origin` and the `fill` of a `Preprocessor`."""

    origin: tuple[float, ...] | None
    fill: GapFiller | None

    @classmethod
    def of(cls, rows: Rows, fitted: np.ndarray, settings: Settings, *, has_spikes: bool = False) -> Self:
        """Fitted to the rows that have the numbers `fitted`, less any wild cells unless the data `has_spikes`."""
        if settings.preprocess is False:
            return cls(None, None)
        may_have_gaps = rows.is_table or bool(settings.missing)
        some = rows.precise(fitted if may_have_gaps else fitted[:: max(1, len(fitted) // _ROWS_FOR_THE_ORIGIN)])
        if may_have_gaps and not (has_spikes or settings.keep_outliers):
            some = _without_wild_cells(some)
        mean, deviation = column_moments(some)
        has_more_digits = (np.abs(some - some.astype(np.float32)) > 0).any(0)
        is_far = (np.abs(mean) > _FAR * deviation) & (has_more_digits | (rows.is_table & (deviation > 0)))
        origin = np.where(is_far, mean, 0)
        fill = GapFiller(some - origin) if may_have_gaps else None
        return cls(tuple(origin.tolist()) if is_far.any() else None, fill)

    def has_gaps(self, rows: Rows) -> bool:
        """Whether these rows may have cells to fill."""
        return self.fill is not None and (rows.has_gaps or not rows.is_table)

    def applied(self, rows: Rows) -> Rows:
        """The centred and filled rows. If they differ, they are kept in a temporary file."""
        if self.origin is None and not self.has_gaps(rows):
            return rows
        step = max(1, _VALUES_AT_ONCE // rows.shape[1])
        with tempfile.TemporaryFile() as file:
            result = np.memmap(file, rows.dtype, "w+", shape=rows.shape)
        for first in range(0, len(rows), step):
            block = rows.precise(slice(first, first + step)) - (self.origin or 0)
            result[first : first + step] = block if self.fill is None else self.fill(block)
        return Rows([Opened(name_of(rows), np.asarray(result))])


def _without_wild_cells(rows: np.ndarray) -> np.ndarray:
    """One mistyped cell would set its column's origin and spread, and so spoil every cell that is filled in it."""
    rows = rows.copy()
    for column in rows.T:
        if len(known := column[~np.isnan(column)]) >= _FEWEST_CELLS:
            centre = np.median(known)
            if usual := np.quantile(np.abs(known - centre), _SHARE):
                column[np.abs(column - centre) > _TIMES_AS_FAR * usual] = np.nan
    return rows
