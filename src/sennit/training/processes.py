"""Several processes training as one, on `jax.distributed`. With one process, these functions change nothing."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def from_first(tree: Any) -> Any:
    """The first process's values, in every process."""
    if jax.process_count() == 1:
        return tree
    # As bytes, since the broadcast is a sum, which would turn -0.0 into 0.0 and widen small integers.
    arrays = jax.tree.map(np.asarray, tree)
    received = multihost_utils.broadcast_one_to_all(
        jax.tree.map(lambda a: np.frombuffer(a.tobytes(), np.uint8), arrays)
    )
    return jax.tree.map(lambda raw, a: raw.astype(np.uint8).view(a.dtype).reshape(a.shape), received, arrays)


def from_all(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked."""
    return array[None] if jax.process_count() == 1 else multihost_utils.process_allgather(array)


def own_share(count: int) -> range:
    """This process's stretch of `count` items."""
    index, processes = jax.process_index(), jax.process_count()
    return range(count * index // processes, count * (index + 1) // processes)
