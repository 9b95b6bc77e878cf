"""Ways to compile and run a step: on one device, split between devices, or data-parallel on a mesh."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from sennit.core.arrays import committed_device, is_on_cpu, widened
from sennit.core.types import PyTree
from sennit.cpu.bridge import runs_llvm
from sennit.cpu.ffi import unwritten
from sennit.cpu.primitives import ONE_CPU
from sennit.devices.meshes import DeviceRow, copied
from sennit.devices.scheduling import destination
from sennit.devices.shards import is_global
from sennit.devices.staging import equations, staged
from sennit.training.batches import Batch, Gather, as_input, plainly_fits
from sennit.training.loss import StepOutput
from sennit.training.step import Step, TrainState
from sennit.training.workspace import workspace_for

Part = TypeVar("Part")
Buffers = list[jax.Array]
Run = Callable[..., tuple[Buffers, StepOutput]]

# Waiting for a step brings its error at once, but can double its time. A toy model is worth that.
_FEW_VALUES = 600


class Engine:
    """Runs a step on one device, or in the sharding that the model came with.

    Attributes:
        carry: The buffers of the `TrainState`, and then those of the workspace. Every step donates them.
        one: `(carry, *batch) -> (carry, output)`, compiled.
        many: `(carry, stack of batches, count) -> (carry, outputs)`, compiled.
        waits: Whether the trainer should wait for each step to end.
    """

    one: Run
    many: Run
    _spans_devices = False

    def __init__(self, step: Step, arrays: list[jax.Array]) -> None:
        self._home = self._home_of(arrays)
        state = self._start(step, arrays)
        leaves = jax.tree.leaves(state)
        self._on_cpu = all(map(is_on_cpu, leaves))
        self._is_on_one_cpu = self._on_cpu and not self._spans_devices and _are_whole(leaves)
        self._fuses = self._is_on_one_cpu and runs_llvm(ONE_CPU)
        self._structure = jax.tree.structure(state)
        self.specs: TrainState = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        self.carry = leaves
        self._state_buffers = len(self.carry)
        self.waits = self._on_cpu and sum(a.size for a in leaves) <= _FEW_VALUES
        # A step that is waited for has done with its NumPy batch before the caller can change that.
        self._ready_types = {type(leaves[0]), np.ndarray} if self.waits else {type(leaves[0])}
        self._step = jax.jit(self._in_context(step))
        self._compile()

    def place(self, batch: Batch, *, stacked: bool = False) -> Batch:
        """A batch, or a stack of batches, ready for the step."""
        if self._home is None and all(map(self._is_ready, batch)):
            return batch
        return jax.tree.map(self._place_leaf, batch)

    def read(self, select: Callable[[TrainState], Part]) -> Part:
        """A copy of one part of the state, which later steps will not touch."""
        return copied(select(self._state(self.carry)))

    def write(self, state: TrainState) -> None:
        current = jax.tree.leaves(self._state(self.carry))
        homes = [array.sharding if array.committed else None for array in current]
        self.carry[: self._state_buffers] = list(map(copied, jax.tree.leaves(state), homes))

    def reserve_workspace(self, batch: Batch) -> None:
        """Keep memory for the intermediate results of steps on batches like this one."""
        if self._is_on_one_cpu and _are_whole(batch):
            self.carry[self._state_buffers :] = workspace_for(self._trace(batch).jaxpr, self.carry)

    def release_workspace(self) -> None:
        """Give its memory back until the next step, by swapping it for buffers that have never been touched."""
        state, workspace = self.carry[: self._state_buffers], self.carry[self._state_buffers :]
        self.carry = state + unwritten(workspace, after=state)

    def operations(self, batch: Batch) -> list[JaxprEqn]:
        """What a step on this batch does."""
        return list(equations(self._trace(batch)))

    def needs_several_devices(self, batch: Batch) -> bool:
        """Whether the step moves an array off the model's device, which one `jit` would ignore."""
        devices = self.carry[0].devices()
        destinations = set(map(destination, self.operations(batch))) - {None}
        return len(devices) == 1 and not destinations <= devices

    def can_loop(self, batch: Batch) -> bool:
        """Inside a loop, XLA's CPU back end takes the gradient of `lax.conv` some 40 times slower."""
        names = {operation.primitive.name for operation in self.operations(batch)}
        return not (self._on_cpu and "conv_general_dilated" in names)

    def _state(self, carry: Buffers) -> TrainState:
        return jax.tree.unflatten(self._structure, carry[: self._state_buffers])

    def _home_of(self, arrays: list[jax.Array]) -> jax.Device | None:
        return next(filter(None, map(committed_device, arrays)), None)

    def _start(self, step: Step, arrays: list[jax.Array]) -> TrainState:
        return copied(step.start(arrays), self._home)

    def _in_context(self, step: Step) -> Callable[..., tuple[TrainState, StepOutput]]:
        return functools.partial(step, fuses=self._fuses)

    def _compile(self, **options: Any) -> None:
        options["compiler_options"] = _cpu_options() if self._on_cpu else None
        self.one = jax.jit(self._in_workspace(self._one), donate_argnums=0, keep_unused=True, **options)
        self.many = jax.jit(self._in_workspace(self._many), donate_argnums=0, keep_unused=True, **options)

    def _in_workspace(self, run: Run) -> Run:
        def step(carry: Buffers, *arguments: PyTree) -> tuple[Buffers, StepOutput]:
            state, output = run(carry[: self._state_buffers], *arguments)
            return state + unwritten(carry[self._state_buffers :], after=state), output

        return step

    def _is_ready(self, leaf: Any) -> bool:
        return type(leaf) in self._ready_types and (type(leaf) is not np.ndarray or plainly_fits(leaf))

    def _place_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Gather):
            leaf = leaf.read()
        elif not self._is_ready(leaf):
            leaf = as_input(leaf)
        is_elsewhere = self._home is not None and committed_device(leaf) not in (None, self._home)
        return jax.device_put(leaf, self._home) if is_elsewhere else leaf

    def _trace(self, batch: Batch) -> ClosedJaxpr:
        """`jit` keeps the trace, so the loss is not traced again."""
        return self._step.trace(self._state(self.carry), *batch).jaxpr

    def _one(self, carry: Buffers, *batch: PyTree) -> tuple[Buffers, StepOutput]:
        state, output = self._step(self._state(carry), *batch)
        return jax.tree.leaves(state), output

    def _many(self, carry: Buffers, stack: Batch, count: jax.Array) -> tuple[Buffers, StepOutput]:
        """The count is not static, so a run gives the same bits however it is cut into calls."""

        def take_step(carry: Buffers, index: int | jax.Array) -> tuple[Buffers, StepOutput]:
            carry, output = self._one(carry, *jax.tree.map(lambda batches: batches[index], stack))
            return carry, output._replace(loss=widened(output.loss))

        def body(index: jax.Array, so_far: tuple[Buffers, StepOutput]) -> tuple[Buffers, StepOutput]:
            carry, outputs = so_far
            carry, output = take_step(carry, index)
            return carry, jax.tree.map(lambda column, value: column.at[index].set(value), outputs, output)

        room = len(jax.tree.leaves(stack)[0])
        _, example = jax.eval_shape(take_step, carry, 0)
        outputs = jax.tree.map(lambda value: jnp.zeros(room, value.dtype), example)
        return jax.lax.fori_loop(0, count, body, (carry, outputs))


class SplitEngine(Engine):
    """For a model whose parts lie on different devices. Each stage is compiled, and every array stays put."""

    _spans_devices = True

    def __init__(self, step: Step, arrays: list[jax.Array]) -> None:
        super().__init__(step, arrays)

        def one(carry: Buffers, *batch: PyTree) -> tuple[Buffers, StepOutput]:
            state, output = step(self._state(carry), *batch)
            return jax.tree.leaves(state), output

        self.one = staged(one, [committed_device(array) for array in self.carry])
        self._ready_types.discard(np.ndarray)  # The loss may be ready while another device still reads the batch.

    def needs_several_devices(self, batch: Batch) -> bool:
        return False

    def can_loop(self, batch: Batch) -> bool:
        return False

    def _home_of(self, arrays: list[jax.Array]) -> None:
        return None

    def _start(self, step: Step, arrays: list[jax.Array]) -> TrainState:
        arrays = [jax.device_put(array, array.sharding) for array in arrays]
        try:
            state = step.start(arrays)  # Run directly, each part of the state is made beside its parameter.
        except ValueError:  # The optimiser joins parameters from both devices.
            state = staged(step.start)(arrays)
        return jax.tree.map(lambda array: copied(array, array.sharding), state)


class MeshEngine(Engine):
    """Splits each batch over devices, which may belong to several processes."""

    _spans_devices = True

    def __init__(self, step: Step, arrays: list[jax.Array], devices: Sequence[jax.Device], shard: bool) -> None:
        self.row = DeviceRow(devices, shard)
        # A model that comes spread over processes stays so, since none of them need have room for it.
        self._gathers = self.row.spans_processes and not any(map(is_global, arrays))
        super().__init__(step, arrays)
        self._compile(out_shardings=([array.sharding for array in self.carry], self.row.replicated))
        # Collectives on the CPU can deadlock when two steps are in flight.
        self.waits = self._on_cpu

    def place(self, batch: Batch, *, stacked: bool = False) -> Batch:
        axis = 1 if stacked else 0

        def place_leaf(leaf: Any) -> jax.Array:
            if isinstance(leaf, Gather):  # Each process reads only its own rows.
                return jax.make_array_from_callback(leaf.shape, self.row.for_batch(leaf.shape, axis), leaf.read)
            return self.row.spread_batch(as_input(leaf), axis)

        return jax.tree.map(place_leaf, batch)

    def read(self, select: Callable[[TrainState], Part]) -> Part:
        part = select(self._state(self.carry))
        return jax.tree.map(self.row.gathered if self._gathers else jnp.copy, part)

    def write(self, state: TrainState) -> None:
        for place, array in enumerate(jax.tree.leaves(state)):  # One by one, so that each frees the room for the next.
            self.carry[place] = self.row.spread(array, self.carry[place].sharding).block_until_ready()

    def needs_several_devices(self, batch: Batch) -> bool:
        return False

    def _start(self, step: Step, arrays: list[jax.Array]) -> TrainState:
        def start_without_model(arrays: list[jax.Array]) -> TrainState:
            return step.start(arrays)._replace(arrays=[])

        arrays = [self.row.spread(array, self.row.for_parameter(array.shape)) for array in arrays]
        shardings = self._shardings(jax.eval_shape(start_without_model, arrays))
        rest = jax.jit(start_without_model, out_shardings=shardings)(arrays)
        return copied(rest, shardings)._replace(arrays=arrays)

    def _shardings(self, specs: TrainState) -> TrainState:
        return self.row.for_parameters(specs)._replace(key=None if specs.key is None else self.row.replicated)

    def _in_context(self, step: Step) -> Callable[..., tuple[TrainState, StepOutput]]:
        return self.row.in_context(super()._in_context(step))


def _are_whole(arrays: PyTree) -> bool:
    return all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))


@functools.cache
def _cpu_options() -> dict[str, bool] | None:
    """Schedule for memory, not concurrency, so that a step holds few intermediate results at once.

    XLA may withdraw a tuning option at any release, and training must not depend on it.
    """
    options = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    try:
        jax.jit(operator.neg, compiler_options=options).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options
