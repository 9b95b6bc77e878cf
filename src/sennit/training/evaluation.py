"""The mean of a loss over batches, in test mode."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from sennit.core.arrays import committed_device
from sennit.core.layout import Layout
from sennit.core.stateful import in_mode, private_copy
from sennit.core.traversal import flatten
from sennit.core.types import PyTree
from sennit.devices.processes import from_all
from sennit.devices.staging import staged
from sennit.training.batches import Batch, as_batch, as_input
from sennit.training.loss import CheckedLoss, Loss, StepOutput, typed_key


class Evaluation(NamedTuple):
    """What `evaluate` gives for a loss that returns metrics. `float` of it is the loss.

    Attributes:
        loss: The mean loss.
        metrics: The mean of each metric.
    """

    loss: float
    metrics: dict[str, float]

    def __float__(self) -> float:
        return self.loss


def evaluate(
    loss: Loss, model: PyTree, data: Iterable[PyTree], *, key: jax.Array | None = None, step: int = 0
) -> float | Evaluation:
    """The mean of a loss over batches, with the model in test mode: Σ nᵢ lossᵢ / Σ nᵢ.

    nᵢ is the length of the first array of batch i, so a short last batch counts for what it holds. In a dict, whose
    order means nothing, it is the length that differs from batch to batch.

    Args:
        loss: As for `Trainer`. It and its metrics should be means over the batch.
        model: Any model. Nothing in it changes.
        data: Batches, each an array or a tuple, as for `train`.
        key: For a loss that takes one: each batch gets a key made from this. By default it is always the same, so
            that two results can be compared.
        step: What a loss that takes `step` is given.

    Returns:
        The mean loss; or, if the loss returns metrics, an `Evaluation` of `(loss, metrics)`.

    Example:
        >>> data = sn.DataLoader(jnp.array([1.0, 1.0, 4.0]), batch_size=2)
        >>> sn.evaluate(lambda m, x: (m["w"] * x).mean(), {"w": jnp.ones(())}, data)
        2.0
    """
    result, _ = Evaluator(CheckedLoss(loss), flatten(model).layout)(model, data, key, step)
    return result if result.metrics else result.loss


class Evaluator:
    """`evaluate` for models of one layout, compiled once for each shape of batch."""

    def __init__(self, loss: CheckedLoss, layout: Layout) -> None:
        test_layout = in_mode(layout, training=False)

        def of_batch(arrays: list[jax.Array], batch: Batch, key: jax.Array, number: int, step: jax.Array) -> StepOutput:
            with private_copy(test_layout, arrays) as model:  # What the model writes is thrown away.
                return loss(model.build(), batch, jax.random.fold_in(key, number) if loss.takes_key else None, step)

        self._staged = staged(of_batch)
        self._sharded = jax.jit(of_batch)

    def __call__(
        self, model: PyTree, data: Iterable[PyTree], key: jax.Array | None, step: int
    ) -> tuple[Evaluation, int]:
        """The means, and the number of samples."""
        arrays = flatten(model).device_arrays()
        is_sharded = any(len(array.devices()) > 1 for array in arrays)
        key = jax.random.key(0) if key is None else typed_key(key)
        outputs, lengths = [], []
        for number, item in enumerate(data):
            batch = jax.tree.map(as_input, as_batch(item))
            lengths.append(_lengths(batch))
            if is_sharded:
                batch = jax.tree.map(lambda leaf: np.asarray(leaf) if committed_device(leaf) else leaf, batch)
            compiled = self._sharded if is_sharded else self._staged
            outputs.append(jax.device_get(compiled(arrays, batch, key, number, np.int32(step))))
        sizes = _sizes(lengths)
        if not sum(sizes):
            raise ValueError("The data to evaluate on yielded no samples.")

        def mean(*values: np.ndarray) -> float:
            weighted = [float(value) * size for value, size in zip(values, sizes) if size]
            return sum(weighted) / sum(sizes)

        return Evaluation(*jax.tree.map(mean, *outputs)), sum(sizes)


def mean_over_processes(own: Evaluation, count: int) -> Evaluation:
    """Each process may hold other samples, and all must agree on when to stop."""
    table = from_all(np.array([count, own.loss, *own.metrics.values()], np.float32))
    loss, *metrics = np.average(table[:, 1:], axis=0, weights=table[:, 0]).tolist()
    return Evaluation(loss, dict(zip(own.metrics, metrics)))


def _lengths(batch: Batch) -> list[int]:
    """The lengths of the arrays in the first argument that has any."""
    for argument in batch:
        if lengths := [np.shape(leaf)[0] for leaf in jax.tree.leaves(argument) if np.ndim(leaf)]:
            return lengths
    return [1]


def _sizes(lengths: list[list[int]]) -> list[int]:
    """The number of samples in each batch, from the lengths of its arrays."""
    if all(len(set(of_batch)) == 1 for of_batch in lengths):
        return [of_batch[0] for of_batch in lengths]
    varying = {of_array for of_array in zip(*lengths) if len(set(of_array)) > 1}
    if len(varying) > 1:
        raise ValueError(
            f"The batches hold arrays of lengths {lengths[0]}, then {lengths[-1]}, so it is unclear how many samples "
            "each has. Make each batch a tuple whose first array has one row for each sample."
        )
    return list(varying.pop()) if varying else [max(of_batch) for of_batch in lengths]
