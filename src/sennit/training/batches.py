"""`DataLoader`: batches of rows from arrays, in an order that depends only on the seed and the epoch."""

import math
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import JAX_DTYPES, AnyArray, is_on_cpu, narrowed, refuse_mask, snapshot
from sennit.core.types import PyTree
from sennit.devices.shards import fetched

Batch = tuple[PyTree, ...]
"""The arguments that a loss gets after the model."""

# With a window, rows are drawn in contiguous blocks, about this many to a window.
_BLOCKS_PER_WINDOW = 256
_MORE_THAN_ANY_EPOCH = 1 << 24


def as_batch(item: PyTree) -> Batch:
    """What an iterable of batches yielded, as arguments."""
    return tuple(item) if type(item) in (tuple, list) else (item,)


def as_input(leaf: Any) -> Any:
    """One array of a batch in a form that JAX takes, and that later changes to the original do not reach."""
    if isinstance(leaf, np.generic):
        return narrowed(np.asarray(leaf))[()]
    if isinstance(leaf, float):
        narrowed(np.asarray(leaf))  # Only as a check: it keeps its weak type.
    if isinstance(leaf, jax.Array) or not (hasattr(leaf, "__array__") or hasattr(leaf, "toarray")):
        return leaf
    array = _in_numpy(leaf)  # Such as a PyTorch tensor, a pandas table or a SciPy matrix.
    converted = narrowed(array)
    return snapshot(array) if converted is array else converted


def plainly_fits(array: np.ndarray) -> bool:
    """Whether one quick pass shows that JAX can take `array` as it is. `as_input` costs half of a tiny model's step."""
    if array.dtype in JAX_DTYPES:
        return True
    if array.dtype == np.float64:
        return float(np.vdot(array, array)) < 1e76  # Then no entry reaches 1e38.
    return array.dtype == np.int64 and 0 <= int(np.bitwise_or.reduce(array, None)) < 1 << 31


class Gather:
    """The rows `array[indices]`, not yet read, so that each process can read only its share.

    With `capacity`, `indices` is a stack of batches, and unused room is added to make it that tall.
    """

    def __init__(self, array: Any, indices: np.ndarray, capacity: int | None = None) -> None:
        self._array = array
        self._indices = indices
        self.shape = (capacity or len(indices), *indices.shape[1:], *array.shape[1:])

    def read(self, part: tuple[slice, ...] | None = ()) -> AnyArray:
        """The rows for a step, or the `part` of them that one device needs, which is cut along the axis of samples."""
        sample_axis = self._indices.ndim - 1
        samples = part[sample_axis] if part else slice(None)
        indices = self._indices[..., samples]
        room = self.shape[0] - len(self._indices)
        if isinstance(self._array, jax.Array):  # Every new shape of index would compile a new gather.
            return self._array[np.pad(indices, [(0, room)] + [(0, 0)] * (indices.ndim - 1))]
        rows = _in_numpy(self._array[indices.ravel()])
        return padded(rows.reshape(*indices.shape, *rows.shape[1:]), room)


def padded(stack: np.ndarray, room: int) -> np.ndarray:
    """A stack of batches in JAX's dtype, with `room` unused ones at its end."""
    stack = narrowed(stack)
    if not room:
        return stack
    result = np.zeros((len(stack) + room, *stack.shape[1:]), stack.dtype)
    result[: len(stack)] = stack
    return result


class DataLoader:
    """Batches from arrays that have a sample in each row. One array yields arrays, and several yield tuples.

    Args:
        *arrays: Arrays `(samples, ...)`, data frames or sparse matrices, whose batches are dense. Anything with a
            `shape` that takes an array of row numbers will do, such as a memory map.
        batch_size: Rows to a batch.
        shuffle: Draw a new order for every epoch.
        seed: Fixes those orders.
        drop_last: Leave out a short last batch.
        window: For data on disk: shuffle blocks of rows, then the rows within each stretch of this many, so that
            reads stay close together and memory stays level.

    Example:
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
        is_one_tuple = len(arrays) == 1 and isinstance(arrays[0], tuple)
        self._yields_tuples = len(arrays) > 1 or is_one_tuple
        if is_one_tuple:
            arrays = arrays[0]
        arrays = tuple(np.asarray(array) if isinstance(array, list) else array for array in arrays)
        leaves, self._treedef = jax.tree.flatten(arrays, lambda part: hasattr(part, "todense"))
        self._arrays = list(map(_indexable, leaves))
        if not self._arrays or not all(getattr(array, "shape", ()) for array in self._arrays):
            raise TypeError("DataLoader takes arrays with a sample in each row. Pass batch_size= by name.")
        lengths = [array.shape[0] for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"The arrays must have the same number of rows, but they have {lengths}.")
        batch_size = operator.index(batch_size)
        window = None if window is None else operator.index(window)
        if batch_size < 1 or (window is not None and window < 1):
            raise ValueError(f"batch_size and window must be at least 1, got {batch_size} and {window}.")
        self.batch_size = batch_size
        self._rows = lengths[0]
        self._seed = operator.index(seed)
        self._shuffle = shuffle
        self._length = self._rows // batch_size if drop_last else math.ceil(self._rows / batch_size)
        if not self._length:
            raise ValueError(f"{self._rows} rows make no batch of {batch_size}.")
        window = min(window or self._rows, self._rows)
        self._block = 1 if window == self._rows else math.ceil(window / _BLOCKS_PER_WINDOW)
        self._window = window // self._block * self._block
        self._cached: tuple[tuple[int, int] | None, np.ndarray] = None, np.zeros(0, int)
        self._next_epoch = 0
        self._epochs_per_pass = 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[PyTree]:
        epoch = self._next_epoch
        self._next_epoch += self._epochs_per_pass
        for index in range(len(self)):
            rows = self.row_numbers(epoch, index, 1)
            batch = self._treedef.unflatten([_rows_of(array, rows) for array in self._arrays])
            yield batch if self._yields_tuples else batch[0]

    def order_settings(self) -> dict[str, Any]:
        """What fixes the batches, and so must not change when a run resumes.

        Returns:
            The number of `rows`, the `batch size`, and the seed and window of any `shuffling`.
        """
        if not hasattr(self, "_arrays"):  # A subclass with its own `__iter__` need not call the constructor.
            return {}
        shuffling = [self._seed, self._window] if self._shuffle else None
        return {"rows": self._rows, "batch size": self.batch_size, "shuffling": shuffling}

    def begin_epoch(self, epoch: int) -> None:
        """Give the next pass the order of an epoch. Further passes before the next call take no other epoch's order.

        Args:
            epoch: Counted from 0.
        """
        self._next_epoch, self._epochs_per_pass = epoch, _MORE_THAN_ANY_EPOCH

    def gather_rows(self, rows: np.ndarray, capacity: int | None = None) -> Batch:
        """A batch, or a stack of batches, that has not been read yet.

        Args:
            rows: Row numbers, `(batch,)` or `(batches, batch)`.
            capacity: The height to which a stack is padded.

        Returns:
            A `Gather` in the place of each array.
        """
        return self._treedef.unflatten([Gather(array, rows, capacity) for array in self._arrays])

    def row_numbers(self, epoch: int, first: int, count: int) -> np.ndarray:
        """Which rows some batches hold.

        Args:
            epoch: Counted from 0.
            first: The first of the batches, counted from 0 in that epoch.
            count: How many batches.

        Returns:
            Their row numbers, end to end.
        """
        start, stop = first * self.batch_size, min((first + count) * self.batch_size, self._rows)
        if not self._shuffle:
            return np.arange(start, stop)
        size = self._window
        windows = range(start // size, math.ceil(stop / size))
        return np.concatenate([self._order(epoch, n)[max(start - n * size, 0) : stop - n * size] for n in windows])

    def _order(self, epoch: int, window: int) -> np.ndarray:
        """The shuffled row numbers of one window."""
        known, order = self._cached
        if known == (epoch, window):
            return order
        rows = np.arange(window * self._window, min((window + 1) * self._window, self._rows))
        if self._window < self._rows:
            blocks = np.random.default_rng([self._seed, epoch]).permutation(self._rows // self._block)
            blocks = np.append(blocks, len(blocks))  # A short last block stays last.
            rows = blocks[rows // self._block] * self._block + rows % self._block
        order = np.random.default_rng([self._seed, epoch, window + 1]).permutation(rows)
        self._cached = (epoch, window), order
        return order


def in_blocks(function: Callable[[np.ndarray], PyTree], rows: np.ndarray, size: int) -> PyTree:
    """`function` of the rows, `size` at a time. The last block is padded, so that a compiled one meets one shape."""
    blocks = (rows[first : first + size] for first in range(0, len(rows), size))
    results = [fetched(function(np.pad(block, [(0, size - len(block)), (0, 0)], "edge"))) for block in blocks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


def _indexable(data: Any) -> Any:
    """`data` in a form whose rows are taken by position, and quickly."""
    if hasattr(data, "tocsr"):
        return data.tocsr()
    # On the CPU, NumPy gathers rows sooner than JAX does, and from the same memory.
    return _in_numpy(data) if hasattr(data, "to_numpy") or (isinstance(data, jax.Array) and is_on_cpu(data)) else data


def _rows_of(array: Any, rows: np.ndarray) -> AnyArray:
    """Rows for a loop that is not ours, in their own dtype. Its `jit` would wrap large integers without a word."""
    if isinstance(array, jax.Array):
        return array[rows]
    batch = _in_numpy(array[rows])
    if batch.dtype.kind in "iu":
        narrowed(batch)
    return batch


def _in_numpy(data: Any) -> np.ndarray:
    """`data` as a dense NumPy array, of a numeric dtype if it holds only numbers."""
    refuse_mask(data)
    if hasattr(data, "todense"):
        data = data.todense()
    elif hasattr(data, "iloc") and data.ndim == 2 and data.dtypes.nunique() > 1:
        columns = [_in_numpy(column) for _, column in data.items()]  # Together, booleans and numbers become objects.
        if all(column.dtype.kind in "biufc" for column in columns):
            return np.column_stack(columns)
    array = np.asarray(data)
    if array.dtype == object and all(isinstance(item, numbers.Complex | np.bool_) for item in array.flat):
        return np.array(array.tolist())
    return array
