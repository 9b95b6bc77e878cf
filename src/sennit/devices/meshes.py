"""Spreading arrays over a row of devices, which may belong to several processes."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from sennit.core.arrays import is_key, is_traced
from sennit.core.types import Model
from sennit.devices.processes import through_numpy
from sennit.devices.shards import from_parts, in_rows, is_cut, is_global

# The name of a row's axis if parameters are cut along it. That is how traced code knows.
_SHARDS = "shards"
_row_to_make_on: contextvars.ContextVar["DeviceRow | None"] = contextvars.ContextVar("row", default=None)


def copied(arrays: Model, placement: Any = None) -> Model:
    """Copies that share no buffer with `arrays`. `placement` is a device or a sharding, or a tree of them."""
    # In two moves, since one that spreads an array over more devices keeps its first buffer despite `may_alias`.
    return jax.device_put(jax.device_put(arrays, placement), placement, may_alias=False)


def shard_count(length: int) -> int:
    """Into how many parts the `Trainer` that traces this code cuts an axis of a parameter."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size if mesh.axis_names == (_SHARDS,) and mesh.are_all_axes_auto and length % mesh.size == 0 else 1


def on_each_shard(function: Callable[..., Any], length: int, tables: Any, *others: Any) -> Any:
    """`function(first, tables, *others)` for each device's own rows of the tables, which have `length` in all.

    `first` is the number of the device's first row. The results are stacked along a new axis, which is cut likewise.
    """
    size = length // shard_count(length)

    def on_one(*arguments: Any) -> Any:
        return jax.tree.map(lambda array: array[None], function(jax.lax.axis_index(_SHARDS) * size, *arguments))

    cut = PartitionSpec(_SHARDS)
    specs = cut, *[PartitionSpec()] * len(others)
    return jax.shard_map(on_one, in_specs=specs, out_specs=cut, check_vma=False)(tables, *others)


def cut_last_axis(array: jax.Array) -> jax.Array:
    """Have XLA leave each unit's scores on the device that holds the unit, in place of fetching the weights."""
    if not is_traced(array) or shard_count(array.shape[-1]) == 1:
        return array
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*[None] * (array.ndim - 1), _SHARDS))


def whole_on_each(array: jax.Array) -> jax.Array:
    """Have XLA give every device of a `Trainer` all of an array."""
    mesh = jax.sharding.get_abstract_mesh()
    is_on_mesh = is_traced(array) and mesh.size > 1 and mesh.are_all_axes_auto
    return jax.lax.with_sharding_constraint(array, PartitionSpec()) if is_on_mesh else array


@contextlib.contextmanager
def making_on(row: "DeviceRow | None") -> Iterator[None]:
    """Have `made` and `drawn` cut their arrays over this row. Otherwise they are whole, on the default device."""
    token = _row_to_make_on.set(row)
    try:
        yield
    finally:
        _row_to_make_on.reset(token)


def made(function: Callable[..., Model], *arguments: Any) -> Model:
    """The parameters that a function computes, compiled, so that each device can compute only its own part."""
    row = _row_to_make_on.get()
    return (jax.jit(function) if row is None else row.maker(function, *arguments))(*arguments)


def drawn(count: int, width: int, rng: np.random.Generator) -> jax.Array:
    """Gaussian rows for `made`, which are the same however they are cut."""
    row = _row_to_make_on.get()
    if row is None:
        return jnp.asarray(rng.standard_normal((count, width), np.float32))
    shape = count // row.mesh.size, width
    return from_parts((count, width), row.cut_along(0), lambda _: rng.standard_normal(shape, np.float32))


def row_of(arrays: Iterable[Any]) -> "DeviceRow | None":
    """The row over which `shard=True` has cut any of these parameters."""
    meshes = (array.sharding.mesh for array in arrays if is_cut(array) and isinstance(array.sharding, NamedSharding))
    return next((DeviceRow(list(mesh.devices), True) for mesh in meshes if mesh.axis_names == (_SHARDS,)), None)


class DeviceRow:
    """A mesh with one axis, along which batches are cut.

    Args:
        devices: The devices in order.
        shard: Cut parameters too, in place of giving each device a copy.
    """

    def __init__(self, devices: Sequence[jax.Device], shard: bool) -> None:
        self.mesh = Mesh(np.array(devices), (_SHARDS if shard else "samples",))
        self.spans_processes = len({device.process_index for device in devices}) > 1
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self._shard = shard

    def cut_along(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, *self.mesh.axis_names))

    def for_parameter(self, shape: tuple[int, ...]) -> NamedSharding:
        """A parameter is cut along its longest axis that divides evenly, if it is to be cut at all."""
        axes = [axis for axis, length in enumerate(shape) if length % self.mesh.size == 0]
        if not (self._shard and axes):
            return self.replicated
        return self.cut_along(max(axes, key=shape.__getitem__))

    def for_parameters(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: self.for_parameter(array.shape), tree)

    def in_context(self, function: Callable[..., Model]) -> Callable[..., Model]:
        """The function, to be traced with this row as its mesh, as a `shard_map` in it needs."""

        def on_mesh(*arguments: Any) -> Model:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*arguments)

        return on_mesh

    def maker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function under `jit`, with what it makes of such arguments laid out as parameters."""
        on_mesh = self.in_context(function)
        return jax.jit(on_mesh, out_shardings=self.for_parameters(jax.eval_shape(on_mesh, *arguments)))

    def for_batch(self, shape: tuple[int, ...], axis: int) -> NamedSharding:
        """A batch that does not divide evenly, such as a short last one, is computed whole on every device."""
        divides = len(shape) > axis and shape[axis] % self.mesh.size == 0
        return self.cut_along(axis) if divides else self.replicated

    def spread(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        """A copy of an array that every process holds whole, or that lies on this row already."""
        if is_global(array):
            return jax.jit(jnp.copy, out_shardings=sharding)(array)
        spread = functools.partial(copied, placement=sharding)
        # From NumPy, JAX checks that all processes hold the same values.
        return through_numpy(spread, array) if self.spans_processes else spread(array)

    def gathered(self, array: jax.Array) -> jax.Array:
        """A whole copy, on the default device of every process. The parts travel singly, as a card may hold no more."""
        if array.is_fully_replicated:
            return through_numpy(jnp.array, array)
        if is_key(array):
            data = self.gathered(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        return jnp.asarray(np.concatenate(list(in_rows(array))))

    def spread_batch(self, array: Any, axis: int) -> jax.Array:
        """Cut an array whose samples lie along `axis`. With several processes, it holds this process's samples."""
        shape = np.shape(array)
        if is_global(array):
            return array
        if not self.spans_processes:
            return jax.device_put(array, self.for_batch(shape, axis))
        if len(shape) <= axis:
            return jax.device_put(np.asarray(array), self.replicated)
        local = len(self.mesh.local_devices)
        if shape[axis] % local:
            raise ValueError(f"This process's {shape[axis]} samples do not divide among its {local} devices.")
        return jax.make_array_from_process_local_data(self.cut_along(axis), np.asarray(array))
