"""The files that a finished training run leaves."""

import math
from pathlib import Path

import jax
import numpy as np

from sennit.cli import pictures, runs
from sennit.cli.messages import say
from sennit.files.models import save
from sennit.files.writing import replacing, write_json
from sennit.recipes.datasets import Dataset
from sennit.recipes.kinds import evaluate
from sennit.training.callbacks import Progress
from sennit.unsup.models.pipeline import Pipeline

_MOST_FILTERS, _PAIRS = 1024, 48


def report(out: Path, pipeline: Pipeline, result: Progress, dataset: Dataset) -> None:
    save(out / runs.MODEL, pipeline)
    figures = evaluate(pipeline, dataset.held_out)
    _write_pictures(out, pipeline, dataset.held_out, result.losses)
    counts = {
        "steps": result.step,
        "training_samples": len(dataset.training),
        "held_out_samples": len(dataset.held_out),
    }
    write_json(out / runs.METRICS, figures | {"loss": float(result.losses[-100:].mean())} | counts)
    say(
        f"On held-out data: {figures['variance_explained']:.1%} of the variance explained, "
        f"{figures['active_fraction']:.1%} of units active, {figures['dead_fraction']:.1%} dead."
    )
    if figures["variance_explained"] < 0.01:
        say("sennit: warning: the model explains nothing. Try more --steps, or a lower --lam or --rate.")
    say(f"Wrote {', '.join(runs.RESULTS)} in {out}.")


def _write_pictures(out: Path, pipeline: Pipeline, held_out: np.ndarray, losses: np.ndarray) -> None:
    atoms, shape = np.asarray(pipeline.model.atoms), _picture_shape(pipeline.preprocess.sample_shape)
    atoms = (atoms if atoms.ndim == 2 else np.moveaxis(atoms, -1, 0))[:_MOST_FILTERS]
    originals = held_out[:: math.ceil(len(held_out) / _PAIRS)]
    reconstructions = np.asarray(jax.jit(Pipeline.__call__)(pipeline, originals))
    with replacing(out / runs.FILTERS) as filters, replacing(out / runs.RECONSTRUCTIONS) as pairs:
        if shape is None:
            pictures.save_curves(filters, atoms)
            pictures.save_curves(pairs, originals, reconstructions)
        else:
            pictures.save_filters(filters, atoms if atoms.ndim == 4 else atoms.reshape(-1, *shape))
            pictures.save_pairs(pairs, originals.reshape(-1, *shape), reconstructions.reshape(-1, *shape))
    with replacing(out / runs.LOSS) as curve:
        pictures.save_loss_curve(curve, losses)


def _picture_shape(sample_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Rows of a square length are probably flattened pictures."""
    if len(sample_shape) == 3:
        return sample_shape
    side = math.isqrt(sample_shape[0])
    return (side, side, 1) if side >= 4 and side**2 == sample_shape[0] else None
