"""What one training step takes and gives."""

import enum
from typing import NamedTuple

import jax
import optax


class Fault(enum.IntEnum):
    """Why training has stopped."""

    NONE = 0
    LOSS_NOT_FINITE = 1
    UPDATE_NOT_FINITE = 2


class TrainState(NamedTuple):
    """All that changes from one step to the next. The engines carry whatever fields it has.

    Attributes:
        arrays: The model's arrays, by slot.
        optimizer: The optimiser's state.
        key: The data of the key from which each step's own key is made; None if the loss takes none.
        step: The number of steps taken.
        fault: A `Fault`. Once it is set, `arrays` and `step` no longer change.
    """

    arrays: list[jax.Array]
    optimizer: optax.OptState
    key: jax.Array | None
    step: jax.Array
    fault: jax.Array


class StepOutput(NamedTuple):
    """What a step reports. For several steps, each array has an entry for each.

    Attributes:
        loss: The loss before the step; NaN once there is a fault.
        metrics: The scalars that the loss returned beside it.
    """

    loss: jax.Array
    metrics: dict[str, jax.Array]
