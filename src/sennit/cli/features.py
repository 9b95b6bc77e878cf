"""`sennit features`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import flags
from sennit.cli.messages import say
from sennit.cli.page.writing import examples_in_context, write_page
from sennit.data.errors import DataError
from sennit.data.folders import data_files, is_among, warn_if_out_of_order
from sennit.data.opening import open_data
from sennit.data.rows import Rows
from sennit.data.tokens import require_tokens_for
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.files.locks import claimed_file
from sennit.interpret.statistics import ALWAYS_ON, Statistics, gather_statistics
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.row_samples import require_aligned
from sennit.unsup.fit.saved_models import files_of_models, open_model

# A browser holds no longer string than about 2²⁹ characters, and the page's data is one string.
_MOST_EXAMPLES = 1 << 22
_MOST_TOKENS = 1 << 25
_SECONDS_BETWEEN_LINES = 10


def features(
    model: flags.ModelPath,
    data: Annotated[list[Path], Argument(help="Rows, or (sequences, positions, width), in files or folders.")],
    out: Annotated[Path, Option(help="The page to write, an .html file.")],
    tokens: Annotated[Path | None, Option(metavar="FILE", help="Each row's text: .jsonl, .txt or .npy.")] = None,
    target: Annotated[list[Path] | None, Option(metavar="PATH", help="What a transcoder should give.")] = None,
    examples: Annotated[int, Option(min=1, max=100, help="Top examples of each unit.")] = 10,
    context: Annotated[int, Option(min=0, max=100, help="Tokens to show on each side of one.")] = 10,
    keep_outliers: Annotated[bool, Option("--keep-outliers", help="Count rows far from all the rest too.")] = False,
    rows: Annotated[bool, Option("--rows", hidden=True)] = False,  # It is implied, but users of `train` will type it.
    device: flags.Device = None,
) -> None:
    """Write a page that judges a model and shows what each unit responds to."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"--out must name an .html file, got {out}.")
    cluster.keep_to(device)
    pipeline, source = open_model(model)
    if len(pipeline.preprocess.sample_shape) > 1 or pipeline.is_for_signals:
        raise ValueError(f"{source} is a model of images or signals, but features is for rows. See filters.png.")
    inputs, targets = _open_sides(pipeline, data, target, tokens, out)
    n_code = pipeline.model.decoder.weight.shape[0]
    shown = min(len(inputs), n_code * examples * (2 * context + 1)) if tokens else 0
    if n_code * examples > _MOST_EXAMPLES or shown > _MOST_TOKENS:
        raise ValueError(
            f"A page holds at most {_MOST_EXAMPLES:,} examples and {_MOST_TOKENS:,} tokens, which {n_code:,} units "
            "could pass. Lower --examples or --context."
        )
    warn_if_out_of_order(inputs.names)
    if tokens:
        require_tokens_for(tokens, name_of(inputs), len(inputs), inputs._sequences)

    with claimed_file(out):
        progress = _lines_of_progress(len(inputs))
        statistics = gather_statistics(
            to(pipeline, device), inputs, targets, examples=examples, keep_outliers=keep_outliers, progress=progress
        )
        contents = {
            "model": str(model),
            "data": name_of(inputs),
            "sequence_length": inputs.sequence_length,
            "always_on": ALWAYS_ON,
            "figures": statistics.figures(),
            "firings": statistics.firings.tolist(),
            **examples_in_context(statistics.leaders, inputs, tokens, context),
        }
        write_page(out, contents)
    _summarise(statistics)
    say(f"Wrote {out}, with {source}.")


def _open_sides(
    pipeline: Pipeline, data: list[Path], target: list[Path] | None, tokens: Path | None, out: Path
) -> tuple[Rows, Rows | None]:
    """The rows, and for a transcoder their targets."""
    if not isinstance(pipeline, TranscoderPipeline):
        if target:
            raise ValueError("--target is for a transcoder, but this model reconstructs its input.")
        return _open_rows(data, pipeline.preprocess, tokens, out), None
    if not target:
        raise ValueError("This model is a transcoder. Pass --target, with what it should give for each row.")
    inputs = _open_rows(data, pipeline.preprocess, tokens, out)
    targets = _open_rows(target, pipeline.target, tokens, out)
    require_aligned(inputs, targets)
    return inputs, targets


def _open_rows(paths: list[Path], preprocess: Preprocessor, tokens: Path | None, out: Path) -> Rows:
    def not_data(folder: Path) -> list[str]:
        if tokens and tokens.parent.resolve() == folder.resolve():
            return [tokens.name, *files_of_models(folder)]
        return files_of_models(folder)

    files = data_files(paths, skip=not_data, rows=True)
    if is_among(out, files):
        raise ValueError(f"--out {out} would overwrite the data.")
    rows = open_data(files, rows=True, columns=preprocess.columns)
    if not isinstance(rows, Rows):
        raise DataError(f"{files[0]} holds images, but features is for rows.")
    (width,) = preprocess.sample_shape
    if rows.shape[1] != width:
        raise DataError(f"{name_of(rows)} has a width of {rows.shape[1]}, but the model needs {width} features.")
    return rows


def _lines_of_progress(total: int) -> Callable[[int], None]:
    last = time.monotonic()

    def show(done: int) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            say(f"row {done:,}/{total:,}")

    return show


def _summarise(statistics: Statistics) -> None:
    figures = statistics.figures()
    if statistics.outliers:
        say(f"Rows left out as outliers: {statistics.outliers:,}. To count them, pass --keep-outliers.")
    explained = figures["variance_explained"]
    fit = "there is no variance" if explained is None else f"{explained:.1%} of the variance is explained"
    say(
        f"On {figures['rows']:,} rows, {fit}, with {figures['active_units']:.1f} active units a row. "
        f"{figures['dead_fraction']:.1%} of the units are dead, and {figures['always_on_fraction']:.1%} always on."
    )
