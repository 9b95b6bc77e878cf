"""The figures that judge a model on held-out samples."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sennit.training.batches import in_blocks
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.pipeline import Pipeline

_MOST_ROWS_AT_ONCE = 512
_MOST_VALUES_AT_ONCE = 1 << 22


class Measures(NamedTuple):
    """Every array has a first axis over the samples."""

    variance: jax.Array
    """The prepared sample's squared distance from the training mean."""
    errors: dict[str, jax.Array]
    """The squared error of each reconstruction, under the name of its figure."""
    active: jax.Array
    """For each unit, the share of its code entries that are not zero."""


def measures(
    samples: jax.Array, codes: jax.Array, reconstructions: Mapping[str, jax.Array], weights: ArrayLike | None
) -> Measures:
    """The measures of prepared samples and their codes. `weights` broadcast against the samples."""

    def squared_norms(values: jax.Array) -> jax.Array:
        if weights is not None:
            values = values * jnp.broadcast_to(weights, values.shape)
        return jnp.square(values).reshape(len(values), -1).sum(1)

    errors = {name: squared_norms(values - samples) for name, values in reconstructions.items()}
    is_active = (codes != 0).reshape(len(codes), -1, codes.shape[-1])
    return Measures(squared_norms(samples), errors, is_active.mean(1))


def evaluate(
    measure: Callable[..., Measures], pipeline: Pipeline, dataset: Dataset, code_size: int
) -> dict[str, float]:
    """The share of the held-out variance that each reconstruction explains, and how many units are active and dead.

    `measure` takes the pipeline, which cells are known, a batch of samples and any targets.
    """
    sides = [side.held_out for side in dataset.sides]
    # Whitening mixes a filled cell into all the others.
    with_gaps = [] if dataset.with_gaps is None or pipeline.preprocess.whiten else [dataset.with_gaps]
    sides += with_gaps
    count, ends = len(sides[0]), np.cumsum([side.shape[1] for side in sides])

    @jax.jit
    def compiled(pipeline: Pipeline, block: jax.Array) -> Measures:
        batch = jnp.split(block, ends[:-1], axis=1)
        known = ~jnp.isnan(batch.pop()) if with_gaps else None
        return measure(pipeline, known, *batch)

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
