"""A `TrainState` as the list of buffers that a compiled step is handed."""

import jax
import numpy as np

from sennit.core.packing import join_arrays, split_vector
from sennit.core.types import PyTree
from sennit.training.state import TrainState

Buffers = list[jax.Array]

# Handing a buffer to XLA costs more than the arithmetic of a model this small, so its arrays share one.
_JOINED_ARRAYS, _JOINED_VALUES = 33, 4096


class Packing:
    """Each array is a buffer of its own, except that those of a small state share one for each dtype.

    Attributes:
        specs: The state's shapes and dtypes.
        joins: Whether arrays share buffers.
    """

    def __init__(self, state: TrainState, *, may_join: bool) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._shapes = [leaf.shape for leaf in leaves]
        self.specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        is_small = len(leaves) <= _JOINED_ARRAYS and sum(leaf.size for leaf in leaves) <= _JOINED_VALUES
        are_plain = all(len(leaf.devices()) == 1 and isinstance(leaf.dtype, np.dtype) for leaf in leaves)
        self.joins = may_join and is_small and are_plain
        dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
        self._groups = [[index for index, leaf in enumerate(leaves) if leaf.dtype == dtype] for dtype in dtypes]

    def pack(self, state: PyTree) -> Buffers:
        leaves = jax.tree.leaves(state)
        if not self.joins:
            return leaves
        return [join_arrays([leaves[index] for index in group]) for group in self._groups]

    def unpack(self, buffers: Buffers) -> TrainState:
        if not self.joins:
            return jax.tree.unflatten(self._structure, buffers)
        leaves: dict[int, jax.Array] = {}
        for group, buffer in zip(self._groups, buffers):
            shapes = tuple(self._shapes[index] for index in group)
            leaves.update(zip(group, split_vector(buffer, shapes, (buffer.dtype,) * len(group))))
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])
