"""Finding the rows of a table that are not samples: totals, means, deviations and footnotes."""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np

from sennit.data.stored import StoredArray, stretches
from sennit.data.tables.numbers import MISSING, is_number
from sennit.data.tables.records import Record, as_text

MOST_SUMMARY_ROWS = 16

_SUMMARY = re.compile(
    r"(grand |overall |column )?(totals?|sum|mean|average|avg|median|minimum|maximum|variance|st(an)?d?(ard)? ?"
    r"(dev(iation)?|err(or)?)|summe|gesamt|mittelwert|moyenne|promedio|合計|合计|平均|итого)( (values?|sd|sem?))?"
)
# These may also be a person, a state or a category, so their numbers must agree or they must follow a summary.
_SHORT_SUMMARY = re.compile(r"sd|std|se|sem|cv|rsd|var|min|max|n|count|range|iqr|q[13]")
_FOOTNOTE = re.compile(r"[*#†`].*|(source|note)s?\b.*|(\S+\s+){4}.*", re.IGNORECASE | re.DOTALL)
_FEWEST_SUMMED = 5
# A spreadsheet labels a group's statistic as `Total` or `North Total`.
_GROUP_LABEL = re.compile(
    r"\b(?:(?P<sum>(?:sub)?totals?|sum|(?:zwischen)?summe|ergebnis)|(?P<mean>mean|average|avg|mittelwert|moyenne)"
    r"|(?P<deviation>sd|std|st(?:an)?d?(?:ard)?\.? ?dev(?:iation)?)|(?P<other>sem?|cv|rsd|median|min|max|count|n))\b"
)
_GROUPS_TRIED = 30


class Moments:
    """Statistics of each column's known cells, gathered a block at a time."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))
        self.least, self.most = np.full(width, np.inf), np.full(width, -np.inf)

    @np.errstate(all="ignore")
    def add(self, block: np.ndarray) -> None:
        is_known = np.isfinite(block)
        self.count = self.count + is_known.sum(0)
        from_old_mean = np.where(is_known, block - self.mean, 0)
        self.mean = self.mean + from_old_mean.sum(0) / np.maximum(self.count, 1)
        self._squares = self._squares + np.where(is_known, from_old_mean * (block - self.mean), 0).sum(0)
        self.least = np.fmin(self.least, np.fmin.reduce(block))
        self.most = np.fmax(self.most, np.fmax.reduce(block))

    @np.errstate(all="ignore")
    def matches(self, row: np.ndarray, fewest_columns: int, *, is_labelled: bool = False) -> set[str]:
        """The statistics that a row equals in every column that it has, but for rounding."""
        deviation = np.sqrt(self._squares / (self.count - 1))
        is_telling = np.isfinite(row) & (self.most > self.least)
        if is_telling.sum() < fewest_columns:
            return set()
        total = self.mean * self.count
        # A sample must not pass for a total by chance, nor where both are zero.
        are_many = (self.count[is_telling] >= _FEWEST_SUMMED).all() and np.count_nonzero(row[is_telling]) > 1
        decimals = next((count for count in range(1, 7) if np.array_equal(row, row.round(count), equal_nan=True)), 7)
        rounding = np.clip(0.5 * 10.0**-decimals, 0.02 * deviation, 0.1 * deviation)
        candidates = [
            ("sum", total, 1e-4 * np.abs(total) if are_many or is_labelled else -1),
            ("mean", self.mean, rounding),
            ("deviation", deviation, rounding),
            ("deviation", np.sqrt(self._squares / self.count), rounding),
            ("other", deviation / np.sqrt(self.count), rounding),
            *(("other", statistic, 0) for statistic in (self.least, self.most, self.count)),
        ]
        return {name for name, value, slack in candidates if (np.abs(row - value) <= slack)[is_telling].all()}


def statistic_in(label: str) -> str | None:
    """What a cell in lower case says that its row may be: a "sum", a "mean", a "deviation" or an "other" statistic."""
    return found.lastgroup if (found := _GROUP_LABEL.search(label)) else None


def group_summaries(values: StoredArray, labelled: Mapping[int, str]) -> set[int]:
    """Which of the rows that are `labelled` as a statistic sum up the rows just above them, as subtotals do.

    A sample may be rated "average", so a label counts only if most of its first rows have the right numbers.
    """
    votes = collections.defaultdict(list)
    start, moments = 0, Moments(values.shape[1])
    for row in sorted(labelled)[:_GROUPS_TRIED]:
        if row > start:
            moments = Moments(values.shape[1])
            for block in stretches((row - start, values.shape[1])):
                moments.add(values[np.arange(start, row)[block]])
        start, statistic = row + 1, labelled[row]
        votes[statistic].append(statistic in moments.matches(values[np.array([row])][0], 1, is_labelled=True))
    are_real = {statistic for statistic in ("sum", "mean") if 2 * sum(votes[statistic]) > len(votes[statistic])}
    found = set()
    for row, statistic in sorted(labelled.items()):
        if statistic in are_real or (row - 1 in found and statistic in ("deviation", "other")):
            found.add(row)
    return found


def count_samples(last: Sequence[Record], values: np.ndarray, moments: Moments) -> int:
    """How many of a table's `last` records, which hold `values`, are samples. `moments` are of the rows above them."""
    for count in range(len(last)):
        if count and _are_summaries(last, values, count, moments):
            return count
        moments.add(values[count : count + 1])
    return len(last)


def _are_summaries(last: Sequence[Record], values: np.ndarray, first: int, moments: Moments) -> bool:
    is_apart = last[first].number > last[first - 1].number + 1
    # A column that says which statistic each sample is has these words all the way down.
    if any(_SUMMARY.fullmatch(label) for record in last[:first] for label in _labels(record)):
        return False
    matches = [moments.matches(row, fewest_columns=2) for row in values[first:]]
    has_begun = False
    for record, row, matched in zip(last[first:], values[first:], matches):
        labels, filled = _labels(record), [cell for cell in as_text(record.cells) if cell]
        if len(filled) == 1 and labels and not np.isfinite(row).any():
            is_summary = has_begun or bool(_FOOTNOTE.fullmatch(filled[0])) or (is_apart and " " in filled[0])
        elif any(_SUMMARY.fullmatch(label) or _SHORT_SUMMARY.fullmatch(label) for label in labels):
            # A sample that is rated "average" has a name or a number before that.
            is_plain = len(labels) == 1 and not is_number(filled[0]) and bool(_SUMMARY.fullmatch(labels[0]))
            is_summary = is_plain or has_begun or is_apart or bool(moments.matches(row, fewest_columns=1))
        else:
            # The centre point of a designed experiment is a sample, though it is the mean of the others.
            is_vouched_for = is_apart or has_begun or any("deviation" in other for other in matches[1:])
            is_summary = "sum" in matched or (is_vouched_for and bool(matched & {"mean", "deviation"}))
            is_summary |= has_begun and (bool(matched) or any(cell in ("25%", "50%", "75%") for cell in filled[:1]))
        if not is_summary:
            return False
        has_begun = True
    return True


def _labels(record: Record) -> list[str]:
    """The words of a record, in lower case, without marks or remarks in brackets."""
    words = [cell.casefold() for cell in as_text(record.cells) if cell.lower() not in MISSING and not is_number(cell)]
    return [" ".join(re.findall(r"\w+", re.sub(r"\(.*\)|\.", "", word))) for word in words]
