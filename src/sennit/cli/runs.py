"""The files in the folder of a run of `sennit train`."""

from pathlib import Path

MODEL, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
FILTERS, RECONSTRUCTIONS, LOSS = "filters.png", "reconstructions.png", "loss.png"
METRICS, SETTINGS = "metrics.json", "settings.json"
RESULTS = (MODEL, FILTERS, RECONSTRUCTIONS, LOSS, METRICS)
FILES = (*RESULTS, CHECKPOINT, SETTINGS)


def is_run(folder: Path) -> bool:
    return (folder / SETTINGS).exists() and model_file(folder).exists()


def model_file(path: Path) -> Path:
    """A file, or the model in a run's folder: the checkpoint if the run has not finished, and so has no metrics."""
    if not path.is_dir():
        return path
    choices = (MODEL, CHECKPOINT) if (path / METRICS).exists() else (CHECKPOINT, MODEL)
    return next((path / name for name in choices if (path / name).exists()), path / MODEL)
