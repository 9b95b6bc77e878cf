"""Feeding `train`: the position in the data, and stacks of batches where the data allows."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_on_cpu
from sennit.training.batches import DataLoader, padded

# The most that one call to the device is given.
_STACK_BYTES, _STACK_STEPS = 8 << 20, 1024


class Feed:
    """Any iterable, one batch at a time. Nothing is read ahead, so a generator may reuse its buffers."""

    length: int | None = None

    def __init__(self, data: Iterable[Any]) -> None:
        self._data = data
        self._batches: Iterator[Any] | None = None
        self.epoch = self.index = 0

    def peek(self) -> tuple[Any, ...] | None:
        """A batch like those that `stack` gives, or None if it gives none."""
        return None

    def stack(self, limit: int) -> tuple[Any, int] | None:
        """Up to `limit` batches stacked, and their number; None if the next batch must go alone."""
        return None

    def next(self) -> tuple[Any, ...] | None:
        """The next batch; None if the epoch turned out to be over."""
        if self._batches is None:
            self._batches = self._from_position()
        for batch in self._batches:
            self.index += 1
            # A step may still be reading NumPy memory when the next batch is written into it.
            return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, _arguments(batch))
        if not self.index:
            raise ValueError(f"The data yielded no batches in epoch {self.epoch + 1}.")
        self._batches, self.epoch, self.index = None, self.epoch + 1, 0
        return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        identity: dict[str, Any] = {"batches per epoch": self.length}
        # A subclass need not have called the base's constructor.
        if isinstance(loader := self._data, DataLoader) and hasattr(loader, "_shuffle"):
            order = [loader._seed, loader._window] if loader._shuffle else None
            return {"rows": loader._rows, "batch size": loader.batch_size, "shuffling": order, **identity}
        return identity

    def _from_position(self) -> Iterator[Any]:
        if isinstance(self._data, DataLoader):  # A subclass, which may have its own `__iter__`.
            self._data._begin_epoch(self.epoch)
        batches = iter(self._data)
        if (found := sum(1 for _ in itertools.islice(batches, self.index))) < self.index:
            raise ValueError(f"Cannot resume after batch {self.index} of an epoch: the data yields only {found}.")
        return batches


class _IndexedFeed(Feed):
    length: int

    def _advance(self, count: int) -> None:
        self.epoch, self.index = divmod(self.epoch * self.length + self.index + count, self.length)

    def _capacity(self, batch: Any) -> int:
        values = sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(batch))
        return max(1, min(_STACK_STEPS, _STACK_BYTES // (4 * max(values, 1))))


class _ListFeed(_IndexedFeed):
    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._list, self.length = data, len(data)
        if not self.length:
            raise ValueError("The data holds no batches.")
        first = _arguments(data[0])
        leaves = jax.tree.leaves(first)
        # Python scalars would lose their weak type in a stack, and arrays on a GPU would cross the bus twice.
        is_stackable = all(
            isinstance(leaf, np.ndarray | jax.Array)
            and isinstance(leaf.dtype, np.dtype)
            and getattr(leaf, "is_fully_addressable", True)
            and is_on_cpu(leaf)
            for leaf in leaves
        )
        self._first = first if leaves and is_stackable else None
        self._form, self._room = _form(first)[0], self._capacity(first)

    def peek(self) -> tuple[Any, ...] | None:
        return self._first if self._room > 1 else None

    def stack(self, limit: int) -> tuple[Any, int] | None:
        rows = []
        for offset in range(min(limit, self._room)):
            form, leaves = _form(_arguments(self._list[(self.index + offset) % self.length]))
            if form != self._form:
                break
            rows.append(leaves)
        if not rows:
            return None
        self._advance(len(rows))
        columns = [padded(np.array(list(map(np.asarray, column))), self._room - len(rows)) for column in zip(*rows)]
        return self._form[0].unflatten(columns), len(rows)

    def next(self) -> tuple[Any, ...]:
        batch = self._list[self.index]
        self._advance(1)
        return _arguments(batch)


class _LoaderFeed(_IndexedFeed):
    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self._loader, self.length = loader, len(loader)
        self._first = loader._gather(loader._indices(0, 0, 1))
        self._size = min(loader.batch_size, loader._rows)
        self._full = loader._rows // self._size
        self._room = self._capacity(self._first)
        if self._full < self.length:
            self._room = min(self._room, self._full)

    def peek(self) -> tuple[Any, ...] | None:
        return self._first if self._room > 1 else None

    def stack(self, limit: int) -> tuple[Any, int] | None:
        parts, room = [], min(limit, self._room)
        while room and self.index < self._full:
            count = min(room, self._full - self.index)
            parts.append(self._loader._indices(self.epoch, self.index, count))
            self._advance(count)
            room -= count
        if not parts:
            return None
        indices = np.concatenate(parts).reshape(-1, self._size)
        return self._loader._gather(indices, self._room), len(indices)

    def next(self) -> tuple[Any, ...]:
        indices = self._loader._indices(self.epoch, self.index, 1)
        self._advance(1)
        return self._loader._gather(indices)


def feed_for(data: Iterable[Any]) -> Feed:
    if type(data) is DataLoader:
        return _LoaderFeed(data)
    return _ListFeed(data) if isinstance(data, list | tuple | np.ndarray | jax.Array) else Feed(data)


def _arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if type(batch) in (tuple, list) else (batch,)


def _form(batch: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
    leaves, treedef = jax.tree.flatten(batch)
    return (treedef, [(getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves]), leaves
