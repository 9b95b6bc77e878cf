"""Calling a user's loss: giving it the `key` and `step` that it asks for, and checking what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sennit.core.arrays import is_array, is_key, widened
from sennit.core.param import value_of
from sennit.core.types import PyTree

Loss = Callable[..., Any]
"""`loss(model, *batch)`, which returns a scalar or `(scalar, metrics)`, and may take a keyword-only `key` or `step`."""

_ON_REQUEST = ("key", "step")


class StepOutput(NamedTuple):
    """What a step reports. For several steps, each array has an entry for each.

    Attributes:
        loss: The loss before the step; NaN once there is a fault.
        metrics: The scalars that the loss returned beside it.
    """

    loss: jax.Array
    metrics: dict[str, jax.Array]


class CheckedLoss:
    """A user's loss, as a function that always takes a key and a step, and always gives a `StepOutput`."""

    def __init__(self, loss: Loss) -> None:
        if not callable(loss):
            raise TypeError(f"The loss must be a function of the model and a batch, not {loss!r}.")
        self._loss = loss
        required = [parameter for parameter in _parameters(loss) if parameter.default is parameter.empty]
        self._requests = [p.name for p in required if p.kind is p.KEYWORD_ONLY and p.name in _ON_REQUEST]
        self._positional = [p.name for p in required if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.takes_key = "key" in self._requests

    def __call__(self, model: PyTree, batch: Sequence[PyTree], key: jax.Array | None, step: jax.Array) -> StepOutput:
        for name in self._positional[1 + len(batch) :]:
            if name in _ON_REQUEST:
                raise TypeError(f"To be given `{name}`, a loss must take it by name alone: loss(model, x, *, {name}).")
        if len(self._positional) > 1 + len(batch):
            raise TypeError(
                f"The loss takes ({', '.join(self._positional)}), but a batch gave it {len(batch)} after the model. "
                "Data must yield whole batches: write [(x, y)] for one, or sn.DataLoader((x, y), batch_size=...)."
            )
        offered = {"key": key, "step": step}
        result = self._loss(model, *batch, **{name: offered[name] for name in self._requests})
        if not (isinstance(result, tuple) and len(result) == 2):
            return StepOutput(_checked_loss(result), {})
        loss, metrics = result
        return StepOutput(_checked_loss(loss), _checked_metrics(metrics))


def typed_key(key: jax.Array) -> jax.Array:
    """A key from `jax.random.key` or `jax.random.PRNGKey`, as the former."""
    if not is_array(key):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    return key if is_key(key) else jax.random.wrap_key_data(key)


def _parameters(loss: Loss) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(loss).parameters.values())
    except ValueError:  # Some functions that are written in C have no signature.
        return []


def _checked_loss(loss: Any) -> jax.Array:
    loss = value_of(loss)
    if not (is_array(loss) or isinstance(loss, float)):
        raise TypeError(f"The loss must return one number, or (number, metrics), but it returned {_describe(loss)}.")
    if jnp.shape(loss) != ():
        raise TypeError(f"The loss must return one number, but it returned {_describe(loss)}. Take its mean.")
    return jnp.asarray(loss)


def _checked_metrics(metrics: Any) -> dict[str, jax.Array]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"Beside its value, a loss may return a dict of scalars by name, but it returned {_describe(metrics)}. "
            "Write `return loss, {'name': value}`. A model's new State need not be returned."
        )
    checked = {}
    for name, value in metrics.items():
        value = value_of(value)
        if not (is_array(value) or isinstance(value, int | float)) or jnp.shape(value) != ():
            raise TypeError(f"The metric {name!r} must be one number, but it is {_describe(value)}.")
        value = jnp.asarray(value)
        checked[name] = value if jnp.issubdtype(value.dtype, jnp.integer) else widened(value)
    return checked


def _describe(value: Any) -> str:
    return f"shape {value.shape}" if is_array(value) else f"a {type(value).__name__}"
