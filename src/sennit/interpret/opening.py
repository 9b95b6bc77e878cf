"""From a run, and whatever else the user says, to its autoencoder, its host and a stream."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from sennit.core.stateful import testmode
from sennit.data.captures import Capture, open_capture
from sennit.data.errors import DataError
from sennit.data.folders import walk
from sennit.data.formats import FORMATS
from sennit.data.hookpoints import Hookpoint
from sennit.data.streams import Stream
from sennit.data.texts import is_text
from sennit.interpret.hosts import Host, torch_and_transformers
from sennit.interpret.recording import Activations, as_paths, layer_names, require_present
from sennit.interpret.sites import Site
from sennit.unsup.fit.fitting import Run
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.saved_models import as_pipeline, files_of_models, open_model

# The names that the last normalisation has in different families of models.
_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm", "norm_f", "decoder.final_layer_norm")


def open_autoencoder(run: Any) -> Pipeline:
    """The model of a run's folder, a peer's folder, a file or a `Run`, if it can stand in for a host's layer."""
    if isinstance(run, str | os.PathLike):
        pipeline, name = open_model(Path(run))[0], str(run)
    else:
        pipeline, name = as_pipeline(testmode(run.model if isinstance(run, Run) else run), "The run"), "The run"
    if isinstance(pipeline, TranscoderPipeline):
        raise ValueError(f"{name} is a transcoder, but only an autoencoder can stand in for a host's layer.")
    if len(pipeline.preprocess.sample_shape) > 1 or pipeline.is_for_signals:
        raise ValueError(f"{name} is a model of images or signals, not of a host's activations.")
    return pipeline


def hookpoint_of(pipeline: Pipeline, host: Any, layer: Any) -> tuple[Any, str, Hookpoint]:
    """The host and the one layer that are given, or else those of the model; and all else that the model records."""
    point = getattr(pipeline.model, "hookpoint", None) or Hookpoint()
    host, layer = point.host if host is None else host, point.layer if layer is None else layer
    if missing := [f"`{name}=`" for name, value in {"host": host, "layer": layer}.items() if value is None]:
        raise ValueError(f"The autoencoder does not record where its rows come from. Pass {' and '.join(missing)}.")
    if len(names := layer_names(layer)) != 1:
        raise ValueError(f"An autoencoder stands for one layer, but `layer=` names {len(names)}.")
    return host, names[0], point


def stream_for(
    pipeline: Pipeline, data: Any, *, host: Any = None, layer: Any = None, context: int | None = None, **loading: Any
) -> Activations:
    """The host's activations on `data`, made as they were for training this model."""
    host, layer, point = hookpoint_of(pipeline, host, layer)
    require_present(data)
    host = host if isinstance(host, Host) else Host(host, **loading)
    if context is None and not host.sees_pictures:
        context = point.context
    stream = Activations(host, data, [layer], context=context, prepend_bos=point.prepend_bos, centered=point.centered)
    _require_width(pipeline, stream, f"Layer {layer} of {host.name}")
    return stream


def open_stream(pipeline: Pipeline, data: Any, *, host: Any = None, layer: Any = None, **options: Any) -> Stream | None:
    """The stream for text, pictures or a captured folder. None if `data` is ordinary arrays or tables."""
    paths = as_paths(data)
    if stream := data if isinstance(data, Stream) else open_capture(paths or []):
        if len(stream.widths) > 1:
            raise ValueError(f"An autoencoder stands for one layer, but the stream has {len(stream.widths)}.")
        _require_width(pipeline, stream, stream.name)
        _require_same_layer(pipeline, stream)
        return stream
    point = getattr(pipeline.model, "hookpoint", None)
    is_asked_for = host is not None or layer is not None
    if not is_asked_for and not (point and point.host and is_for_a_host(data)):
        return None
    return stream_for(pipeline, data, host=host, layer=layer, **options)


def logit_weights(stream: Stream) -> np.ndarray | None:
    """`(vocabulary, width)`: what a direction of the residual stream adds to each logit, but for a positive factor.

    None for any other layer, or for a host that predicts no tokens or is not at hand.
    """
    point = stream.hookpoints[0]
    if isinstance(stream, Activations):
        host = stream.host
    elif point.context is None:
        return None
    else:
        try:
            host = Host(point.host, device="cpu")
        except ValueError as error:
            logging.getLogger("sennit").warning(f"The logits are left out. {error}")
            return None
    if not (host.predicts_tokens and Site(host, str(point.layer)).is_residual):
        return None
    torch, _ = torch_and_transformers()
    weights, modules = host.model.get_output_embeddings().weight.detach().float(), dict(host.body.named_modules())
    if weights.shape[1] != stream.widths[0]:
        return None
    if norm := next((modules[name] for name in _FINAL_NORMS if name in modules), None):
        # Its gain is read from what it does, since some families store that less 1.
        signs = host.tensor(1.0 - 2 * (np.arange(weights.shape[1])[None] % 2))
        with host.running():
            weights = weights * ((norm(signs) - norm(-signs)) * signs / 2).float()
            is_centring = torch.allclose(norm(signs + 1), norm(signs), atol=0.05, rtol=0.05)
        if is_centring:
            weights = weights - weights.mean(1, keepdim=True)
    if isinstance(stream, Capture):
        stream.know_tokens(range(len(host.tokenizer)), host.token_texts(range(len(host.tokenizer))))
    return np.asarray(weights[: len(host.tokenizer)].cpu().numpy())


def is_for_a_host(data: Any) -> bool:
    """Whether this is text or pictures, and not rows that a host has made already."""
    if (paths := as_paths(data)) is None:
        return isinstance(data, list | tuple) and all(isinstance(item, str) for item in data)
    if not paths[0].is_dir():
        return is_text(paths[0]) or _family(paths[0]) == "images"
    families = set(map(_family, walk(paths[0], files_of_models, ())))
    return not families & {"arrays", "datasets"} and ("images" in families or is_text(paths[0]))


def _family(path: Path) -> str | None:
    return FORMATS[path.suffix.lower()].family if path.suffix.lower() in FORMATS else None


def _require_width(pipeline: Pipeline, stream: Stream, name: str) -> None:
    if (stream.widths[0],) != pipeline.preprocess.sample_shape:
        width = pipeline.preprocess.sample_shape[0]
        raise DataError(f"{name} has a width of {stream.widths[0]}, but the autoencoder takes {width} features.")


def _require_same_layer(pipeline: Pipeline, stream: Stream) -> None:
    own, given = getattr(pipeline.model, "hookpoint", None), stream.hookpoints[0]
    if own and own.module and given.module and own.layer != given.layer:
        raise DataError(f"{stream.name} is of layer {given.layer}, but the autoencoder is of layer {own.layer}.")
