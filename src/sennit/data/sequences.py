"""Arrays of three or more axes as matrices, such as a model's activations `(sequences, positions, width)`."""

import dataclasses
import math

import numpy as np

from sennit.data.sources import RowSource
from sennit.data.stored import StoredArray


class Sequences:
    """A `RowSource` in which every axis of an array but the last counts rows."""

    def __init__(self, array: RowSource) -> None:
        count, *positions, width = array.shape
        self.length = math.prod(positions)
        """The number of rows in one sequence."""
        self.shape = (count * self.length, width)
        self.dtype = array.dtype
        self._array = array
        self._matrix = None
        if isinstance(array, StoredArray) and array.order == "C":  # Then a row can be read without its sequence.
            self._matrix = dataclasses.replace(array, shape=self.shape)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        if self._matrix is not None:
            return self._matrix[index]
        sequences, positions = np.divmod(index, self.length)
        wanted, starts = np.unique(sequences, return_index=True)
        return np.concatenate(
            [
                self._array[np.array([sequence])].reshape(self.length, -1)[own_positions]
                for sequence, own_positions in zip(wanted, np.split(positions, starts[1:]))
            ]
        )


class SequenceMap:
    """Where sequences begin among the rows of several files, each of which may have its own length of them."""

    def __init__(self, files: list[Sequences]) -> None:
        self._lengths = np.array([file.length for file in files])
        sizes = np.array([file.shape[0] for file in files])
        counts = sizes // self._lengths
        self._first_rows = np.cumsum(sizes) - sizes
        self._first_sequences = np.cumsum(counts) - counts
        self.count = int(counts.sum())

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The length of each row's sequence."""
        return self._lengths[_last_begun(self._first_rows, rows)]

    def first_rows(self) -> np.ndarray:
        """The row at which each sequence begins."""
        sequences = np.arange(self.count)
        files = _last_begun(self._first_sequences, sequences)
        return self._first_rows[files] + (sequences - self._first_sequences[files]) * self._lengths[files]

    def are_first(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows begin a sequence."""
        files = _last_begun(self._first_rows, rows)
        return (rows - self._first_rows[files]) % self._lengths[files] == 0

    def rows_of(self, sequences: np.ndarray) -> np.ndarray:
        """All the rows of these sequences."""
        firsts = self.first_rows()[sequences]
        return np.concatenate([np.arange(first, first + length) for first, length in zip(firsts, self.lengths(firsts))])

    def first_difference(self, other: "SequenceMap") -> tuple[int, int] | None:
        """The lengths of the first two sequences that differ, in two maps of as many rows."""
        rows = np.union1d(self._first_rows, other._first_rows)
        pairs = zip(self.lengths(rows).tolist(), other.lengths(rows).tolist())
        return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _last_begun(firsts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted(firsts, numbers, side="right") - 1


def may_be_sequences(array: RowSource) -> bool:
    """Whether an array has three axes, and floats that are not those of square grey pictures."""
    if len(array.shape) != 3 or array.shape[-1] <= 4 or array.dtype.kind in "biu":
        return False
    if array.shape[1] != array.shape[2]:
        return True
    first = np.asarray(array[np.array([0])], float)
    are_levels = first.max() <= 1 or np.array_equal(first, first.round())
    return not (first.min() >= 0 and are_levels)
