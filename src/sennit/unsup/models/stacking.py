"""Training layers one after another."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import optax

from sennit.training.loop import train


def train_stack(
    models: Sequence[Any], data: Iterable[Any], optimizer: optax.GradientTransformation, **options: Any
) -> list[Any]:
    """Train models one after another, each on the codes of those before it. `options` go to `train`.

    An entry without a `.loss`, such as a pooling layer, is not trained but is applied to the codes.
    """
    trained: list[Any] = []

    def loss(model: Any, x: Any) -> jax.Array:
        for below in trained:
            x = getattr(below, "encode", below)(x)
        return model.loss(x)

    if isinstance(data, Iterator):
        raise ValueError(
            "Each model reads the data again, which an iterator does not allow. Pass a list or a DataLoader."
        )
    for model in models:
        trained.append(train(loss, model, data, optimizer, **options).model if hasattr(model, "loss") else model)
    return trained
