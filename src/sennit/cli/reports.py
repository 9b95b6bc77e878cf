"""The files that a finished training run leaves."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from sennit.io import pictures
from sennit.io.container import replacing
from sennit.unsup.pipeline import Pipeline

FILES = ("model.safetensors", "filters.png", "reconstructions.png", "loss.png", "metrics.json")
CHECKPOINT = "checkpoint.safetensors"
_MOST_FILTERS, _PAIRS = 1024, 48


def model_file(path: Path) -> Path:
    """A file, or the model in a run's folder: the checkpoint if the run has not finished."""
    if not path.is_dir():
        return path
    return next((path / name for name in (FILES[0], CHECKPOINT) if (path / name).exists()), path / FILES[0])


def write_json(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=2) + "\n")


def write_pictures(out: Path, pipeline: Pipeline, held_out: np.ndarray, losses: np.ndarray) -> None:
    atoms, shape = np.asarray(pipeline.model.atoms), _picture_shape(pipeline.preprocess.sample_shape)
    atoms = (atoms if atoms.ndim == 2 else np.moveaxis(atoms, -1, 0))[:_MOST_FILTERS]
    originals = held_out[:: math.ceil(len(held_out) / _PAIRS)]
    reconstructions = np.asarray(pipeline(originals))
    with replacing(out / "filters.png") as filters, replacing(out / "reconstructions.png") as pairs:
        if shape is None:
            pictures.save_curves(filters, atoms)
            pictures.save_curves(pairs, originals, reconstructions)
        else:
            pictures.save_filters(filters, atoms if atoms.ndim == 4 else atoms.reshape(-1, *shape))
            pictures.save_pairs(pairs, originals.reshape(-1, *shape), reconstructions.reshape(-1, *shape))
    with replacing(out / "loss.png") as curve:
        pictures.save_loss_curve(curve, losses)


def _picture_shape(sample_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Rows of a square length are probably flattened pictures."""
    if len(sample_shape) == 3:
        return sample_shape
    side = math.isqrt(sample_shape[0])
    return (side, side, 1) if side >= 4 and side**2 == sample_shape[0] else None
