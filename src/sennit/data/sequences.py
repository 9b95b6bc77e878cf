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


def may_be_sequences(array: RowSource) -> bool:
    """Whether an array has three axes, and floats that are not those of square grey pictures."""
    if len(array.shape) != 3 or array.shape[-1] <= 4 or array.dtype.kind in "biu":
        return False
    if array.shape[1] != array.shape[2]:
        return True
    first = np.asarray(array[np.array([0])], float)
    are_levels = first.max() <= 1 or np.array_equal(first, first.round())
    return not (first.min() >= 0 and are_levels)
