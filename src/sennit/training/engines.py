"""Ways to compile and run a step: on one device, split between devices, or data-parallel on a mesh."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sennit.core.arrays import committed_device, is_on_cpu
from sennit.core.packing import join_arrays, split_vector
from sennit.devices.processes import through_numpy
from sennit.devices.staging import destination, equations, staged
from sennit.training.batches import Gather
from sennit.training.step import Step

# Handing a buffer to XLA costs more than the arithmetic of a model this small, so its arrays share one.
_PACKED_ARRAYS, _PACKED_VALUES = 32, 4096
# For a model this small, the CPU gains nothing by starting one step before the last has ended.
_FEW_BUFFERS, _FEW_VALUES = 64, 200_000


def copied(arrays: Any, placement: Any = None) -> Any:
    # In two moves, since one that spreads an array over more devices keeps its first buffer despite `may_alias`.
    return jax.device_put(jax.device_put(arrays, placement), placement, may_alias=False)


@functools.cache
def _cpu_options() -> dict[str, Any] | None:
    """Schedule for memory, not concurrency: glibc maps a workspace of over 32 MiB afresh for every step.

    XLA may withdraw a tuning option at any release, and training must not depend on it.
    """
    options = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    try:
        jax.jit(operator.neg, compiler_options=options).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


class Engine:
    """Owns the carry, which every step donates, on one device or in the sharding that the model came with."""

    def __init__(self, step: Step, arrays: Sequence[Any]) -> None:
        self._step = jax.jit(lambda carry, *batch: step(carry, *batch))
        carry = self._start(step, arrays)
        self.specs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in carry]
        self._on_cpu = all(map(is_on_cpu, carry))
        self._groups = self._packed_groups(carry)
        self.carry = self._pack(carry)
        self.waits = self._on_cpu and len(carry) <= _FEW_BUFFERS and sum(a.size for a in carry) <= _FEW_VALUES
        self._compile()

    def _compile(self, **options: Any) -> None:
        options["compiler_options"] = _cpu_options() if self._on_cpu else None
        self.one = jax.jit(self._one, donate_argnums=0, **options)
        self.many = jax.jit(self._many, donate_argnums=0, **options)

    def _start(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        self._home = next(filter(None, map(committed_device, arrays)), None)
        return copied([*arrays, *step.start(arrays)], self._home)

    def place(self, batch: Any, *, stacked: bool = False, unread: bool = False) -> Any:
        """A batch, or a stack of batches, ready for the step. An `unread` batch may hold `Gather`s."""
        if self._home is None and not (stacked or unread):
            return batch

        def place_leaf(leaf: Any) -> Any:
            leaf = leaf.read() if isinstance(leaf, Gather) else leaf
            is_away = self._home is not None and committed_device(leaf) not in (None, self._home)
            return jax.device_put(leaf, self._home) if is_away else leaf

        return jax.tree.map(place_leaf, batch)

    def read(self, count: int | None = None) -> list[Any]:
        """Copies of the first arrays of the carry, which later steps will not touch."""
        return self._unpack(self.carry)[:count] if self._groups else copied(self.carry[:count])

    def write(self, arrays: Sequence[Any]) -> None:
        homes = [array.sharding if array.committed else None for array in self._unpack(self.carry)]
        self.carry = self._pack([copied(array, home) for array, home in zip(arrays, homes, strict=True)])

    def operations(self, batch: Any) -> list[Any]:
        """What a step on this batch does. `jit` keeps the trace, so the loss is not traced again."""
        return list(equations(self._step.trace(self._unpack(self.carry), *batch).jaxpr))

    def moves_away(self, batch: Any) -> bool:
        """Whether the step moves an array off the model's device, which one `jit` would ignore."""
        devices = self.carry[0].devices()
        return len(devices) == 1 and bool(set(map(destination, self.operations(batch))) - {None, *devices})

    def can_loop(self, batch: Any) -> bool:
        """Inside a loop, XLA's CPU back end takes the gradient of `lax.conv` some 40 times slower."""
        return not self._on_cpu or all(op.primitive.name != "conv_general_dilated" for op in self.operations(batch))

    def _one(self, carry: list[Any], *batch: Any) -> tuple[list[Any], jax.Array]:
        carry, loss = self._step(self._unpack(carry), *batch)
        return self._pack(carry), loss

    def _many(self, carry: list[Any], stack: Any, count: Any) -> tuple[list[Any], jax.Array]:
        """The count is not static, so a run gives the same bits however it is cut into calls."""

        def body(index: Any, state: tuple[list[Any], jax.Array]) -> tuple[list[Any], jax.Array]:
            carry, loss = self._step(state[0], *jax.tree.map(lambda batches: batches[index], stack))
            return carry, state[1].at[index].set(loss.astype(state[1].dtype))

        losses = jnp.zeros(len(jax.tree.leaves(stack)[0]))
        carry, losses = jax.lax.fori_loop(0, count, body, (self._unpack(carry), losses))
        return self._pack(carry), losses

    def _packed_groups(self, carry: list[Any]) -> list[list[int]]:
        is_small = len(carry) <= _PACKED_ARRAYS and sum(array.size for array in carry) <= _PACKED_VALUES
        if not is_small or any(len(a.devices()) > 1 or not isinstance(a.dtype, np.dtype) for a in carry):
            return []
        dtypes = dict.fromkeys(array.dtype for array in carry)
        return [[index for index, array in enumerate(carry) if array.dtype == dtype] for dtype in dtypes]

    def _pack(self, arrays: list[Any]) -> list[Any]:
        return [join_arrays([arrays[index] for index in group]) for group in self._groups] or arrays

    def _unpack(self, buffers: list[Any]) -> list[Any]:
        arrays: dict[int, Any] = {}
        for group, buffer in zip(self._groups, buffers):
            shapes = tuple(self.specs[index].shape for index in group)
            arrays.update(zip(group, split_vector(buffer, shapes, (buffer.dtype,) * len(group))))
        return [arrays[index] for index in sorted(arrays)] or buffers


class SplitEngine(Engine):
    """For a model whose parts lie on different devices. Each stage is compiled, and every array stays put."""

    def __init__(self, step: Step, arrays: Sequence[Any]) -> None:
        super().__init__(step, arrays)
        self.one = staged(step, [committed_device(array) for array in self.carry])  # type: ignore[assignment]

    def _start(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        self._home = None
        arrays = [jax.device_put(array, array.sharding) for array in arrays]
        try:
            rest = step.start(arrays)  # Run directly, each part of the state is made beside its parameter.
        except ValueError:  # The optimiser joins parameters from both devices.
            rest = staged(step.start)(arrays)
        return [copied(array, array.sharding) for array in [*arrays, *rest]]

    def _packed_groups(self, carry: list[Any]) -> list[list[int]]:
        return []

    def moves_away(self, batch: Any) -> bool:
        return False

    def can_loop(self, batch: Any) -> bool:
        return False


class MeshEngine(Engine):
    """Splits each batch over devices, which may belong to several processes."""

    def __init__(self, step: Step, arrays: Sequence[Any], devices: Sequence[Any], shard: bool) -> None:
        self._mesh, self._shard = Mesh(np.array(devices), ("samples",)), shard
        self.spans_processes = len({device.process_index for device in devices}) > 1
        super().__init__(step, arrays)

        def on_mesh(carry: list[Any], *batch: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):  # For a `shard_map` in the loss.
                return step(carry, *batch)

        self._step = jax.jit(on_mesh)
        self._replicated = NamedSharding(self._mesh, PartitionSpec())
        self._compile(out_shardings=([array.sharding for array in self.carry], self._replicated))
        self._gathered = jax.jit(lambda arrays: arrays, out_shardings=self._replicated)
        # Collectives on the CPU can deadlock when two steps are in flight.
        self.waits = self._on_cpu

    def _start(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        arrays = [self._spread(array) for array in arrays]
        shardings = [self._sharding(spec.shape) for spec in jax.eval_shape(step.start, arrays)]
        return [*arrays, *copied(jax.jit(step.start, out_shardings=shardings)(arrays), shardings)]

    def _spread(self, array: Any) -> jax.Array:
        spread = functools.partial(copied, placement=self._sharding(array.shape))
        # From NumPy, JAX checks that all processes hold the same values.
        return through_numpy(spread, array) if self.spans_processes else spread(array)

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """A parameter is cut along its longest axis that divides evenly, if it is to be cut at all."""
        axes = [axis for axis, length in enumerate(shape) if self._shard and length % self._mesh.size == 0]
        return self._along(max(axes, key=shape.__getitem__, default=None))

    def _along(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*([] if axis is None else [*[None] * axis, "samples"])))

    def place(self, batch: Any, *, stacked: bool = False, unread: bool = False) -> Any:
        return jax.tree.map(functools.partial(self._place_leaf, axis=int(stacked)), batch)

    def _place_leaf(self, leaf: Any, axis: int) -> Any:
        shape = getattr(leaf, "shape", ())
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        if self.spans_processes and not isinstance(leaf, Gather) and len(shape) > axis:
            local = len(self._mesh.local_devices)
            if shape[axis] % local:
                raise ValueError(f"This process's {shape[axis]} samples do not divide among its {local} devices.")
            return jax.make_array_from_process_local_data(self._along(axis), np.asarray(leaf))
        # A batch that does not divide evenly, such as a short last one, is computed whole on every device.
        sharding = self._along(axis if len(shape) > axis and shape[axis] % self._mesh.size == 0 else None)
        if isinstance(leaf, Gather):
            return jax.make_array_from_callback(shape, sharding, leaf.read)
        return jax.device_put(np.asarray(leaf) if self.spans_processes else leaf, sharding)

    def read(self, count: int | None = None) -> list[Any]:
        if not self.spans_processes:
            return super().read(count)
        return [through_numpy(jnp.array, array) for array in self._gathered(self.carry[:count])]

    def write(self, arrays: Sequence[Any]) -> None:
        self.carry = [self._spread(array) for array in arrays]

    def _packed_groups(self, carry: list[Any]) -> list[list[int]]:
        return []

    def moves_away(self, batch: Any) -> bool:
        return False
