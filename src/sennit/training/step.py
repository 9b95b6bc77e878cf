"""One training step as a pure function of a flat list of arrays."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sennit.core.arrays import widened
from sennit.core.constraints import constraint_writes
from sennit.core.layout import Layout
from sennit.core.param import value_of
from sennit.core.paths import Where
from sennit.core.stateful import in_mode, private_copy, written
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.training.curvature import Curvature
from sennit.training.gradients import substituted
from sennit.training.optimizers import Trainables, carrying_rounding

FAULTS = {1: "The loss is not finite", 2: "The loss is finite, but its gradient or the update is not,"}


class Step:
    """Maps a carry and a batch to the next carry and the loss.

    The carry is the model's arrays, the leaves of the optimiser's state, and a fault code. Once a step meets a
    value that is not finite, the code stays set and the model's arrays no longer change.
    """

    state_treedef: Any

    def __init__(
        self, loss: Callable[..., Any], layout: Layout, optimizer: Any, where: Where, curvature: Curvature | None
    ) -> None:
        self._loss, self._curvature = loss, curvature
        self._layout, self._test_layout = in_mode(layout, training=True), in_mode(layout, training=False)
        self._part = Trainables(layout, where)
        if not self._part.indices:
            raise ValueError(
                "The model has no trainable parameters: they are all frozen, or it holds no floating arrays."
            )
        self._given = optax.with_extra_args_support(optimizer)
        if curvature is not None:
            self._given = optax.chain(self._given, curvature._rates())

    def start(self, arrays: Sequence[Any]) -> list[Any]:
        """The rest of the first carry, after the model's arrays."""
        dtypes = [arrays[index].dtype for index in self._part.indices]
        self._optimizer = self._given
        if any(dtype.itemsize < 4 for dtype in dtypes):
            self._optimizer = optax.chain(self._given, carrying_rounding(dtypes, self._part))
        state = self._optimizer.init(self._part.tree(self._widened(arrays)))
        leaves, self.state_treedef = jax.tree.flatten(state)
        # An explicit dtype drops weak typing, which would force a second compilation.
        return [jnp.asarray(leaf, jnp.asarray(leaf).dtype) for leaf in leaves] + [jnp.zeros((), jnp.int32)]

    def __call__(self, carry: list[Any], *batch: Any) -> tuple[list[Any], jax.Array]:
        part, count = self._part, len(self._layout.slots)
        arrays, state, fault = carry[:count], carry[count:-1], carry[-1]

        def objective(values: list[Any]) -> tuple[Any, dict[int, Any]]:
            with private_copy(self._layout, self._with(arrays, values)) as model:
                tree = model.build()
                before = None if self._layout.is_module else flatten(tree)
                loss = value_of(self._loss(tree, *batch))
            if not (hasattr(loss, "shape") or isinstance(loss, float)) or jnp.shape(loss) != ():
                found = f"shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
                raise TypeError(f"The loss must return one number, but it returned {found}. Take its mean.")
            return loss, written(model) | ({} if before is None else _mutated(before, flatten(tree)))

        values = self._widened(arrays)
        (loss, writes), gradients = jax.value_and_grad(objective, has_aux=True)(values)
        # JAX's gradient of a complex parameter is the conjugate of the uphill direction.
        uphill = part.tree([gradient.conj() for gradient in gradients])
        extra = {"value": loss, "grad": uphill, "value_fn": lambda tree: objective(part.values(tree))[0]}
        if self._curvature is not None:
            estimate = functools.partial(self._curvature._estimate, unflatten(self._test_layout, arrays), batch)
            extra["diagonal_fn"] = lambda key: part.tree(estimate(part.indices, key))
        updates, new_state = self._optimizer.update(
            uphill, self.state_treedef.unflatten(state), part.tree(values), **extra
        )
        steps = part.values(updates)
        free = self._with(arrays, list(map(operator.add, values, steps)))
        stepped = self._constrain(substituted(free, list(writes), list(writes.values())))
        # The steps are tested, not their results, since a parameter may be infinite on purpose, as a mask is.
        tested = [step if stepped[i] is free[i] else stepped[i] + 0 * step for i, step in zip(part.indices, steps)]

        new_fault = jnp.where(jnp.isfinite(loss), 2 * ~_all_finite(tested), 1)
        fault = jnp.where(fault == 0, new_fault, fault).astype(jnp.int32)
        arrays = [old if new is old else jax.lax.select(fault == 0, new, old) for new, old in zip(stepped, arrays)]
        state = [jnp.asarray(new, old.dtype) for new, old in zip(jax.tree.leaves(new_state), state, strict=True)]
        return [*arrays, *state, fault], jnp.where(fault == 0, loss, jnp.nan)

    def _widened(self, arrays: Sequence[Any]) -> list[Any]:
        """The trainable arrays in at least float32: in half precision, Adam's epsilon is zero."""
        return [widened(arrays[i]) for i in self._part.indices]

    def _with(self, arrays: Sequence[Any], values: list[Any]) -> list[Any]:
        indices = self._part.indices
        return substituted(arrays, indices, [value.astype(arrays[i].dtype) for i, value in zip(indices, values)])

    def _constrain(self, arrays: list[Any]) -> list[Any]:
        writes = constraint_writes(self._layout, arrays, set(self._part.indices))
        return substituted(arrays, list(writes), list(writes.values()))


def _mutated(before: Flat, after: Flat) -> dict[int, Any]:
    """What the loss changed in a mutable tree, as Flax NNX does with its statistics and random counters."""
    if before.layout.paths != after.layout.paths:
        raise ValueError("The loss added, removed or untied arrays of the model, which a training step cannot keep.")
    pairs = enumerate(zip(before.arrays, after.arrays))
    return {index: new.astype(old.dtype) for index, (old, new) in pairs if new is not old}


def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    """Zero times an array sums to NaN unless it is finite. Arrays of one shape share that sum, the costly part."""
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for array in arrays:
        by_shape[array.shape] = by_shape[array.shape] + 0 * array if array.shape in by_shape else 0 * array
    return jnp.isfinite(sum(zeros.sum() for zeros in by_shape.values()))
