"""The files that a finished training run leaves."""

import math
from pathlib import Path

import jax
import numpy as np

from sennit.cli import pictures, runs
from sennit.cli.messages import say, warn
from sennit.files.models import save
from sennit.files.writing import replacing, write_json
from sennit.training.batches import in_blocks
from sennit.training.progress import Progress
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.transcoder_pipeline import TranscoderPipeline

_MOST_FILTERS = 1024
_MOST_PAIRS = 48
_MOST_BARS = 100
_MOST_BAR_PAIRS = 8
_STEPS_IN_LAST_LOSS = 100


def report(run: runs.Run, pipeline: Pipeline, figures: dict[str, float], result: Progress, dataset: Dataset) -> None:
    """Write the model, its pictures and its figures, and so finish the run."""
    save(run.folder / runs.MODEL, pipeline)
    _draw_model(run.folder, pipeline, dataset)
    with replacing(run.folder / runs.LOSS) as curve:
        pictures.save_loss_curve(curve, result.losses)
    facts = {
        "loss": float(result.losses[-_STEPS_IN_LAST_LOSS:].mean()),
        "steps": result.step,
        "training_samples": len(dataset.training),
        "held_out_samples": len(dataset.held_out),
        "outliers": dataset.outliers,
    }
    write_json(run.folder / runs.METRICS, figures | facts)
    run.finish()
    say(
        f"On held-out data: {figures['variance_explained']:.1%} of the variance explained, "
        f"{figures['active_fraction']:.1%} of units active, {figures['dead_fraction']:.1%} dead."
    )
    if figures["variance_explained"] < 0.01:
        warn("the model explains nothing. Try more --steps, or a lower --lam or --rate.")
    say(f"Wrote {', '.join(runs.RESULTS)} in {run.out}.")


def _draw_model(folder: Path, pipeline: Pipeline, dataset: Dataset) -> None:
    atoms = np.asarray(pipeline.model.atoms)
    if atoms.ndim > 2:
        atoms = np.moveaxis(atoms, -1, 0)
    atoms = atoms[:_MOST_FILTERS]
    some = slice(None, None, math.ceil(len(dataset.held_out) / _MOST_PAIRS))
    reconstructions = _reconstructions(pipeline, dataset.held_out[some])
    # A transcoder's atoms and outputs are in the space of its target.
    prepare = pipeline.target if isinstance(pipeline, TranscoderPipeline) else pipeline.prepare
    dataset = dataset.sides[-1]
    originals = dataset.held_out[some]
    if dataset.columns:  # In the data's units, a table's largest column would hide the others.
        originals, reconstructions = (np.asarray(prepare(rows)) for rows in (originals, reconstructions))
    shape = None if dataset.columns else _picture_shape(dataset.sample_shape)
    with replacing(folder / runs.FILTERS) as filters, replacing(folder / runs.RECONSTRUCTIONS) as pairs:
        if dataset.columns and len(dataset.columns) <= _MOST_BARS:
            pictures.save_bars(filters, dataset.columns, atoms)
            pictures.save_bars(pairs, dataset.columns, originals[:_MOST_BAR_PAIRS], reconstructions[:_MOST_BAR_PAIRS])
        elif shape is None:
            pictures.save_curves(filters, atoms)
            pictures.save_curves(pairs, originals, reconstructions)
        else:
            pictures.save_filters(filters, atoms.reshape(-1, *shape) if atoms.ndim == 2 else atoms)
            pictures.save_pairs(pairs, originals.reshape(-1, *shape), reconstructions.reshape(-1, *shape))


def _reconstructions(pipeline: Pipeline, originals: np.ndarray) -> np.ndarray:
    code = jax.eval_shape(Pipeline.encode, pipeline, originals[:1])
    reconstruct = jax.jit(type(pipeline).__call__)
    return in_blocks(lambda x: reconstruct(pipeline, x), originals, min(len(originals), rows_at_once(code.size)))


def _picture_shape(sample_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Rows of a square length are probably flattened pictures."""
    if len(sample_shape) == 3:
        return sample_shape
    side = math.isqrt(sample_shape[0])
    is_square = side >= 4 and side**2 == sample_shape[0]
    return (side, side, 1) if is_square else None
