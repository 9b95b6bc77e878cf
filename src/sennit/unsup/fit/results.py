"""The files that a finished training run leaves."""

import math
from pathlib import Path

import jax
import numpy as np

from sennit.core.traversal import flatten
from sennit.devices.shards import fetched, in_rows
from sennit.files.container import write_file
from sennit.files.encoding import encode
from sennit.files.writing import replacing, write_json
from sennit.training.batches import in_blocks
from sennit.unsup.fit import plots, runs
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.metrics import prepared, rows_at_once
from sennit.unsup.fit.pipeline import Pipeline

_MOST_FILTERS = 1024
_MOST_PAIRS = 48
_MOST_WINDOWS = 9
_MOST_BARS = 100
_MOST_BAR_PAIRS = 8


def write_results(
    run: runs.RunFolder,
    pipeline: Pipeline,
    metrics: dict[str, float],
    losses: np.ndarray,
    dataset: Dataset,
    *,
    draws_model: bool,
) -> list[str]:
    """Write the model, its pictures and its figures, and so finish the run. Returns the files' names."""
    # Every process comes this far, since each may hold a part of the model.
    write_file(run.folder / runs.MODEL, *encode(flatten(pipeline)), is_writer=run.is_writer)
    shown = (_first_atoms(pipeline), *_pairs(pipeline, dataset)) if draws_model else None
    if not run.is_writer:
        return []
    if shown:
        _draw_model(run.folder, pipeline, dataset, *shown)
    with replacing(run.folder / runs.LOSS) as curve:
        plots.save_loss_curve(curve, losses)
    write_json(run.folder / runs.METRICS, metrics)
    run.finish()
    return [name for name in runs.RESULTS if (run.out / name).exists()]


def _first_atoms(pipeline: Pipeline) -> np.ndarray:
    atoms = pipeline.model.atoms
    if atoms.ndim > 2:
        return np.moveaxis(fetched(atoms), -1, 0)[:_MOST_FILTERS]
    blocks = in_rows(atoms)
    first = next(blocks)
    while len(first) < min(len(atoms), _MOST_FILTERS):
        first = np.concatenate([first, next(blocks)])
    return first[:_MOST_FILTERS]


def _draw_model(
    folder: Path,
    pipeline: Pipeline,
    dataset: Dataset,
    atoms: np.ndarray,
    originals: np.ndarray,
    reconstructions: np.ndarray,
) -> None:
    if pipeline.is_for_signals:
        with replacing(folder / runs.FILTERS) as filters, replacing(folder / runs.RECONSTRUCTIONS) as pairs:
            plots.save_curves(filters, atoms)
            plots.save_curves(pairs, originals[:_MOST_WINDOWS], reconstructions[:_MOST_WINDOWS])
        return
    # A transcoder's atoms and outputs are in the space of its target.
    dataset = dataset.sides[-1]
    shape = None if dataset.columns else _picture_shape(dataset.sample_shape)
    with replacing(folder / runs.FILTERS) as filters, replacing(folder / runs.RECONSTRUCTIONS) as pairs:
        if dataset.columns and len(dataset.columns) <= _MOST_BARS:
            plots.save_bars(filters, dataset.columns, atoms)
            plots.save_bars(pairs, dataset.columns, originals[:_MOST_BAR_PAIRS], reconstructions[:_MOST_BAR_PAIRS])
        elif shape is None:
            plots.save_curves(filters, atoms)
            plots.save_curves(pairs, originals, reconstructions)
        else:
            plots.save_filters(filters, atoms.reshape(-1, *shape) if atoms.ndim == 2 else atoms)
            plots.save_pairs(pairs, originals.reshape(-1, *shape), reconstructions.reshape(-1, *shape))


def _pairs(pipeline: Pipeline, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Some held-out samples and their reconstructions. In a table's own units, one column would hide the others."""
    side = dataset.sides[-1]
    some = slice(None, None, math.ceil(len(dataset.held_out) / _MOST_PAIRS))
    is_prepared = pipeline.is_for_signals or bool(side.columns)

    @jax.jit
    def reconstruct(pipeline: Pipeline, x: jax.Array) -> jax.Array:
        y = pipeline.model(*prepared(pipeline, dataset, x))
        if is_prepared:
            return y
        return pipeline.output.untransform(y) if pipeline.output.contrast is None else pipeline.output.restore(y, x)

    x, originals = dataset.held_out[some], side.held_out[some]
    size = min(len(x), rows_at_once(len(pipeline.model.atoms) if pipeline.model.atoms.ndim == 2 else 1))
    outputs = in_blocks(lambda block: reconstruct(pipeline, block), x, size)
    if is_prepared:
        originals = np.asarray(pipeline.output.transform(originals.reshape(-1, *side.sample_shape)))
    return originals.reshape(outputs.shape), outputs


def _picture_shape(sample_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Rows of a square length are probably flattened pictures."""
    if len(sample_shape) == 3:
        return sample_shape
    side = math.isqrt(sample_shape[0])
    is_square = side >= 4 and side**2 == sample_shape[0]
    return (side, side, 1) if is_square else None
