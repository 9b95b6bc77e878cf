"""The rows of an array of activations that only fill its sequences up to one length."""

import numpy as np

from sennit.data.rows import Rows

_VALUES_AT_ONCE = 1 << 22
# In a narrower row, equal entries may be chance.
_LEAST_WIDTH = 4


def padding_in(rows: Rows, *, are_tokens: bool) -> np.ndarray:
    """The ascending numbers of the rows that hold one value throughout, and run to either end of their sequence.

    A matrix whose rows `are_tokens` has lost its sequences, so any such row of it counts.
    """
    sequences = rows._sequences
    if rows.is_table or rows.shape[1] < _LEAST_WIDTH or not (sequences or are_tokens):
        return np.zeros(0, np.int64)
    if sequences is None:
        return np.flatnonzero(_are_blank(rows, np.arange(len(rows))))
    firsts = sequences.first_rows()
    lasts = firsts + sequences.lengths(firsts) - 1
    is_padded = _are_blank(rows, firsts) | _are_blank(rows, lasts)
    found = [np.zeros(0, np.int64)]
    for first, last in zip(firsts[is_padded], lasts[is_padded]):
        is_blank = _are_blank(rows, np.arange(first, last + 1))
        leads, trails = np.logical_and.accumulate(is_blank), np.logical_and.accumulate(is_blank[::-1])[::-1]
        found.append(first + np.flatnonzero(leads | trails))
    return np.concatenate(found)


def _are_blank(rows: Rows, numbers: np.ndarray) -> np.ndarray:
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    blocks = (rows[numbers[first : first + step]] for first in range(0, len(numbers), step))
    return np.concatenate([(block == block[:, :1]).all(1) for block in blocks])
