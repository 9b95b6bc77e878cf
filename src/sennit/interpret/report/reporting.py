"""`features`: from a model and some data to the page."""

import json
import logging
import os
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from sennit.core.stateful import testmode
from sennit.data.errors import DataError
from sennit.data.folders import data_files, is_among, warn_if_out_of_order
from sennit.data.opening import open_data
from sennit.data.rows import Rows
from sennit.data.streams import Stream
from sennit.devices.placement import to
from sennit.files.container import JsonObject
from sennit.files.locks import claimed_file
from sennit.files.run_settings import read_settings
from sennit.files.writing import PathLike, replacing
from sennit.interpret.opening import logit_weights, open_stream
from sennit.interpret.recording import as_paths
from sennit.interpret.report.corpora import ArrayCorpus, Corpus, StreamCorpus
from sennit.interpret.report.directions import logit_effects, nearest_units, rounded
from sennit.interpret.report.statistics import ALWAYS_ON, PERCENTILES, column_scale, gather_statistics
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.fitting import Run
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.row_samples import require_aligned
from sennit.unsup.fit.runs import SETTINGS, files_of_run
from sennit.unsup.fit.saved_models import as_pipeline, files_of_models, is_foreign, open_model
from sennit.unsup.sae.autoencoders import SparseAutoEncoder

_USUAL_TOKENS = 1_000_000
# A browser holds no longer string than about 2²⁹ characters, and the page's data is one string.
_MOST_EXAMPLES = 1 << 22
_MOST_TOKENS = 1 << 25
_MOST_PICTURES = 1 << 15


def features(
    run: PathLike | Run | Pipeline | SparseAutoEncoder,
    data: PathLike | Sequence[PathLike] | Stream,
    out: PathLike,
    *,
    tokens: PathLike | None = None,
    target: PathLike | Sequence[PathLike] | None = None,
    examples: int = 10,
    context: int = 10,
    keep_outliers: bool = False,
    max_tokens: int | None = None,
    host: str | None = None,
    layer: str | int | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
) -> dict[str, float | None]:
    """Write a page that judges a model and shows what each unit responds to, as `sennit features` does.

    Args:
        run: A run, its `model.safetensors`, a folder of SAELens or sparsify, what `fit` gave, or an autoencoder.
        data: Text or pictures for the host, a folder from `sennit capture`, what `activations` gave, or files and
            folders of rows or of `(sequences, positions, width)`.
        out: The page to write, an `.html` file. An earlier one stands until the new one is whole.
        tokens: For arrays, each row's text: `.jsonl` with a list for each sequence, `.txt` with a token on each line,
            or `.npy` of strings.
        target: What a transcoder should give for each row.
        examples: The number of top examples of each unit. Up to 8 from lower percentiles follow them.
        context: The number of tokens to show on each side of an example.
        keep_outliers: Whether to count rows that are far from all the rest.
        max_tokens: The most rows to read, from the start, and of a text whole sequences. By default 1,000,000, but
            all the rows of arrays.
        host: The model that gives the activations, if not the run's own.
        layer: Its layer, if not the run's own.
        trust_remote_code: Whether to run code that comes with the host.
        device: `"cpu"`, `"gpu"`, `"gpu:1"` and so on. By default, a GPU if there is one.

    Returns:
        `variance_explained` (None if all rows are equal), `l0`, `dead_fraction` and `always_on_fraction`; the number of
        `rows` that they are measured on; and the numbers left out as `outliers` and as `padding`.

    Example:
        >>> import tempfile, numpy as np
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sn.unsup.save_sae(f"{folder}/sae", sn.unsup.sparse_autoencoder(8, 32, sn.unsup.TopK(2)))
        ...     np.save(f"{folder}/rows.npy", np.random.default_rng(0).normal(size=(100, 8)))
        ...     figures = features(f"{folder}/sae", f"{folder}/rows.npy", f"{folder}/report.html")
        >>> figures["rows"], figures["l0"]
        (100, 2.0)
    """
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"`out=` must name an .html file, got {out}.")
    for name, value, least in [("examples", examples, 1), ("context", context, 0), ("max_tokens", max_tokens, 1)]:
        if value is not None and value < least:
            raise ValueError(f"`{name}=` must be at least {least}, got {value}.")
    pipeline, source = _open_run(run)
    if len(pipeline.preprocess.sample_shape) > 1 or pipeline.is_for_signals:
        raise ValueError(f"{source} is a model of images or signals, but features is for rows. See filters.png.")
    if target and not isinstance(pipeline, TranscoderPipeline):
        raise ValueError("`target=` is for a transcoder, but this model reconstructs its input.")
    if not target and isinstance(pipeline, TranscoderPipeline):
        raise ValueError("This model is a transcoder. Pass `target=`, with what it should give for each row.")

    stream = open_stream(pipeline, data, host=host, layer=layer, device=device, trust_remote_code=trust_remote_code)
    corpus: Corpus
    if stream is None:
        token_file = Path(tokens) if tokens else None
        sides = _open_sides(pipeline, data, target, token_file, out)
        corpus = ArrayCorpus(sides, token_file, max_tokens, are_tokens=bool(tokens) or _is_for_tokens(pipeline, source))
    elif tokens or target:
        raise ValueError(f"`{'tokens' if tokens else 'target'}=` is for arrays, not for {stream.name}.")
    else:
        corpus = StreamCorpus(stream, max_tokens or _USUAL_TOKENS)
    _require_room(corpus, len(pipeline.model.decoder.weight), examples, context)

    with claimed_file(out):
        pipeline = to(pipeline, device)
        statistics = gather_statistics(pipeline, corpus, examples=examples, keep_outliers=keep_outliers)
        figures, shown = {**statistics.figures(), "padding": corpus.padding}, statistics.examples()
        weights, atoms = None if stream is None else logit_weights(stream), pipeline.atoms
        contents = {
            "model": str(run) if isinstance(source, Path) else source,
            "data": corpus.name,
            "noun": corpus.noun,
            "always_on": ALWAYS_ON,
            "figures": figures,
            "firings": statistics.firings.tolist(),
            "histograms": statistics.histograms.as_json(),
            "counts": shown.counts.tolist(),
            "values": rounded(shown.values, 4),
            "rows": shown.rows.tolist(),
            "percentiles": shown.percentiles.tolist(),
            **corpus.surroundings(shown.rows, context),
            "nearest": nearest_units(atoms / jnp.broadcast_to(column_scale(pipeline), atoms.shape)),
            "logits": None if stream is None or weights is None else logit_effects(atoms, weights, stream),
        }
        _write_page(out, contents)
    _summarise(figures, corpus.noun)
    logging.getLogger("sennit").info(f"Wrote {out}, with {source}.")
    return figures


def _open_run(run: Any) -> tuple[Pipeline, Path | str]:
    """The model, and where it was found or else what to call it."""
    if isinstance(run, str | os.PathLike):
        return open_model(Path(run))
    return as_pipeline(testmode(run.model if isinstance(run, Run) else run), "The run"), "the model"


def _is_for_tokens(pipeline: Pipeline, source: Path | str) -> bool:
    """Whether the model is known to be of activations, among which a blank row is padding even in a matrix."""
    if isinstance(pipeline.model, SparseAutoEncoder) and pipeline.model.hookpoint:
        return True
    if not isinstance(source, Path):
        return False
    settings = source.parent / SETTINGS
    return is_foreign(source) or (bool(files_of_run(source.parent)) and bool(read_settings(settings).get("rows")))


def _open_sides(
    pipeline: Pipeline, data: Any, target: Any, tokens: Path | None, out: Path
) -> list[tuple[Rows, Preprocessor]]:
    inputs = _open_rows(data, pipeline.preprocess, tokens, out)
    sides = [(inputs, pipeline.preprocess)]
    if target:
        targets = _open_rows(target, pipeline.output, tokens, out)
        require_aligned(inputs, targets)
        sides.append((targets, pipeline.output))
    warn_if_out_of_order(inputs.names)
    return sides


def _open_rows(data: Any, preprocess: Preprocessor, tokens: Path | None, out: Path) -> Rows:
    def not_data(folder: Path) -> list[str]:
        if tokens and tokens.parent.resolve() == folder.resolve():
            return [tokens.name, *files_of_models(folder)]
        return files_of_models(folder)

    if (paths := as_paths(data)) is None:
        raise TypeError(f"A report needs paths or a stream, not a {type(data).__name__}. Save an array with np.save.")
    files = data_files(paths, skip=not_data, rows=True)
    if is_among(out, files):
        raise ValueError(f"`out=` {out} would overwrite the data.")
    rows = open_data(files, rows=True, columns=preprocess.columns)
    if not isinstance(rows, Rows):
        raise DataError(f"{files[0]} holds images, but the model is for rows. Pass `host=` to run a vision model.")
    (width,) = preprocess.sample_shape
    if rows.shape[1] != width:
        raise DataError(f"{name_of(rows)} has a width of {rows.shape[1]}, but the model needs {width} features.")
    return rows


def _require_room(corpus: Corpus, n_code: int, examples: int, context: int) -> None:
    count = n_code * (examples + len(PERCENTILES))
    tokens = min(corpus.length, count * (2 * context + 1)) if corpus.has_text else 0
    if count > _MOST_EXAMPLES or tokens > _MOST_TOKENS or min(corpus.pictures, count) > _MOST_PICTURES:
        raise ValueError(
            f"A page holds at most {_MOST_EXAMPLES:,} examples, {_MOST_TOKENS:,} tokens and {_MOST_PICTURES:,} "
            f"pictures, which {n_code:,} units could pass. Lower `examples=`, `context=` or `max_tokens=`."
        )


def _write_page(path: Path, contents: JsonObject) -> None:
    """All that comes from the user goes in as JSON, and the page's script shows that only as text."""
    template, style, script = (
        resources.files("sennit.interpret.report").joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    # Only a "<" could end the element that holds the data, or open a comment in it.
    data = json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    with replacing(path) as temporary:
        temporary.write_text(string.Template(template).substitute(style=style, script=script, data=data), "utf-8")


def _summarise(figures: JsonObject, noun: str) -> None:
    log = logging.getLogger("sennit")
    if figures["padding"]:
        log.info(f"Rows left out as padding: {figures['padding']:,}.")
    if outliers := figures["outliers"]:
        log.info(f"{noun.title()}s left out as outliers: {outliers:,}. To count them, pass `keep_outliers=True`.")
    explained = figures["variance_explained"]
    fit = "there is no variance" if explained is None else f"{explained:.1%} of the variance is explained"
    log.info(
        f"On {figures['rows']:,} {noun}s, {fit}, with an L0 of {figures['l0']:.1f}. "
        f"{figures['dead_fraction']:.1%} of the units are dead, and {figures['always_on_fraction']:.1%} always on."
    )
