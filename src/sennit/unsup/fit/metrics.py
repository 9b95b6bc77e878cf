"""The figures that judge a model on held-out samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sennit.training.batches import in_blocks
from sennit.unsup.fit.datasets import Matrix
from sennit.unsup.fit.pipeline import Pipeline

_MOST_ROWS_AT_ONCE = 512
_MOST_VALUES_AT_ONCE = 1 << 22


class Measures(NamedTuple):
    """Every array has a first axis over the samples."""

    variance: jax.Array
    """The squared norm of the prepared sample, which is centred on the training mean."""
    errors: dict[str, jax.Array]
    """The squared error of each reconstruction, under the name of its figure."""
    active: jax.Array
    """For each unit, the share of its code entries that are not zero."""


def measures(
    samples: jax.Array,
    codes: jax.Array,
    decoder: Callable[[jax.Array], jax.Array],
    other_reconstructions: Mapping[str, jax.Array] | None = None,
    weights: np.ndarray | None = None,
) -> Measures:
    """The measures of prepared samples and their codes. `weights` broadcast against one sample."""

    def squared_norms(values: jax.Array) -> jax.Array:
        if weights is not None:
            values = values * weights[None]
        return jnp.square(values).reshape(len(values), -1).sum(1)

    reconstructions = {"variance_explained": decoder(codes), **(other_reconstructions or {})}
    errors = {name: squared_norms(values - samples) for name, values in reconstructions.items()}
    is_active = (codes != 0).reshape(len(codes), -1, codes.shape[-1])
    return Measures(squared_norms(samples), errors, is_active.mean(1))


def evaluate(
    measure: Callable[..., Measures], pipeline: Pipeline, sides: Sequence[Matrix], code_size: int
) -> dict[str, float]:
    """The share of the variance that each reconstruction explains, and how many units are active and dead.

    `measure` takes the pipeline and a batch from each of `sides`: the samples, and then any targets.
    """
    count, ends = len(sides[0]), np.cumsum([side.shape[1] for side in sides])
    compiled = jax.jit(lambda pipeline, block: measure(pipeline, *jnp.split(block, ends[:-1], axis=1)))
    size = min(count, rows_at_once(max(code_size, int(ends[-1]))))
    totals = None
    for start in range(0, count, size):
        block = np.hstack([side[start : start + size] for side in sides])
        measured = in_blocks(lambda x: compiled(pipeline, x), block, size)
        sums = jax.tree.map(lambda values: values.sum(0, dtype=float), measured)
        totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
    assert totals is not None
    variance = max(totals.variance, 1e-30)
    figures = {name: 1 - error / variance for name, error in totals.errors.items()}
    figures["active_fraction"] = totals.active.mean() / count
    figures["active_units"] = figures["active_fraction"] * code_size
    figures["dead_fraction"] = (totals.active == 0).mean()
    return {name: float(value) for name, value in figures.items()}


def rows_at_once(values_per_row: int) -> int:
    """How many samples to run a model on at a time, so that their codes take little memory."""
    return max(1, min(_MOST_ROWS_AT_ONCE, _MOST_VALUES_AT_ONCE // values_per_row))
