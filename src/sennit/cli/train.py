"""`sennit train`."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from typer import Argument, Option

from sennit.cli.flags import CONTEXT_HELP, DETERMINISTIC_HELP, DEVICE_HELP, HOST_HELP, LAYER_HELP, ROWS_HELP, TRUST_HELP
from sennit.devices import cluster
from sennit.interpret import jobs
from sennit.unsup.fit.defaults import DEFAULT_MODEL, RECIPES

Kind: TypeAlias = Literal[tuple(RECIPES)]  # type: ignore[valid-type]

_RUN, _MODEL, _TRAINING, _ROWS = "The run", "The model", "Training", "Tables and matrices"
_IMAGES, _SOLVERS, _TRANSCODERS, _DEVICES = "Images and signals", "Dictionaries and PSD", "Transcoders", "Devices"
_HOSTS = "A model's activations"


def _option(subject: str, help: str, *names: str, default: str | bool = False, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=subject, show_default=default, **options)


def _by_model(setting: str) -> str:
    """A setting's default for the default model, and then the models that have another."""
    defaults = {model: recipe.defaults[setting] for model, recipe in RECIPES.items() if setting in recipe.defaults}
    usual = defaults[DEFAULT_MODEL]
    return "; ".join([str(usual), *(f"{model} {value}" for model, value in defaults.items() if value != usual)])


def train(
    data: Annotated[
        list[Path] | None,
        Argument(
            help="Images, arrays, tables or folders; with --host, text. Without any: six photos.", show_default=False
        ),
    ] = None,
    *,
    out: Annotated[Path, _option(_RUN, "The folder for the results.")],
    resume: Annotated[bool, _option(_RUN, "Go on with the run in the folder.", "--resume")] = False,
    overwrite: Annotated[
        bool, _option(_RUN, "Replace the run in the folder, if this ends well.", "--overwrite")
    ] = False,
    checkpoint_every: Annotated[int | None, _option(_RUN, "Steps between checkpoints.", min=1, default="5 s")] = None,
    start: Annotated[
        Path | None, _option(_RUN, "Go on from this run, or a peer's autoencoder.", metavar="FOLDER")
    ] = None,
    model: Annotated[
        Kind | None,
        _option(_MODEL, f"One of {', '.join(RECIPES)}.", metavar="KIND", default=f"{DEFAULT_MODEL}; --host: topk"),
    ] = None,
    atoms: Annotated[
        int | None,
        _option(
            _MODEL,
            "Units to learn.",
            min=1,
            default=f"{_by_model('atoms')}; a table: 2 to 8 × width; --rows: 4 × width",
        ),
    ] = None,
    lam: Annotated[
        float | None, _option(_MODEL, "Higher gives sparser codes.", default=f"{_by_model('lam')}; less for a table")
    ] = None,
    k: Annotated[
        int | None,
        _option(
            _MODEL, "Active units, for all but tied, relu and PSD.", min=1, default="atoms / 16; a table: width / 2"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        _option(_TRAINING, "Optimiser steps.", min=1, max=10**9, default=f"{_by_model('steps')}; --host: by the text"),
    ] = None,
    batch_size: Annotated[
        int | None, _option(_TRAINING, "Samples a step.", min=1, default=_by_model("batch_size"))
    ] = None,
    rate: Annotated[float | None, _option(_TRAINING, "Adam's first learning rate.", default=_by_model("rate"))] = None,
    precision: Annotated[
        str | None, _option(_TRAINING, "Autoencoders: bf16 runs the encoder's product in bfloat16.", default="f32")
    ] = None,
    seed: Annotated[int | None, _option(_TRAINING, "Fixes every draw.", min=0, max=2**32 - 1, default="0")] = None,
    validation: Annotated[
        list[Path] | None,
        _option(_TRAINING, "Data to judge the model on.", metavar="PATH", default="a tenth is held out"),
    ] = None,
    whiten: Annotated[bool | None, _option(_TRAINING, "Whiten the data.", default="images only")] = None,
    host: Annotated[str | None, _option(_HOSTS, HOST_HELP)] = None,
    layer: Annotated[str | None, _option(_HOSTS, f"{LAYER_HELP} 3,6,9 trains one for each.")] = None,
    context: Annotated[int | None, _option(_HOSTS, CONTEXT_HELP, min=2, default="128")] = None,
    reuse: Annotated[
        int | None, _option(_HOSTS, "How often to train on each row.", min=1, default="2; with --steps, 1")
    ] = None,
    trust_remote_code: Annotated[bool, _option(_HOSTS, TRUST_HELP, "--trust-remote-code")] = False,
    rows: Annotated[bool | None, _option(_ROWS, ROWS_HELP)] = None,
    columns: Annotated[
        list[str] | None, _option(_ROWS, "The columns to use.", metavar="A,B", default="all measurements")
    ] = None,
    exclude: Annotated[list[str] | None, _option(_ROWS, "Columns to leave out, such as labels.", metavar="A,B")] = None,
    standardize: Annotated[
        bool | None, _option(_ROWS, "Give every column the same variance.", default="tables only")
    ] = None,
    missing: Annotated[bool | None, _option(_ROWS, "Take NaN in an array for an empty cell.", "--missing")] = None,
    keep_outliers: Annotated[bool | None, _option(_ROWS, "Train on rows far from the rest.", "--keep-outliers")] = None,
    preprocess: Annotated[bool | None, _option(_ROWS, "Centre and scale the rows.", default="yes")] = None,
    patch: Annotated[
        int | None, _option(_IMAGES, "Side of a patch, or rows in a window.", min=2, default=_by_model("patch"))
    ] = None,
    kernel: Annotated[
        int | None, _option(_IMAGES, "conv-psd: side or length of a filter.", min=1, default="9; a signal: 32")
    ] = None,
    color: Annotated[bool | None, _option(_IMAGES, "Learn colour filters.", "--color")] = None,
    samples: Annotated[int | None, _option(_IMAGES, "Patches to draw from images.", min=10, default="50000")] = None,
    error: Annotated[float | None, _option(_SOLVERS, "dictionary: code by OMP, down to this squared error.")] = None,
    nonnegative: Annotated[bool | None, _option(_SOLVERS, "Allow no negative codes.", "--nonnegative")] = None,
    nonnegative_atoms: Annotated[bool | None, _option(_SOLVERS, "dictionary: allow no negative atoms.")] = None,
    beta: Annotated[float | None, _option(_SOLVERS, "PSD: the weight of the encoder's error.", default="0.1")] = None,
    encoder: Annotated[
        str | None, _option(_SOLVERS, "PSD: linear, tanh, tanh_shrink or lista.", default="tanh_shrink")
    ] = None,
    target: Annotated[
        list[Path] | None, _option(_TRANSCODERS, "Learn to give these rows, one for each of DATA.", metavar="PATH")
    ] = None,
    validation_target: Annotated[
        list[Path] | None, _option(_TRANSCODERS, "The targets of --validation.", metavar="PATH")
    ] = None,
    skip: Annotated[bool | None, _option(_TRANSCODERS, "Add a linear map of the input.", "--skip")] = None,
    device: Annotated[str | None, _option(_DEVICES, DEVICE_HELP, default="a GPU if any")] = None,
    devices: Annotated[str | None, _option(_DEVICES, "Split batches over 'all' devices, or gpu:0,gpu:1.")] = None,
    shard: Annotated[bool, _option(_DEVICES, "Split the weights and the optimiser's state too.", "--shard")] = False,
    deterministic: Annotated[bool | None, _option(_DEVICES, DETERMINISTIC_HELP, "--deterministic")] = None,
    coordinator: Annotated[str | None, _option(_DEVICES, "Several machines: HOST:PORT of process 0.")] = None,
    num_processes: Annotated[int | None, _option(_DEVICES, "Several machines: how many processes.", min=1)] = None,
    process_id: Annotated[int | None, _option(_DEVICES, "Several machines: this one's number.", min=0)] = None,
) -> None:
    """Learn a tied or sparse autoencoder, or a dictionary, from images, arrays, tables, signals or activations."""
    options = {name: value for name, value in locals().items() if value is not None and value != []}
    cluster.keep_to(device)
    jobs.train(**options)
