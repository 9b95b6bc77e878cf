"""`DataLoader`: batches of rows from arrays, in an order that depends only on the seed and the epoch."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_on_cpu

# With a window, rows are drawn in contiguous blocks, about this many to a window.
_BLOCKS_PER_WINDOW = 256
_MORE_THAN_ANY_EPOCH = 1 << 24


class Gather:
    """The rows `array[indices]`, not yet read, so that each process can read only its share.

    With `capacity`, `indices` is a stack of batches, and unused room is added to make it that tall.
    """

    def __init__(self, array: Any, indices: np.ndarray, capacity: int | None = None) -> None:
        self._array, self._indices = array, indices
        self.shape = (capacity or len(indices), *indices.shape[1:], *array.shape[1:])

    def read(self, part: Any = ()) -> Any:
        indices = self._indices[(slice(None), *part[1:2])] if self._indices.ndim == 2 else self._indices[part[:1]]
        room = self.shape[0] - len(self._indices)
        if isinstance(self._array, jax.Array):  # Every new shape of index would compile a new gather.
            return self._array[np.pad(indices, [(0, room)] + [(0, 0)] * (indices.ndim - 1))]
        rows = np.asarray(self._array[indices.ravel()])
        return padded(rows.reshape(*indices.shape, *rows.shape[1:]), room)


def padded(stack: np.ndarray, room: int) -> np.ndarray:
    if not room:
        return stack
    result = np.zeros((len(stack) + room, *stack.shape[1:]), jax.dtypes.canonicalize_dtype(stack.dtype))
    result[: len(stack)] = stack
    return result


class DataLoader:
    """Batches from arrays that have a sample in each row. One array yields arrays, and several yield tuples.

    Anything with a `shape` that takes an array of row numbers will do, such as a memory map.

    Args:
        batch_size: Rows to a batch. The last batch is short unless `drop_last`.
        shuffle: Draw a new order for every epoch, fixed by `seed`.
        window: For data on disk: shuffle blocks of rows, then the rows within each stretch of this many, so that
            reads stay close together and memory stays level.

    >>> [batch.tolist() for batch in sn.DataLoader(jnp.arange(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    _treedef: Any

    def __init__(
        self,
        *arrays: Any,
        batch_size: int = 32,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        window: int | None = None,
    ) -> None:
        self._yields_tuples = len(arrays) > 1 or (len(arrays) == 1 and isinstance(arrays[0], tuple))
        arrays = arrays[0] if len(arrays) == 1 and self._yields_tuples else arrays
        self._arrays, self._treedef = jax.tree.flatten(tuple(map(_indexable, arrays)))
        if not self._arrays or not all(getattr(array, "shape", ()) for array in self._arrays):
            raise TypeError("DataLoader takes arrays with a sample in each row. Pass batch_size= by name.")
        lengths = [array.shape[0] for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"The arrays must have the same number of rows, but they have {lengths}.")
        batch_size, seed, window = operator.index(batch_size), operator.index(seed), window and operator.index(window)
        if batch_size < 1 or (window is not None and window < 1):
            raise ValueError(f"batch_size and window must be at least 1, got {batch_size} and {window}.")
        self.batch_size, self._rows, self._seed, self._shuffle = batch_size, lengths[0], seed, shuffle
        self._length = self._rows // batch_size if drop_last else math.ceil(self._rows / batch_size)
        if not self._length:
            raise ValueError(f"{self._rows} rows make no batch of {batch_size}.")
        self._block = 1 if window is None or window >= self._rows else math.ceil(window / _BLOCKS_PER_WINDOW)
        self._window = min(window or self._rows, self._rows) // self._block * self._block
        self._cached: tuple[Any, Any] = None, None
        self._next_epoch, self._epochs_per_pass = 0, 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + self._epochs_per_pass
        for index in range(len(self)):
            batch = jax.tree.map(Gather.read, self._gather(self._indices(epoch, index, 1)))
            yield batch if self._yields_tuples else batch[0]

    def _begin_epoch(self, epoch: int) -> None:
        """A subclass may make several passes in one epoch, and those must not take the orders of later epochs."""
        self._next_epoch, self._epochs_per_pass = epoch, _MORE_THAN_ANY_EPOCH

    def _gather(self, indices: np.ndarray, capacity: int | None = None) -> tuple[Any, ...]:
        return self._treedef.unflatten([Gather(array, indices, capacity) for array in self._arrays])

    def _indices(self, epoch: int, first: int, count: int) -> np.ndarray:
        """The row numbers of `count` batches of an epoch, end to end."""
        start, stop = first * self.batch_size, min((first + count) * self.batch_size, self._rows)
        if not self._shuffle:
            return np.arange(start, stop)
        size = self._window
        windows = range(start // size, math.ceil(stop / size))
        return np.concatenate([self._order(epoch, n)[max(start - n * size, 0) : stop - n * size] for n in windows])

    def _order(self, epoch: int, window: int) -> np.ndarray:
        if self._cached[0] != (epoch, window):
            rows = np.arange(window * self._window, min((window + 1) * self._window, self._rows))
            if self._window < self._rows:
                blocks = np.random.default_rng([self._seed, epoch]).permutation(self._rows // self._block)
                blocks = np.append(blocks, len(blocks))  # A short last block stays last.
                rows = blocks[rows // self._block] * self._block + rows % self._block
            self._cached = (epoch, window), np.random.default_rng([self._seed, epoch, window + 1]).permutation(rows)
        return self._cached[1]


def in_blocks(function: Callable[[Any], Any], rows: np.ndarray, size: int) -> Any:
    """`function` of the rows, `size` at a time. The last block is padded, so that a compiled one meets one shape."""
    blocks = (rows[first : first + size] for first in range(0, len(rows), size))
    results = [jax.device_get(function(np.pad(block, [(0, size - len(block)), (0, 0)], "edge"))) for block in blocks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


def _indexable(data: Any) -> Any:
    """On the CPU, NumPy gathers rows sooner than JAX does, and from the same memory."""
    is_table = isinstance(data, list) or hasattr(data, "to_numpy")
    return np.asarray(data) if is_table or (isinstance(data, jax.Array) and is_on_cpu(data)) else data
