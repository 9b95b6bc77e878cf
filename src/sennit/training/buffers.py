"""A `TrainState` as the list of buffers that a compiled step is handed."""

import collections
import itertools
from typing import Any

import jax

from sennit.core.packing import join_arrays, split_vector
from sennit.core.types import PyTree
from sennit.training.optimizers import Trainables

Buffers = list[jax.Array]

# Up to this size, copying an array in and out of a bundle costs less than a buffer and a few loops of its own.
SMALL = 1 << 14


class Packing:
    """The small trained arrays share one buffer, and so does each of their moments. Other arrays have one each.

    Attributes:
        specs: The state's shapes and dtypes.
        bundled: The slots of the arrays that share a buffer.
    """

    def __init__(self, state: PyTree, trained: Trainables, *, may_bundle: bool) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._shapes = [leaf.shape for leaf in leaves]
        self.specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        self.bundled = _small_slots(state.arrays, trained) if may_bundle else []
        self._bundles = self._find_bundles(leaves, trained) if self.bundled else []
        self._loose = sorted(set(range(len(leaves))).difference(*self._bundles))

    def bundles(self, state: PyTree) -> list[list[jax.Array]]:
        """The arrays of each shared buffer."""
        leaves = jax.tree.leaves(state)
        return [[leaves[place] for place in bundle] for bundle in self._bundles]

    def pack(self, state: PyTree) -> Buffers:
        leaves = jax.tree.leaves(state)
        return [leaves[place] for place in self._loose] + list(map(join_arrays, self.bundles(leaves)))

    def unpack(self, buffers: Buffers) -> PyTree:
        leaves = dict(zip(self._loose, buffers))
        for bundle, buffer in zip(self._bundles, buffers[len(self._loose) :]):
            shapes = tuple(self._shapes[place] for place in bundle)
            leaves.update(zip(bundle, split_vector(buffer, shapes, (buffer.dtype,) * len(bundle))))
        return jax.tree.unflatten(self._structure, [leaves[place] for place in range(len(leaves))])

    def _find_bundles(self, leaves: list[jax.Array], trained: Trainables) -> list[list[int]]:
        """The bundled arrays' places among the leaves, and their like in each model-shaped part of the optimiser."""
        places = jax.tree.unflatten(self._structure, range(len(leaves)))
        like_the_model: object = jax.tree.structure(trained.tree(trained.indices))

        def is_like_the_model(part: PyTree) -> bool:
            return jax.tree.structure(part) == like_the_model

        is_bundled = [slot in self.bundled for slot in trained.indices]
        parts = filter(is_like_the_model, jax.tree.leaves(places.optimizer, is_like_the_model))
        candidates: list[list[Any]] = [list(itertools.compress(trained.values(part), is_bundled)) for part in parts]
        arrays = [places.arrays[slot] for slot in self.bundled]

        def fits(bundle: list[int]) -> bool:
            has_their_shapes = all(leaves[a].shape == leaves[b].shape for a, b in zip(bundle, arrays))
            return has_their_shapes and len({leaves[place].dtype for place in bundle}) == 1

        return [arrays, *filter(fits, candidates)]


def _small_slots(arrays: list[jax.Array], trained: Trainables) -> list[int]:
    """Those of the commonest dtype, if there are several."""
    by_dtype = collections.defaultdict(list)
    for slot in trained.indices:
        if arrays[slot].size <= SMALL:
            by_dtype[arrays[slot].dtype].append(slot)
    slots = max(by_dtype.values(), key=len, default=[])
    return slots if len(slots) > 1 else []
