"""`Trainer`: a model, an optimiser's state and a compiled step."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from sennit.cpu.threads import wait_briefly
from sennit.devices.placement import Device, find_devices
from sennit.training.batches import Batch, as_input
from sennit.training.curvature import Curvature
from sennit.training.engines import Engine, MeshEngine, SplitEngine
from sennit.training.evaluation import Evaluation, Evaluator, mean_over_processes
from sennit.training.loss import Loss, StepOutput, typed_key
from sennit.training.step import Fault, Step, TrainState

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
    computed and accumulated in float32, and complex gradients are conjugated. The step is compiled once for each shape
    of batch, and donates only its own buffers. On a CPU, it keeps up to 4 GiB for a large step's intermediate results
    from one step to the next, until `finish`.

    Args:
        loss: `loss(model, *batch)`, which returns one number, or that and a dict of scalar metrics. If it has a
            required keyword-only argument `key`, it gets a new random key at each step; if `step`, the number of the
            step, from 0. A loss with no gradient is an error, unless it writes `State` other than a random stream.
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
            NonFiniteError: If the loss, update or new weights are not finite, unless the optimiser skips the step, as
                `optax.apply_if_finite` does. On a GPU, or if the model and the optimiser's state have over 600 values,
                the step does not wait for its result, so the error comes from the next use of the trainer.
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

    def can_step_many(self, batch: Batch) -> bool:
        """Whether `step_many` suits this model and loss.

        Args:
            batch: The arguments of one `step`.

        Returns:
            False for a model on two devices, and for one that XLA would run far slower in a loop.
        """
        self._prepare(batch)
        return self._engine.can_loop(self._engine.place(batch))

    def step_many(self, stack: Batch, count: int) -> StepOutput:
        """Take several steps in one call to the device. Ask `can_step_many` first.

        Args:
            stack: The arguments of `step`, each with a new first axis along which the batches lie.
            count: How many of them to use.

        Returns:
            The `loss` and the `metrics` of each step.
        """
        self._require_no_fault()
        engine = self._engine
        engine.carry, outputs = engine.many(engine.carry, engine.place(stack, stacked=True), count)
        outputs = jax.tree.map(lambda column: np.asarray(column)[:count].copy(), outputs)
        if not np.isfinite(outputs.loss).all():
            self._raise_any_fault()
        self._steps += count
        self._latest = jax.tree.map(lambda column: column[-1], outputs)
        return outputs

    def finish(self) -> None:
        """Wait for the last step, and give back the memory kept for steps. More steps may follow."""
        self._settle()
        self._engine.release_workspace()

    def evaluate(self, data: Iterable[PyTree]) -> Evaluation:
        """`sn.evaluate` of the trainer's loss and current model, over all processes if it spans several.

        Args:
            data: Batches.

        Returns:
            The mean loss and metrics.
        """
        result, count = self._evaluator(self.model, data, None, self.steps)
        is_shared = isinstance(self._engine, MeshEngine) and self._engine.row.spans_processes
        return mean_over_processes(result, count) if is_shared else result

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
        """A copy of the optimiser's current state. After a `NonFiniteError` there is none, and this raises again."""
        self._require_no_fault()
        return self._engine.read(lambda state: state.optimizer)

    @property
    def state(self) -> dict[str, PyTree]:
        """A copy of all that the steps carry besides the model, by name, such as `optimizer` and `step`."""
        self._require_no_fault()
        return self._engine.read(_beside_the_model)

    @property
    def state_shapes(self) -> dict[str, PyTree]:
        """`state`, with a `jax.ShapeDtypeStruct` in place of each array."""
        return _beside_the_model(self._engine.specs)

    @property
    def steps(self) -> int:
        """The number of steps completed."""
        self._settle()
        return self._steps

    @property
    def key(self) -> jax.Array | None:
        """Each step's loss gets `jax.random.fold_in(key, step)`. None if the loss takes no key."""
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
        state = {"optimizer": optimizer_state, "step": jnp.int32(steps)}
        if key is not None and "key" in self.state_shapes:
            state["key"] = jax.random.key_data(typed_key(key))
        self.restore_state(model, state)

    def restore_state(self, model: Model, state: Mapping[str, PyTree]) -> None:
        """`restore`, from the whole `state`.

        Args:
            model: What `model` was then.
            state: What `state` was then, or some of its entries. The others keep their current values.
        """
        flat, specs = flatten(model), self._engine.specs
        if (flat.layout.paths, flat.layout.slots) != (self._layout.paths, self._layout.slots):
            raise ValueError("The model to restore does not have the trainer's parameters, frozen and sparse alike.")
        arrays = [_like(spec, array, path) for spec, array, path in zip(specs.arrays, flat.arrays, self._layout.paths)]
        given = {name: _like(getattr(specs, name), tree, f"The state {name!r}") for name, tree in state.items()}
        given |= {"arrays": with_distinct_streams(self._layout, arrays), "fault": jnp.int32(Fault.NONE)}
        unread: dict[str, Any] = dict.fromkeys(given)
        kept = self._engine.read(lambda current: current._replace(**unread))
        restored = kept._replace(**given)
        self._engine.write(restored)
        self._steps = int(restored.step)
        self._fault = Fault.NONE
        self._latest = self._unchecked = self._model_at_step = None

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._step.loss, self._layout)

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

    def _require_no_fault(self) -> None:
        self._settle()
        if self._fault:
            raise self._error()

    def _settle(self) -> None:
        """Check the step that was not waited for."""
        if self._unchecked is not None:
            loss, self._unchecked = self._unchecked, None
            self._check(loss)

    def _check(self, loss: Any) -> None:
        wait_briefly(loss.is_ready)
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


def _beside_the_model(state: TrainState) -> dict[str, PyTree]:
    fields = state._asdict().items()
    return {name: tree for name, tree in fields if name not in ("arrays", "fault") and tree is not None}


def _like(specs: PyTree, tree: PyTree, name: str) -> PyTree:
    """Copies of the arrays of `tree` in the structure of `specs`, whose shapes and dtypes they must have."""
    leaves, (expected, structure) = jax.tree.leaves(tree), jax.tree.flatten(specs)
    if len(leaves) != len(expected):
        raise ValueError(f"{name} has {len(expected)} arrays in the trainer, but {len(leaves)} to restore.")
    for leaf, spec in zip(leaves, expected):
        if signature(leaf) != signature(spec):
            raise ValueError(f"{name} is {signature(spec)} in the trainer, but {signature(leaf)} to restore.")
    return jax.tree.unflatten(structure, map(as_input, leaves))


def _engine(step: Step, arrays: list[jax.Array], devices: Devices, shard: bool) -> Engine:
    if devices is not None:
        return MeshEngine(step, arrays, find_devices(devices), shard)
    if shard:
        raise ValueError("shard=True needs devices= to shard over.")
    places = {frozenset(array.devices()) for array in arrays}
    is_split = len(places) > 1 and all(len(place) == 1 for place in places)
    return SplitEngine(step, arrays) if is_split else Engine(step, arrays)
