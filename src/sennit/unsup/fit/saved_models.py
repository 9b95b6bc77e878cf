"""Opening what a user names as a model: a run, a model's file, or a folder of SAELens or sparsify."""

from pathlib import Path

from sennit.core.stateful import testmode
from sennit.files.models import load
from sennit.layers.dense import Dense
from sennit.unsup.fit import runs
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.exchange import folders
from sennit.unsup.sae.exchange.conversion import load_sae


def open_model(path: Path) -> tuple[Pipeline, Path]:
    """The model behind its preprocessing, of which only a run's has any, and where it was found."""
    if is_foreign(path):
        source = path.parent if path.is_file() else path
        model = load_sae(source)
    else:
        layers = [str(file.parent) for file in sorted(path.glob(f"[!.]*/{runs.SETTINGS}"))]
        if layers and not runs.model_file(path).exists():
            raise ValueError(f"{path} holds several runs. Name one: {', '.join(layers)}.")
        source = runs.model_file(path)
        model = testmode(load(source))
    return as_pipeline(model, source), source


def as_pipeline(model: object, source: object) -> Pipeline:
    """A bare autoencoder behind preprocessing that does nothing."""
    if isinstance(model, Pipeline):
        return model
    if not (isinstance(model, SparseAutoEncoder) and all(isinstance(s, Dense) for s in (model.encoder, model.decoder))):
        raise ValueError(
            f"{source} holds a {type(model).__name__}, not a model from `sennit train` or a SparseAutoEncoder of two "
            "Dense layers."
        )
    n_in, n_out = model.encoder.weight.shape[0], model.decoder.weight.shape[-1]
    if model.transcoder or n_in != n_out:
        return TranscoderPipeline(Preprocessor.unchanged(n_in), model, Preprocessor.unchanged(n_out))
    return Pipeline(Preprocessor.unchanged(n_in), model)


def is_foreign(path: Path) -> bool:
    """Whether this is a folder of SAELens or sparsify, or one of its files."""
    if path.is_dir():
        return not runs.model_file(path).exists() and folders.has_any(path)
    return path.name in folders.FILES


def files_of_models(folder: Path) -> list[str]:
    """The names in a folder that are a model's, and so are not data even if they lie among it."""
    has_settings = (folder / folders.SETTINGS).is_file()
    return [*runs.files_of_run(folder), *((*folders.FILES, "sparsity.safetensors") if has_settings else ())]
