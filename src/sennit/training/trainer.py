"""`Trainer`: a model, an optimiser's state and a compiled step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from sennit.core.arrays import signature
from sennit.core.paths import Where
from sennit.core.traversal import flatten, unflatten
from sennit.devices.placement import find_devices
from sennit.training.curvature import Curvature
from sennit.training.engines import Engine, MeshEngine, SplitEngine
from sennit.training.step import FAULTS, Step

Devices = jax.sharding.Mesh | Sequence[Any] | None


class NonFiniteError(FloatingPointError):
    """Training met NaN or infinity at `.step`, counted from 1. `.model` is the model from before that step."""

    def __init__(self, message: str, step: int = 0, model: Any = None) -> None:
        super().__init__(message)
        self.step, self.model = step, model


class Trainer:
    """Trains `model` to lower `loss(model, *batch)` with any Optax optimiser.

    The model may be any pytree, on one device or several. It trains in training mode, and the model that you
    pass in stays valid. Updates to half-precision parameters are computed and accumulated in float32.

    Args:
        where: Train only these paths.
        devices: A mesh or a list of devices to split each batch over. Across processes, each passes its own
            part of the batch.
        shard: Also split parameters and optimiser state over `devices`.
        curvature: Give each parameter its own rate; see `Curvature`.

    >>> trainer = sn.Trainer(lambda m, x: sn.losses.mse(m(x), x), sn.Dense(3, 3), optax.sgd(0.1))
    >>> first, second = trainer.step(jnp.ones((4, 3))), trainer.step(jnp.ones((4, 3)))
    >>> bool(second < first), trainer.steps
    (True, 2)
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        model: Any,
        optimizer: optax.GradientTransformation,
        *,
        where: Where = None,
        devices: Devices = None,
        shard: bool = False,
        curvature: Curvature | None = None,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"Expected an Optax optimiser such as optax.adam(1e-3), got {optimizer!r}.")
        flat = flatten(model)
        self._layout = flat.layout
        self._step = Step(loss, flat.layout, optimizer, where, curvature)
        self._engine = _engine(self._step, flat.device_arrays(), devices, shard)
        self._steps = 0
        self._unchecked: jax.Array | None = None
        self._is_inspected = False
        self._fault = 0
        self._model: tuple[int, Any] | None = None

    def step(self, *batch: Any) -> jax.Array:
        """Take one step and return the loss from before it.

        A loss or update that is not finite raises `NonFiniteError` and ends training. On a GPU, and for a large
        model, the step does not wait for its result, so the error comes from the next use of the trainer.
        """
        if self._fault or not self._is_inspected:
            self._prepare(batch)
        engine = self._engine
        engine.carry, loss = engine.one(engine.carry, *engine.place(batch))
        if engine.waits:
            self._check(loss)
        else:
            self._settle()
            self._unchecked = loss
        return loss

    @property
    def model(self) -> Any:
        """A copy of the current model, in the mode it was given. After a `NonFiniteError`, the last good one."""
        self._settle()
        if self._model is None or self._model[0] != self._steps:
            self._model = self._steps, unflatten(self._layout, self._engine.read(len(self._layout.slots)))
        return self._model[1]

    @property
    def optimizer_state(self) -> Any:
        """A copy of the optimiser's current state."""
        self._settle()
        return self._step.state_treedef.unflatten(self._engine.read()[len(self._layout.slots) : -1])

    @property
    def steps(self) -> int:
        """The number of steps completed."""
        self._settle()
        return self._steps

    def restore(self, model: Any, optimizer_state: Any, steps: int) -> None:
        """Continue from an earlier `model`, `optimizer_state` and `steps` of this trainer or its like."""
        flat = flatten(model)
        arrays = [*flat.arrays, *jax.tree.leaves(optimizer_state), np.zeros((), np.int32)]
        if (flat.layout.paths, flat.layout.slots) != (self._layout.paths, self._layout.slots):
            raise ValueError("The model to restore does not have the trainer's parameters, frozen and sparse alike.")
        if len(arrays) != len(self._engine.specs):
            raise ValueError("The optimiser state to restore comes from a different optimiser.")
        for index, (array, spec) in enumerate(zip(arrays, self._engine.specs)):
            if signature(array) != signature(spec):
                name = self._layout.paths[index] if index < len(flat.cells) else "The optimiser state"
                raise ValueError(f"{name} is {signature(spec)} in the trainer, but {signature(array)} to restore.")
        self._engine.write(arrays)
        self._steps, self._fault, self._unchecked, self._model = steps, 0, None, None

    def _prepare(self, batch: Any) -> None:
        if self._fault:
            raise self._error()
        if self._engine.moves_away(self._engine.place(batch)):
            carry = self._engine.read()
            self._engine = SplitEngine(self._step, carry[: len(self._layout.slots)])
            self._engine.write(carry)
        self._is_inspected = True

    def _can_loop(self, batch: Any) -> bool:
        batch = self._read(batch)
        self._prepare(batch)
        return self._engine.can_loop(batch)

    def _read(self, batch: Any) -> Any:
        """A batch from a `Feed`, of which each process reads only its own rows."""
        return self._engine.place(batch, unread=True)

    def _run(self, stack: Any, count: int) -> np.ndarray:
        """Take `count` steps in one call, on the first batches of `stack`, and return their losses."""
        self._settle()
        engine = self._engine
        engine.carry, losses = engine.many(engine.carry, engine.place(stack, stacked=True), count)
        losses = np.asarray(losses)[:count].copy()
        good = int(np.isfinite(losses).sum())
        self._steps += good
        if good < count:
            self._fail()
        return losses

    def _settle(self) -> None:
        if self._unchecked is not None:
            loss, self._unchecked = self._unchecked, None
            self._check(loss)

    def _check(self, loss: jax.Array) -> None:
        if not math.isfinite(np.asarray(loss)):
            self._fail()
        self._steps += 1

    def _fail(self) -> None:
        self._fault = int(self._engine.read()[-1])
        raise self._error()

    def _error(self) -> NonFiniteError:
        message = (
            f"{FAULTS[self._fault]} at step {self._steps + 1}, so training has stopped. Look for NaN in the data, "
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
