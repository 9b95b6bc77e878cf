"""Running a model whose `State` changes, and switching between training and test mode."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax

from sennit.core.arrays import is_traced
from sennit.core.cell import Cell
from sennit.core.constants import Constant
from sennit.core.layout import Branch, Layout, Node, is_module
from sennit.core.module import Module
from sennit.core.random import branched, made_distinct
from sennit.core.running import Run, RunningCell, can_pass_on, like, stream_for_a_copy
from sennit.core.tracing import outside_vmaps
from sennit.core.traversal import Builder, Flat, flatten, unflatten
from sennit.core.types import Model, PyTree

Writes = dict[int, jax.Array]
"""New values, by slot."""

Result = TypeVar("Result")

_is_in_a_step = contextvars.ContextVar("is_in_a_step", default=False)
# JAX keeps the traces that it makes during a run apart from the rest, which no run has seen write.
_traced_in_a_run = jax.make_user_context(default_value=False)


def apply(model: Model, /, *args: Any, **kwargs: Any) -> tuple[Any, Model]:
    """Call a model that writes `State`, such as one with `BatchNorm` or `Dropout` in training mode.

    Inside a `Trainer` or another `apply`, the writes also reach the model that is running. That holds for a cast or
    mapped copy of it, and from inside a `scan`, `vmap`, `cond` or `jax.checkpoint` whose function refers to the layer.

    Args:
        model: Any callable model.
        *args: Passed to the model.
        **kwargs: Passed to the model.

    Returns:
        The model's output, and the model with its new state.

    Example:
        >>> class Counter(sn.Module):
        ...     def __init__(self):
        ...         self.calls = sn.State(0)
        ...
        ...     def __call__(self, x):
        ...         self.calls.value += 1
        ...         return x
        >>> y, counter = sn.apply(Counter(), 1.0)
        >>> int(counter.calls)
        1
    """
    flat = flatten(model)
    if _is_running_here(flat):
        return model(*args, **kwargs), model  # type: ignore[operator]
    arrays = [_latest(cell) for cell in flat.cells]
    for index in flat.layout.training_random_slots:
        arrays[index] = stream_for_a_copy(flat.cells[index], arrays[index])
    with private_copy(flat.layout, with_distinct_streams(flat.layout, arrays)) as copy:
        output = copy.build()(*args, **kwargs)
    writes = written(copy)
    if _is_in_a_step.get():
        _refuse_fixed_streams(flat, writes)
    for index, array in writes.items():
        _pass_on(flat.cells[index], array, is_random=index in flat.layout.random_slots)
    return output, unflatten(flat.lent_layout(writes), copy.arrays)


def trainmode(model: Model) -> Model:
    """The model with dropout on and normalisation by batch statistics. Call it through `apply`.

    Args:
        model: Any model.

    Returns:
        The model with `training=True` in every module that has that field.
    """
    return _switched(model, training=True)


def testmode(model: Model) -> Model:
    """The model with dropout off and normalisation by running statistics, as layers are built.

    Args:
        model: Any model.

    Returns:
        The model with `training=False` in every module that has that field.
    """
    return _switched(model, training=False)


# pytest would otherwise collect this from any test file that imports it.
testmode.__test__ = False  # type: ignore[attr-defined]


def in_mode(layout: Layout, *, training: bool) -> Layout:
    wanted, other = Constant(training), Constant(not training)

    def switch(node: Node) -> Node:
        if not (isinstance(node, Branch) and is_module(node) and "training" in node.kind.keys):
            return node
        children = list(node.children)
        place = node.kind.keys.index("training")
        if children[place] == other:
            children[place] = wanted
        return node._replace(children=tuple(children))

    return layout.mapped(switch)


def with_distinct_streams(layout: Layout, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The arrays of a model in which no two layers draw the same random numbers."""
    result = list(arrays)
    for index, state in zip(layout.random_slots, made_distinct([arrays[i] for i in layout.random_slots])):
        result[index] = state
    return result


@contextlib.contextmanager
def private_copy(layout: Layout, arrays: Sequence[jax.Array], *, parameters: bool = False) -> Iterator[Flat]:
    """New cells whose `State`, and on request whose parameters, can be written until the block ends."""
    run = Run()
    cells = [
        RunningCell(array, slot, run, path) if slot.is_state or parameters else Cell(array, slot, is_derived=True)
        for array, slot, path in zip(arrays, layout.slots, layout.paths, strict=True)
    ]
    flat = Flat(layout, cells)
    try:
        with _traced_in_a_run(True) if layout.state_slots else contextlib.nullcontext():
            yield flat
        _settle(flat)
    finally:
        run.end()


def is_in_a_step() -> bool:
    """Whether the loss of a training step is being traced."""
    return _is_in_a_step.get()


def run_for_a_step(
    use: Callable[[PyTree], Result], layout: Layout, arrays: Sequence[jax.Array]
) -> tuple[Result, Writes]:
    """Call `use` on the model of a training step, and return its writes too.

    Only running it shows which `State` it writes through a half-precision copy. If there is any, it runs again with
    that `State` left out of casts.
    """
    token = _is_in_a_step.set(True)
    try:
        with private_copy(layout, arrays) as flat:
            result = use(flat.build())
            rounded = [index for index, cell in _running_cells(flat) if cell.was_rounded]
            for _, cell in _running_cells(flat):
                cell.was_rounded = False
        if rounded:
            with private_copy(layout, arrays) as flat:
                for index, cell in _running_cells(flat):
                    cell.keeps_precision = index in rounded
                result = use(flat.build())
    finally:
        _is_in_a_step.reset(token)
    return result, written(flat)


def written(flat: Flat) -> Writes:
    return {index: cell.array for index, cell in enumerate(flat.cells) if cell.written}


def call_pure(model: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, Writes]:
    """Call a model and return its writes, for `call_through` to carry out of a transformation."""
    flat = flatten(model)
    with private_copy(flat.layout, flat.arrays) as copy:
        output = copy.build()(*args, **kwargs)
    return output, written(copy)


def call_through(transformed: Callable[..., tuple[Any, Writes]], model: PyTree, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model by way of a transformed `call_pure`, such as `jax.checkpoint(call_pure)`, keeping its writes."""
    output, writes = transformed(model, *args, **kwargs)
    cells = flatten(model).cells
    for index, array in writes.items():
        cells[index].write(array)
    return output


def _switched(model: Model, *, training: bool) -> Model:
    flat = flatten(model)
    switched = Flat(in_mode(flat.layout, training=training), flat.cells)
    return switched.build() if _is_running_here(flat) else switched.with_arrays(flat.arrays)


def _is_running_here(flat: Flat) -> bool:
    """Whether the model has `State`, and all of it can be written as it is."""
    cells = [flat.cells[index] for index in flat.layout.state_slots]
    return bool(cells) and all(isinstance(c, RunningCell) and not c.run.is_over and c.run.is_here for c in cells)


def _running_cells(flat: Flat) -> list[tuple[int, RunningCell]]:
    return [(index, cell) for index, cell in enumerate(flat.cells) if isinstance(cell, RunningCell)]


def _refuse_fixed_streams(flat: Flat, writes: Writes) -> None:
    for index in flat.layout.random_slots:
        if index in writes and not is_traced(flat.cells[index].array):
            raise RuntimeError(
                f"{flat.layout.paths[index]} belongs to a model that is not the one being trained, so every step would "
                "draw the same mask. Put both in one sn.Group and choose with where=, give the layer key=, or use "
                "sn.testmode."
            )


def _latest(cell: Cell) -> jax.Array:
    """A cell's array, or that of the running model if it has been written since the cell was copied from it."""
    claim = cell.claim()
    if claim is None or not can_pass_on(cell):
        return cell.array
    if not claim.origin.run.is_here:
        claim.origin.open_mailbox()
    return cell.array if claim.writes == claim.origin.writes else like(claim.origin.array, cell.array)


def _pass_on(cell: Cell, array: jax.Array, *, is_random: bool) -> None:
    """Give the running model, if there is one, a value that was written to a copy of its `State`."""
    claim = cell.claim()
    if claim is None:
        return
    origin = claim.origin
    if can_pass_on(cell):
        checked = array if origin.run.is_here else origin.refusing_gradients(array)
        if outside_vmaps(origin.accept, checked, origin.run.trace):
            return
    claim.forbid_reuse()
    if is_random and not can_pass_on(cell):  # The copy was given a stream of its own.
        origin.was_lent = True
    else:
        origin.has_lost_a_write = True


def _settle(flat: Flat) -> None:
    """At the end of a run, refuse whatever writes did not arrive whole."""
    layout = flat.layout
    for index, cell in _running_cells(flat):
        cell.close_mailbox()
        if cell.was_rounded:
            raise RuntimeError(
                f"The State {cell.path} was written through a copy of lower precision, which rounds small changes "
                "away. Make it sn.State(..., full_precision=True), and cast with sn.bf16 or sn.f16."
            )
        if cell.may_repeat_draws:
            raise RuntimeError(
                f"{cell.path} would give the same mask at each turn of a loop that lies within a vmap, or in a model "
                "on two devices. Put the layer in the loop's carry, or call it with key=."
            )
        if cell.has_lost_a_write:
            raise RuntimeError(
                f"A write to the State {cell.path} was lost inside a jit, grad, vmap, scan or cond. It is carried "
                "out only if that function refers to the layer, as in `y, _ = sn.apply(self.layer, x)`, and does not "
                "take it as an argument; never out of a loop within a vmap, nor if it differs along a vmap. "
                "Otherwise return the layer from there and assign its new values to .value, or use sn.testmode."
            )
        if cell.was_lent and index in layout.random_slots:  # So that the next run's copies start other streams.
            cell.accept(branched(cell.array, 0))


def constrained_modules(layout: Layout) -> list[Branch]:
    """The modules that override `after_step`, outer ones first, and each once."""
    return [node for node in dict.fromkeys(layout.modules) if node.kind.detail.after_step is not Module.after_step]


def constraint_writes(layout: Layout, arrays: Sequence[jax.Array], trained: Collection[int]) -> Writes:
    """What `after_step` writes to `State` and to the parameters in the `trained` slots."""
    with private_copy(layout, arrays, parameters=True) as model:
        builder = Builder(model.cells)
        for node in constrained_modules(layout):
            builder.build(node, "", False).after_step()
    return {index: array for index, array in written(model).items() if index in trained or layout.slots[index].is_state}
