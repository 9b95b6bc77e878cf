"""Training models one after another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import optax

from sennit.core.types import PyTree
from sennit.training.checkpoints import Checkpoint
from sennit.training.loop import train


def train_stack(
    models: Sequence[PyTree], data: Iterable[PyTree], optimizer: optax.GradientTransformation, **options: Any
) -> list[PyTree]:
    """Train models one after another, each on the codes of those before it.

    Args:
        models: From the bottom up. Each has `.loss(x)` and `.encode(x)`. An entry without a `.loss`, such as a
            pooling layer, is not trained but is applied to the codes.
        data: Batches that can be read again for each model, such as a list or a `DataLoader`.
        optimizer: An Optax optimiser, which starts afresh for each model.
        **options: Passed to `train`, such as `epochs`.

    Returns:
        The trained models, in the same order.

    Example:
        >>> models = [sn.unsup.AutoEncoder(sn.Dense(4, 3)), sn.unsup.AutoEncoder(sn.Dense(3, 2))]
        >>> lower, upper = train_stack(models, [jnp.eye(4)], optax.sgd(0.1))
        >>> upper.encode(lower.encode(jnp.eye(4))).shape
        (4, 2)
    """
    if isinstance(data, Iterator):
        raise ValueError(
            "Each model reads the data again, which an iterator does not allow. Pass a list or a DataLoader."
        )
    models = list(models)
    if sum(hasattr(model, "loss") for model in models) > 1:
        _require_no_checkpoint(options.get("callbacks", ()))

    stack: list[PyTree] = []
    for model in models:
        if hasattr(model, "loss"):
            model = train(_loss_above(tuple(stack)), model, data, optimizer, **options).model
        stack.append(model)
    return stack


def _loss_above(lower_models: Sequence[PyTree]) -> Callable[[PyTree, PyTree], jax.Array]:
    def loss(model: PyTree, x: PyTree) -> jax.Array:
        for lower in lower_models:
            x = lower.encode(x) if hasattr(lower, "encode") else lower(x)
        return model.loss(x)

    return loss


def _require_no_checkpoint(callbacks: Callable[..., object] | Sequence[object]) -> None:
    listed = [callbacks] if callable(callbacks) else callbacks
    if any(isinstance(callback, Checkpoint) for callback in listed):
        raise ValueError(
            "train_stack: a Checkpoint holds one run, so each model would resume as the one before it. "
            "Call sn.train for each model, with a file of its own."
        )
