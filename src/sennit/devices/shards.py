"""Arrays that are cut over devices, on their way to and from a host that cannot hold them whole."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sennit.core.arrays import is_traced
from sennit.devices.processes import from_process

_BYTES_AT_ONCE = 64 << 20


def is_cut(array: object) -> bool:
    """Whether no one device holds all of an array."""
    return isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_replicated


def is_global(array: object) -> bool:
    """Whether an array lies on the devices of other processes too."""
    return isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable


def from_parts(shape: tuple[int, ...], sharding: NamedSharding, read: Callable[[Any], np.ndarray]) -> jax.Array:
    """An array of which the host holds one part at a time. Every process calls `read(index)` for each, in order."""
    places, parts = sharding.devices_indices_map(shape), []
    for device in sharding.mesh.devices.flat:  # type: ignore[union-attr]
        part = read(places[device])
        if device.process_index == jax.process_index():
            parts.append(jax.device_put(part, device).block_until_ready())
        del part
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def in_rows(array: Any) -> Iterator[np.ndarray]:
    """An array in NumPy; if it is cut, some rows at a time. All the processes that hold a part must take them all."""
    if not is_cut(array):
        yield np.asarray(array)
        return
    # Indexing the array itself could gather it on every device.
    places = sorted(array.sharding.devices_indices_map(array.shape).items(), key=lambda place: place[0].id)
    owners = {tuple(map(slice.indices, index, array.shape)): device for device, index in places}
    own = {shard.device: shard.data for shard in array.addressable_shards}
    size = math.ceil(len(array) / max(len(owners), array.nbytes / _BYTES_AT_ONCE))
    for first in range(0, len(array), size):
        block = np.zeros((min(size, len(array) - first), *array.shape[1:]), array.dtype)
        for ((start, stop, _), *others), device in owners.items():
            low, high = max(start, first), min(stop, first + size)
            if low >= high:
                continue
            part = block[low - first : high - first, *(slice(*other) for other in others)]
            if device in own:
                part[...] = jax.lax.dynamic_slice_in_dim(own[device], low - start, high - low)
            if is_global(array):
                part[...] = from_process(device.process_index, part)
        yield block


def fetched(tree: Any) -> Any:
    """`jax.device_get` of small results, parts of which may lie in other processes. Those must ask too."""

    def whole(array: Any) -> Any:
        if not (is_global(array) and is_cut(array)):
            return array
        return jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))

    return jax.device_get(jax.tree.map(whole, tree))
