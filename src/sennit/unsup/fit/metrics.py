"""The figures that judge a model on held-out samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sennit.training.batches import in_blocks
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.preprocessor import Preprocessor

_MOST_ROWS_AT_ONCE = 512
_MOST_VALUES_AT_ONCE = 1 << 22
# Fewer held-out rows are measured from the training mean, since their own would lie too near them.
_ROWS_FOR_A_MEAN = 30

GAIN = "gain"
"""The variance explained about the training mean, which says whether anything was learned. It is not reported."""


class Outcome(NamedTuple):
    """What a model makes of a batch of prepared samples."""

    codes: jax.Array
    outputs: dict[str, jax.Array]
    """Each reconstruction, under the name of its figure."""
    weights: ArrayLike | None = None
    """How much each entry of a sample counts."""


class _Sums(NamedTuple):
    """For each sample. `offsets` and `weights` are for each of its entries too."""

    offsets: jax.Array
    weights: jax.Array
    variance: jax.Array
    errors: dict[str, jax.Array]
    active: jax.Array


def evaluate(
    outcome_of: Callable[[Pipeline, jax.Array], Outcome], pipeline: Pipeline, dataset: Dataset, code_size: int
) -> dict[str, float]:
    """The share of the held-out variance that each reconstruction explains, and how many units are active and dead.

    For rows that is in the data's units, or in each column's deviations, and about the held-out rows' own mean.
    """
    sides = [side.held_out for side in dataset.sides]
    # Whitening mixes a filled cell into all the others.
    with_gaps = [] if dataset.with_gaps is None or pipeline.preprocess.whiten else [dataset.with_gaps]
    sides += with_gaps
    count, ends = len(sides[0]), np.cumsum([side.shape[1] for side in sides])
    are_rows = len(dataset.sample_shape) == 1
    mean = [side.fitting.mean(0, dtype=float, keepdims=True).astype(np.float32) for side in dataset.sides]

    @jax.jit
    def compiled(pipeline: Pipeline, block: jax.Array) -> _Sums:
        batch = jnp.split(block, ends[:-1], axis=1)
        known = ~jnp.isnan(batch.pop()) if with_gaps else 1.0
        samples = prepared(pipeline, dataset, *batch)
        codes, outputs, weights = outcome_of(pipeline, samples[0])
        wanted = samples[-1]
        weights = jnp.broadcast_to(known if weights is None else weights, wanted.shape).reshape(len(wanted), -1)

        def weighted(differences: jax.Array) -> jax.Array:
            if are_rows and (whiten := pipeline.output.whiten):
                differences = jnp.matmul(differences, whiten.inverse_matrix.value, precision="highest")
            return weights * differences.reshape(weights.shape)

        offsets = weighted(wanted - prepared(pipeline, dataset, *mean)[-1] if are_rows else wanted)
        errors = {name: jnp.square(weighted(output - wanted)).sum(1) for name, output in outputs.items()}
        is_active = (codes != 0).reshape(len(codes), -1, codes.shape[-1])
        return _Sums(offsets, weights, jnp.square(offsets).sum(1), errors, is_active.mean(1))

    size = min(count, rows_at_once(max(code_size, int(ends[-1]))))
    totals = None
    for start in range(0, count, size):
        block = np.hstack([side[start : start + size] for side in sides])
        measured = in_blocks(lambda x: compiled(pipeline, x), block, size)
        sums = jax.tree.map(lambda values: values.sum(0, dtype=float), measured)
        totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
    assert totals is not None
    variance = totals.variance
    if are_rows and count >= _ROWS_FOR_A_MEAN:
        variance -= (np.square(totals.offsets) / np.maximum(totals.weights, 1)).sum()
    figures = {name: 1 - error / max(variance, 1e-30) for name, error in totals.errors.items()}
    figures[GAIN] = 1 - totals.errors["variance_explained"] / max(totals.variance, 1e-30)
    figures["active_fraction"] = totals.active.mean() / count
    figures["l0"] = figures["active_units"] = figures["active_fraction"] * code_size
    figures["dead_fraction"] = (totals.active == 0).mean()
    return {name: float(value) for name, value in figures.items()}


def prepared(pipeline: Pipeline, dataset: Dataset, x: Any, *target: Any) -> list[jax.Array]:
    """A batch of a dataset, and of its target if it has one, as the model sees them."""
    x, *target = map(_from_own_origin, (x, *target), dataset.sides, (pipeline.preprocess, pipeline.output))  # type: ignore[assignment]
    return [pipeline.prepare_centered(x.reshape(-1, *dataset.sample_shape)), *map(pipeline.output.transform, target)]


def _from_own_origin(rows: Any, side: Dataset, preprocess: Preprocessor) -> Any:
    """A model that was first trained on other data has the origin of that."""
    if side.origin == preprocess.origin:
        return rows
    return rows + np.subtract(side.origin or 0, preprocess.origin or 0).astype(np.float32)[None]


def splice_summary(figures: dict[str, float]) -> str:
    """A sentence on what a model does to its host."""
    return (
        f"With it spliced in, the host's loss goes from {figures['ce_own']:.3f} to {figures['ce_spliced']:.3f}, "
        f"and the KL is {figures['kl']:.3f}."
    )


def rows_at_once(values_per_row: int) -> int:
    """How many samples to run a model on at a time, so that their codes take little memory."""
    return max(1, min(_MOST_ROWS_AT_ONCE, _MOST_VALUES_AT_ONCE // values_per_row))
