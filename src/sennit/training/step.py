"""`TrainState`, and the pure function from one state and a batch to the next."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sennit.core.arrays import widened
from sennit.core.gradient_trees import substituted
from sennit.core.layout import Layout
from sennit.core.paths import Where
from sennit.core.random import branched, next_key
from sennit.core.stateful import Writes, constraint_writes, in_mode, run_for_a_step
from sennit.core.tracing import is_differentiated
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.core.types import PyTree
from sennit.cpu.elementwise import Saved
from sennit.training.curvature import Curvature
from sennit.training.fusing import Updated, run_fused
from sennit.training.guard import are_all_finite, sum_to_check, unless_infinite
from sennit.training.loss import CheckedLoss, Loss, StepOutput, typed_key
from sennit.training.optimizers import Optimizer, Trainables

Arrays = list[jax.Array]


class Fault(enum.IntEnum):
    """Why training has stopped."""

    NONE = 0
    LOSS_NOT_FINITE = 1
    UPDATE_NOT_FINITE = 2


class TrainState(NamedTuple):
    """All that changes from one step to the next.

    A new field is declared here, started in `Step.start` and advanced in `Step.__call__`. It may be any tree of arrays,
    or None in a run that has no use for it. Engines, `Trainer.state` and checkpoints handle every field alike, and one
    that a checkpoint does not hold goes on from its starting value.

    Attributes:
        arrays: The model's arrays, by slot.
        optimizer: The optimiser's state.
        key: The data of the key from which each step's own key is made; None if the loss takes none.
        step: The number of steps taken.
        fault: A `Fault`. Once it is set, `arrays` and `step` no longer change, and the other fields mean nothing.
    """

    arrays: Arrays
    optimizer: optax.OptState
    key: jax.Array | None
    step: jax.Array
    fault: jax.Array


class Step:
    """Differentiates the loss, updates the parameters, applies `after_step`, and guards against NaN.

    "Values" are the trainable arrays, in at least float32: in half precision, Adam's epsilon would be zero.
    """

    def __init__(
        self,
        loss: Loss,
        model: Flat,
        optimizer: optax.GradientTransformation,
        where: Where,
        curvature: Curvature | None,
        key: jax.Array | None,
    ) -> None:
        self.loss = CheckedLoss(loss)
        if key is not None and not self.loss.takes_key:
            raise ValueError("key= is for a loss that takes a key: loss(model, x, *, key). This one does not.")
        self._first_key = typed_key(next_key(key)) if self.loss.takes_key else None
        self._layout: Layout = in_mode(model.layout, training=True)
        self._curvature = curvature
        self.trained = Trainables(model.layout, where)
        if not self.trained.indices:
            raise ValueError(
                "The model has no trainable parameters: they are all frozen, or it holds no floating arrays."
            )
        dtypes = [jax.dtypes.canonicalize_dtype(model.cells[index].array.dtype) for index in self.trained.indices]
        self.optimizer = Optimizer(optimizer, self.trained, dtypes, curvature)

    def start(self, arrays: Arrays) -> TrainState:
        """The state before the first step."""
        optimizer = self.optimizer.init(self.trained.tree(self.values(arrays)))
        key = None if self._first_key is None else jax.random.key_data(self._first_key)
        state = TrainState(arrays=[], optimizer=optimizer, key=key, step=jnp.int32(0), fault=jnp.int32(Fault.NONE))
        # An explicit dtype drops weak typing, which would force a second compilation.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)._replace(arrays=arrays)

    def __call__(self, state: TrainState, *batch: PyTree, fuses: bool = False) -> tuple[TrainState, StepOutput]:
        """With `fuses`, which is for one CPU, the elementwise arithmetic at its end is native code."""
        values, (moments, structure) = self.values(state.arrays), jax.tree.flatten(state.optimizer)
        count = len(values)

        def update(*arrays: jax.Array) -> Updated:
            optimizer = jax.tree.unflatten(structure, arrays[count:])
            return self._updated(state._replace(optimizer=optimizer), list(arrays[:count]), batch)

        updated, saved = run_fused(update, values + moments, count) if fuses else (update(*values, *moments), None)
        output, writes = updated.others
        is_loss_bad = ~jnp.isfinite(output.loss) & (not self.optimizer.skips_bad_steps(state.optimizer))
        fault = jnp.where(are_all_finite(updated.checked), jnp.int32(Fault.NONE), jnp.int32(Fault.UPDATE_NOT_FINITE))
        fault = jnp.where(is_loss_bad, jnp.int32(Fault.LOSS_NOT_FINITE), fault)
        fault = jnp.where(state.fault == Fault.NONE.value, fault, state.fault)
        is_good = fault == Fault.NONE.value
        arrays = substituted(
            self.with_values(state.arrays, updated.results[:count]), list(writes), list(writes.values())
        )
        new_state = state._replace(
            arrays=self._chosen(is_good, arrays, state.arrays, saved),
            optimizer=jax.tree.unflatten(structure, updated.results[count:]),
            step=state.step + is_good.astype(jnp.int32),
            fault=fault,
        )
        return _with_dtypes_of(new_state, state), output._replace(loss=jnp.where(is_good, output.loss, jnp.nan))

    def key_from(self, data: jax.Array) -> jax.Array:
        """The key whose data a `TrainState` holds."""
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(self._first_key))  # type: ignore[arg-type]

    def values(self, arrays: Sequence[jax.Array]) -> Arrays:
        return [widened(arrays[index]) for index in self.trained.indices]

    def with_values(self, arrays: Sequence[jax.Array], values: Arrays) -> Arrays:
        indices = self.trained.indices
        return substituted(arrays, indices, [value.astype(arrays[i].dtype) for i, value in zip(indices, values)])

    def _updated(self, state: TrainState, values: Arrays, batch: Sequence[PyTree]) -> Updated:
        """The new values and optimiser's state; the loss's output; and what is written to the other arrays."""

        def objective(values: Arrays) -> tuple[jax.Array, tuple[StepOutput, Writes]]:
            output, writes = self._evaluate(state, values, batch)
            if not (is_differentiated(output.loss) or self._statistics(writes)):
                raise ValueError(
                    "The loss has no gradient with respect to any trainable parameter of its first argument, so "
                    "nothing would be trained. Use that argument, as in `lambda m, x: m(x).sum()`, not a model from "
                    "outside; and look for argmax, a comparison or stop_gradient on the way to the loss's value."
                )
            return output.loss, (output, writes)

        gradients, (output, writes) = jax.grad(objective, has_aux=True)(values)
        if self.optimizer.needs_each_example(state.optimizer):
            gradients = self._gradients_by_example(state, batch, writes)
        if self.optimizer.skips_bad_steps(state.optimizer):
            writes = self._unless_spoilt(writes, state.arrays, output.loss)
        updates, optimizer = self.optimizer.update(
            self.trained.tree(gradients),
            state.optimizer,
            self.trained.tree(values),
            value=output.loss,
            value_fn=lambda tree: self._evaluate(state, self.trained.values(tree), batch)[0].loss,
            **self._for_curvature(state.arrays, batch),
        )
        checked = list(map(sum_to_check, values, self.trained.values(updates)))
        values = list(map(unless_infinite, values, checked))
        arrays = substituted(self.with_values(state.arrays, values), list(writes), list(writes.values()))
        writes = writes | constraint_writes(self._layout, arrays, set(self.trained.indices))
        for number, slot in enumerate(self.trained.indices):
            if slot in writes:
                values[number] = widened(writes.pop(slot))
                checked.append(values[number])
        return Updated([*values, *jax.tree.leaves(optimizer)], checked, (output, writes))

    def _evaluate(self, state: TrainState, values: Arrays, batch: Sequence[PyTree]) -> tuple[StepOutput, Writes]:
        key = None if state.key is None else jax.random.fold_in(self.key_from(state.key), state.step)

        def take_loss(model: PyTree) -> tuple[StepOutput, Writes]:
            if self._layout.is_module:
                return self.loss(model, batch, key, state.step), {}
            before = flatten(model)
            arrays_before = before.arrays
            output = self.loss(model, batch, key, state.step)
            return output, _changes_to_a_mutable_tree(before.layout, arrays_before, flatten(model))

        (output, changes), writes = run_for_a_step(take_loss, self._layout, self.with_values(state.arrays, values))
        return output, changes | writes

    def _statistics(self, writes: Writes) -> list[str]:
        """The paths of the `State` that was written, other than random streams."""
        return [self._layout.paths[index] for index in writes if index not in self._layout.random_slots]

    def _gradients_by_example(self, state: TrainState, batch: Sequence[PyTree], writes: Writes) -> Arrays:
        """The gradient of the loss on each example alone, along a new first axis."""
        needs = "A differentially private optimiser needs the gradient of each example"
        if statistics := self._statistics(writes):
            raise ValueError(
                f"{needs}, but {statistics[0]} is written from the whole batch, and would not be private. "
                "Use LayerNorm or GroupNorm in place of BatchNorm."
            )
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise ValueError(f"{needs}, so a batch's arrays must share their first axis. Their shapes are {shapes}.")

        def of_example(number: jax.Array, example: Sequence[PyTree]) -> Arrays:
            streams = self._layout.random_slots
            arrays = substituted(state.arrays, streams, [branched(state.arrays[i], 1 + number) for i in streams])
            key = None
            if state.key is not None:
                key = jax.random.key_data(jax.random.fold_in(self.key_from(state.key), number))
            alone, batch_of_one = state._replace(arrays=arrays, key=key), jax.tree.map(lambda leaf: leaf[None], example)
            return jax.grad(lambda values: self._evaluate(alone, values, batch_of_one)[0].loss)(self.values(arrays))

        return jax.vmap(of_example)(jnp.arange(shapes[0][0]), batch)

    def _for_curvature(self, arrays: Arrays, batch: Sequence[PyTree]) -> dict[str, Callable[[jax.Array], PyTree]]:
        curvature, trained = self._curvature, self.trained
        if curvature is None:
            return {}
        model = unflatten(in_mode(self._layout, training=False), arrays)
        return {"diagonal_fn": lambda key: trained.tree(curvature.estimate(model, batch, trained.indices, key))}

    def _unless_spoilt(self, writes: Writes, arrays: Arrays, loss: jax.Array) -> Writes:
        """A batch that the optimiser skips must not reach the running statistics either. Random streams go on."""
        floating = {index: new for index, new in writes.items() if jnp.issubdtype(new.dtype, jnp.inexact)}
        # A value may be infinite on purpose, as a running minimum is at first.
        changed = [jnp.where(new == arrays[index], 0, new) for index, new in floating.items()]
        are_sound = are_all_finite([loss, *changed])
        return {
            index: new if index in self._layout.random_slots else jax.lax.select(are_sound, new, arrays[index])
            for index, new in writes.items()
        }

    def _chosen(self, is_good: jax.Array, new: Arrays, old: Arrays, saved: Saved | None) -> Arrays:
        """The `new` arrays if the step is good, or else the `old` ones, of which some are now only in `saved`."""
        slots, restored = self.trained.indices, {}
        if saved is not None:
            in_place = {
                number: new[slots[number]] for number in saved.starts if old[slots[number]].dtype == jnp.float32
            }
            restored = {slots[number]: array for number, array in saved.unless(is_good, in_place).items()}

        def chosen(slot: int, new: jax.Array, old: jax.Array) -> jax.Array:
            if slot in restored:
                return restored[slot]
            return old if new is old else jax.lax.select(is_good, new, old)

        return list(map(chosen, range(len(new)), new, old))


def _changes_to_a_mutable_tree(layout: Layout, arrays: Arrays, after: Flat) -> Writes:
    """What the loss assigned to, as Flax NNX does with its statistics and random counters."""
    if layout.paths != after.layout.paths:
        raise ValueError("The loss added, removed or untied arrays of the model, which a training step cannot keep.")
    pairs = enumerate(zip(arrays, after.arrays))
    return {index: new.astype(old.dtype) for index, (old, new) in pairs if new is not old}


def _with_dtypes_of(new: TrainState, old: TrainState) -> TrainState:
    old_leaves, structure = jax.tree.flatten(old)
    pairs = zip(jax.tree.leaves(new), old_leaves, strict=True)
    return jax.tree.unflatten(structure, [jnp.asarray(leaf, like.dtype) for leaf, like in pairs])
