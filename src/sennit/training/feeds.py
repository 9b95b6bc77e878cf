"""Feeding `train`: the position in the data, and stacks of batches where the data allows."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_on_cpu
from sennit.core.types import PyTree
from sennit.training.batches import Batch, DataLoader, as_batch, padded
from sennit.training.saved_states import is_resumable

# The most that one call to the device is given.
_STACK_BYTES, _STACK_STEPS = 8 << 20, 1024


class Feed:
    """Any iterable, one batch at a time. Nothing is read ahead, so a generator may reuse its buffers.

    Attributes:
        length: The batches in an epoch, if that is known.
        epoch: The epochs that are over.
        index: The batches of this epoch that have been given.
    """

    length: int | None = None

    def __init__(self, data: Iterable[PyTree]) -> None:
        self._data = data
        self._batches: Iterator[PyTree] | None = None
        self._keeps_its_own_place = False
        self.epoch = 0
        self.index = 0

    def data_state(self) -> list[PyTree] | None:
        """The data's own state, in a list since it may be None; or None if the data offers none."""
        data: Any = self._data
        return [data.state()] if is_resumable(data) else None

    def restore(self, epoch: int, index: int, data_state: list[PyTree] | None) -> None:
        self.epoch, self.index = epoch, index
        data: Any = self._data
        if data_state is not None and is_resumable(data):
            self._keeps_its_own_place = True
            data.restore(*data_state)

    def peek(self) -> Batch | None:
        """A batch like those that `stack` gives, or None if it gives none."""
        return None

    def stack(self, limit: int) -> tuple[Batch, int] | None:
        """Up to `limit` batches stacked, and their number; None if the next batch must go alone."""
        return None

    def next(self) -> Batch | None:
        """The next batch; None if the epoch turned out to be over."""
        if self._batches is None:
            self._batches = self._from_position()
        for batch in self._batches:
            self.index += 1
            return as_batch(batch)
        if not self.index:
            raise ValueError(f"The data yielded no batches in epoch {self.epoch + 1}.")
        self._batches = None
        self.epoch += 1
        self.index = 0
        return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        order = self._data.order_settings() if isinstance(self._data, DataLoader) else {}
        return {**order, "batches per epoch": self.length}

    def _from_position(self) -> Iterator[PyTree]:
        if isinstance(self._data, DataLoader):  # A subclass, which may have its own `__iter__`.
            self._data.begin_epoch(self.epoch)
        batches = iter(self._data)
        if self._keeps_its_own_place:
            return batches
        found = sum(1 for _ in itertools.islice(batches, self.index))
        if found < self.index:
            raise ValueError(f"Cannot resume after batch {self.index} of an epoch: the data yields only {found}.")
        return batches


class _IndexedFeed(Feed):
    """Data in which any batch can be reached at once, so that several can be stacked."""

    length: int

    def _advance(self, count: int) -> None:
        self.epoch, self.index = divmod(self.epoch * self.length + self.index + count, self.length)

    def _capacity(self, batch: Batch) -> int:
        """How many such batches go in a stack."""
        values = sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(batch))
        return max(1, min(_STACK_STEPS, _STACK_BYTES // (4 * max(values, 1))))


class _ListFeed(_IndexedFeed):
    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._list = data
        self.length = len(data)
        if not self.length:
            raise ValueError("The data holds no batches.")
        first = as_batch(data[0])
        leaves = jax.tree.leaves(first)
        self._first = first if leaves and all(map(_is_stackable, leaves)) else None
        self._form, _ = _form(first)
        self._room = self._capacity(first)

    def peek(self) -> Batch | None:
        return self._first if self._room > 1 else None

    def stack(self, limit: int) -> tuple[Batch, int] | None:
        rows = []
        for offset in range(min(limit, self._room)):
            form, leaves = _form(as_batch(self._list[(self.index + offset) % self.length]))
            if form != self._form:
                break
            rows.append(leaves)
        if not rows:
            return None
        self._advance(len(rows))
        columns = [padded(np.array(list(map(np.asarray, column))), self._room - len(rows)) for column in zip(*rows)]
        structure, _ = self._form
        return structure.unflatten(columns), len(rows)

    def next(self) -> Batch:
        batch = self._list[self.index]
        self._advance(1)
        return as_batch(batch)


class _LoaderFeed(_IndexedFeed):
    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self._loader = loader
        self.length = len(loader)
        self._first = loader.gather_rows(loader.row_numbers(0, 0, 1))
        rows = loader.order_settings()["rows"]
        self._size = min(loader.batch_size, rows)
        # A short last batch does not fit in a stack.
        self._full = rows // self._size
        self._room = self._capacity(self._first)
        if self._full < self.length:
            self._room = min(self._room, self._full)

    def peek(self) -> Batch | None:
        return self._first if self._room > 1 else None

    def stack(self, limit: int) -> tuple[Batch, int] | None:
        parts, room = [], min(limit, self._room)
        while room and self.index < self._full:
            count = min(room, self._full - self.index)
            parts.append(self._loader.row_numbers(self.epoch, self.index, count))
            self._advance(count)
            room -= count
        if not parts:
            return None
        indices = np.concatenate(parts).reshape(-1, self._size)
        return self._loader.gather_rows(indices, self._room), len(indices)

    def next(self) -> Batch:
        indices = self._loader.row_numbers(self.epoch, self.index, 1)
        self._advance(1)
        return self._loader.gather_rows(indices)


def feed_for(data: Iterable[PyTree]) -> Feed:
    if type(data) is DataLoader:
        return _LoaderFeed(data)
    if isinstance(data, list | tuple | np.ndarray | jax.Array):
        return _ListFeed(data)
    return Feed(data)


def _is_stackable(leaf: object) -> bool:
    """A Python scalar would lose its weak type in a stack, and an array on a GPU would cross the bus twice."""
    if isinstance(leaf, jax.Array):
        return isinstance(leaf.dtype, np.dtype) and leaf.is_fully_addressable and is_on_cpu(leaf)
    return isinstance(leaf, np.ndarray) and leaf.dtype != object and not isinstance(leaf, np.ma.MaskedArray)


def _form(batch: Batch) -> tuple[tuple[Any, list[Any]], list[Any]]:
    """What batches must share to be stacked, and this one's arrays."""
    leaves, structure = jax.tree.flatten(batch)
    forms = [(getattr(leaf, "shape", None), getattr(leaf, "dtype", None), np.ma.isMA(leaf)) for leaf in leaves]
    return (structure, forms), leaves
