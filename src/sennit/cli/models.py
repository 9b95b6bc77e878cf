"""The MODEL of a command: a run, a model's file, or a folder of SAELens or sparsify."""

from pathlib import Path

from sennit.cli import runs
from sennit.core.param import State
from sennit.core.stateful import testmode
from sennit.files.sae import folders
from sennit.unsup.models.exchange import model_of
from sennit.unsup.models.pipeline import Pipeline, Preprocessor
from sennit.unsup.models.transcoder_pipeline import TranscoderPipeline
from sennit.unsup.preprocessing.affine import Standardize


def open_model(path: Path) -> tuple[Pipeline, Path]:
    """The model behind its preprocessing, of which another library's has none, and where it was found."""
    if not is_foreign(path):
        file = runs.model_file(path)
        return testmode(runs.load_pipeline(file)), file
    folder = path.parent if path.is_file() else path
    weights = folders.read_folder(folder)
    model, preprocess = model_of(weights), _unchanged(len(weights.encoder))
    if weights.is_transcoder:
        return TranscoderPipeline(preprocess, model, _unchanged(len(weights.offset))), folder
    return Pipeline(preprocess, model), folder


def is_foreign(path: Path) -> bool:
    """Whether this is a folder of SAELens or sparsify, or one of its files."""
    if path.is_dir():
        return not runs.model_file(path).exists() and folders.has_any(path)
    return path.name in folders.FILES


def files_of_models(folder: Path) -> list[str]:
    """The names in a folder that are a model's, and so are not data even if they lie among it."""
    has_settings = (folder / folders.SETTINGS).is_file()
    return [*runs.files_of_run(folder), *((*folders.FILES, "sparsity.safetensors") if has_settings else ())]


def _unchanged(width: int) -> Preprocessor:
    return Preprocessor((width,), None, None, Standardize(None, State(1.0)))
