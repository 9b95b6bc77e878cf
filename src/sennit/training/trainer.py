"""`Trainer`: a model, an optimiser's state and a compiled step."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.arrays import signature
from sennit.core.paths import Where
from sennit.core.stateful import with_distinct_streams
from sennit.core.traversal import flatten, unflatten
from sennit.core.types import Model, PyTree
from sennit.devices.placement import Device, find_devices
from sennit.training.batches import Batch, as_input
from sennit.training.curvature import Curvature
from sennit.training.engines import Engine, MeshEngine, SplitEngine
from sennit.training.loss import Loss, typed_key
from sennit.training.state import Fault, StepOutput
from sennit.training.step import Step

Devices = jax.sharding.Mesh | Sequence[Device] | None

_WHAT_WENT_WRONG = {
    Fault.LOSS_NOT_FINITE: "The loss is not finite",
    Fault.UPDATE_NOT_FINITE: "The loss is finite, but its gradient or the update is not,",
}


class NonFiniteError(FloatingPointError):
    """Training met NaN or infinity.

    Args:
        message: What was not finite.
        step: The step at which it happened, counted from 1.
        model: The model from before that step.
    """

    def __init__(self, message: str, step: int = 0, model: PyTree = None) -> None:
        super().__init__(message)
        self.step = step
        self.model = model


class Trainer(Generic[Model]):
    """Trains a model one step at a time.

    It trains in training mode, and the model that you pass in stays valid. Updates to half-precision parameters are
    computed and accumulated in float32.

    Args:
        loss: `loss(model, *batch)`, which returns one number, or that and a dict of scalar metrics. If it has a
            required keyword-only argument `key`, it gets a new random key at each step; if `step`, the number of the
            step, from 0.
        model: Any model, on one device or several.
        optimizer: Any Optax optimiser.
        where: Train only these paths.
        devices: A mesh or a list of devices to split each batch over. Across processes, each passes its own
            part of the batch.
        shard: Also split parameters and optimiser state over `devices`.
        curvature: Give each parameter its own rate; see `Curvature`.
        key: What the loss's keys are made from. By default it comes from `sn.seed`'s stream.

    Example:
        >>> trainer = sn.Trainer(lambda m, x: sn.losses.mse(m(x), x), sn.Dense(3, 3), optax.sgd(0.1))
        >>> first, second = trainer.step(jnp.ones((4, 3))), trainer.step(jnp.ones((4, 3)))
        >>> bool(second < first), trainer.steps
        (True, 2)
    """

    def __init__(
        self,
        loss: Loss,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        where: Where = None,
        devices: Devices = None,
        shard: bool = False,
        curvature: Curvature | None = None,
        key: jax.Array | None = None,
    ) -> None:
        flat = flatten(model)
        self._layout = flat.layout
        self._step = Step(loss, flat, optimizer, where, curvature, key)
        self._engine = _engine(self._step, with_distinct_streams(flat.layout, flat.device_arrays()), devices, shard)
        self._is_engine_chosen = False
        self._steps = 0
        self._fault = Fault.NONE
        self._latest: StepOutput | None = None
        self._unchecked: jax.Array | None = None
        self._model_at_step: tuple[int, Model] | None = None

    def step(self, *batch: PyTree) -> jax.Array:
        """Take one step.

        Args:
            *batch: The loss's arguments after the model. A NumPy array may be refilled as soon as this returns.

        Returns:
            The loss from before the step. Its metrics are in `metrics`.

        Raises:
            NonFiniteError: If the loss or the update is not finite, unless the optimiser skips such steps, as
                `optax.apply_if_finite` does. On a GPU, and for a model that is large or has many arrays, the step does
                not wait for its result, so the error comes from the next use of the trainer.
        """
        if self._fault or not self._is_engine_chosen:
            self._prepare(batch)
        engine = self._engine
        engine.carry, output = engine.one(engine.carry, *engine.place(batch))
        self._latest = output
        if engine.waits:
            self._check(output.loss)
        else:
            self._settle()
            self._unchecked = output.loss
        return output.loss

    @property
    def model(self) -> Model:
        """A copy of the current model, in the mode it was given. After a `NonFiniteError`, the last good one."""
        self._settle()
        if self._model_at_step is None or self._model_at_step[0] != self._steps:
            self._model_at_step = self._steps, unflatten(self._layout, self._engine.read(lambda state: state.arrays))
        return self._model_at_step[1]

    @property
    def metrics(self) -> dict[str, jax.Array]:
        """The metrics that the loss returned at the latest step."""
        return {} if self._latest is None else dict(self._latest.metrics)

    @property
    def optimizer_state(self) -> Any:
        """A copy of the optimiser's current state. After a `NonFiniteError` it is spoilt, and comes with a warning."""
        self._settle()
        if self._fault:
            warnings.warn(
                "The optimiser's state has taken in the step that was not finite. To go on, restore an earlier state, "
                "or make a new Trainer from the last good model. optax.apply_if_finite skips such steps.",
                stacklevel=2,
            )
        return self._engine.read(lambda state: state.optimizer)

    @property
    def steps(self) -> int:
        """The number of steps completed."""
        self._settle()
        return self._steps

    @property
    def key(self) -> jax.Array | None:
        """The key that is folded with each step's number to give the loss its key; None if the loss takes none."""
        data = self._engine.read(lambda state: state.key)
        return None if data is None else self._step.key_from(jnp.asarray(np.asarray(data)))

    def model_from(self, choose: Callable[[Any, Any], PyTree]) -> Model:
        """The current model with other parameters that the optimiser keeps, such as an average.

        Args:
            choose: `choose(optimizer_state, params)` returns a tree like `params`, which is the model as the optimiser
                sees it. `optax.contrib.schedule_free_eval_params` is such a function.

        Returns:
            The model with those parameters, and its own `State` and frozen parts.
        """
        step, arrays = self._step, flatten(self.model).arrays
        chosen = choose(step.optimizer.own_state(self.optimizer_state), step.trained.tree(step.values(arrays)))
        return unflatten(self._layout, step.with_values(arrays, step.trained.values(chosen)))

    def restore(self, model: Model, optimizer_state: Any, steps: int, key: jax.Array | None = None) -> None:
        """Continue from an earlier point of this trainer or its like.

        Args:
            model: What `model` was then.
            optimizer_state: What `optimizer_state` was then.
            steps: What `steps` was then.
            key: What `key` was then. By default this trainer keeps its own.
        """
        flat, specs = flatten(model), self._engine.specs
        if (flat.layout.paths, flat.layout.slots) != (self._layout.paths, self._layout.slots):
            raise ValueError("The model to restore does not have the trainer's parameters, frozen and sparse alike.")
        leaves, expected = jax.tree.leaves(optimizer_state), jax.tree.leaves(specs.optimizer)
        if len(leaves) != len(expected):
            raise ValueError("The optimiser state to restore comes from a different optimiser.")
        names = [*self._layout.paths, *["The optimiser state"] * len(leaves)]
        for name, array, spec in zip(names, [*flat.arrays, *leaves], [*specs.arrays, *expected]):
            if signature(array) != signature(spec):
                raise ValueError(f"{name} is {signature(spec)} in the trainer, but {signature(array)} to restore.")
        kept = self._engine.read(lambda state: state._replace(arrays=[], optimizer=()))
        if key is not None and kept.key is not None:
            kept = kept._replace(key=jax.random.key_data(typed_key(key)))
        arrays = with_distinct_streams(self._layout, flat.arrays)
        state = kept._replace(arrays=arrays, optimizer=leaves, step=jnp.int32(steps), fault=jnp.int32(Fault.NONE))
        self._engine.write(jax.tree.map(as_input, state))
        self._steps = steps
        self._fault = Fault.NONE
        self._latest = self._unchecked = self._model_at_step = None

    def _prepare(self, batch: Batch) -> None:
        """Only a trace of the loss shows whether it moves arrays to another device."""
        if self._fault:
            raise self._error()
        if self._engine.needs_several_devices(self._engine.place(batch)):
            state = self._engine.read(lambda state: state)
            self._engine = SplitEngine(self._step, state.arrays)
            self._engine.write(state)
        if not self._is_engine_chosen:
            self._engine.reserve_workspace(self._engine.place(batch))
        self._is_engine_chosen = True

    def _can_loop(self, batch: Batch) -> bool:
        self._prepare(batch)
        return self._engine.can_loop(self._engine.place(batch))

    def _run(self, stack: Batch, count: int) -> StepOutput:
        """Take `count` steps in one call, on the first batches of `stack`."""
        self._settle()
        engine = self._engine
        engine.carry, outputs = engine.many(engine.carry, engine.place(stack, stacked=True), count)
        outputs = jax.tree.map(lambda column: np.asarray(column)[:count].copy(), outputs)
        if not np.isfinite(outputs.loss).all():
            self._raise_any_fault()
        self._steps += count
        self._latest = jax.tree.map(lambda column: column[-1], outputs)
        return outputs

    def _settle(self) -> None:
        """Check the step that was not waited for."""
        if self._unchecked is not None:
            loss, self._unchecked = self._unchecked, None
            self._check(loss)

    def _check(self, loss: jax.Array) -> None:
        if not math.isfinite(np.asarray(loss)):
            self._raise_any_fault()
        self._steps += 1

    def _raise_any_fault(self) -> None:
        """A loss that is not finite is no fault if the optimiser has skipped its step."""
        fault, steps = self._engine.read(lambda state: (state.fault, state.step))
        self._fault = Fault(int(fault))
        if self._fault:
            self._steps = int(steps)
            raise self._error()

    def _error(self) -> NonFiniteError:
        what = _WHAT_WENT_WRONG[self._fault]
        if self._step.optimizer.skips_bad_steps(self._engine.specs.optimizer):
            what = "The optimiser let through an update that is not finite"
        message = (
            f"{what} at step {self._steps + 1}, so training has stopped. Look for NaN in the data, "
            "or lower the learning rate. The last good model is this error's .model."
        )
        return NonFiniteError(message, self._steps + 1, self.model)


def _engine(step: Step, arrays: list[jax.Array], devices: Devices, shard: bool) -> Engine:
    if devices is not None:
        return MeshEngine(step, arrays, find_devices(devices), shard)
    if shard:
        raise ValueError("shard=True needs devices= to shard over.")
    places = {frozenset(array.devices()) for array in arrays}
    is_split = len(places) > 1 and all(len(place) == 1 for place in places)
    return SplitEngine(step, arrays) if is_split else Engine(step, arrays)
