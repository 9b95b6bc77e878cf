"""Several processes training as one, on `jax.distributed`. With one process, these functions change nothing."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_key
from sennit.core.types import Model


def through_numpy(move: Callable[[np.ndarray], Any], array: Any) -> Any:
    """`move` of the array in NumPy, which can hold a random key only as its data."""
    if is_key(array):
        return jax.random.wrap_key_data(move(np.asarray(jax.random.key_data(array))), impl=jax.random.key_impl(array))
    return move(np.asarray(array))


def from_first(tree: Model) -> Model:
    """The first process's values, in every process."""
    return from_process(0, tree)


def from_process(source: int, tree: Model) -> Model:
    """One process's values, in every process."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    arrays = jax.tree.map(lambda leaf: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf), tree)
    # As bytes, since the broadcast is a sum, which would turn -0.0 into 0.0 and widen small integers.
    as_bytes = jax.tree.map(lambda array: np.frombuffer(array.tobytes(), np.uint8), arrays)
    received = multihost_utils.broadcast_one_to_all(as_bytes, is_source=jax.process_index() == source)

    def like(leaf: Any, raw: np.ndarray) -> Any:
        return through_numpy(lambda own: raw.astype(np.uint8).view(own.dtype).reshape(own.shape), leaf)

    return jax.tree.map(like, tree, received)


def text_from_first(text: str) -> str:
    """The first process's text, whatever the others pass."""
    own = np.frombuffer(text.encode(), np.uint8)
    length = int(from_first(np.array(len(own))))
    return from_first(np.resize(own, length)).tobytes().decode()


def from_all(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked."""
    if jax.process_count() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)


def own_share(count: int) -> range:
    """This process's stretch of `count` items."""
    index, processes = jax.process_index(), jax.process_count()
    return range(count * index // processes, count * (index + 1) // processes)


def count_cores() -> int:
    """How many CPU cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
