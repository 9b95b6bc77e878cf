"""`sennit train`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import jax
import numpy as np
from typer import Argument, Option

from sennit.cli import flags, reports, runs
from sennit.cli.flags import by_model
from sennit.cli.inputs import open_inputs
from sennit.cli.messages import say, warn
from sennit.core.traversal import flatten, unflatten
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.devices.processes import from_first
from sennit.training.callbacks import AtStart, Callback, throttle
from sennit.training.checkpoints import Checkpoint
from sennit.training.loop import train as run_training
from sennit.training.progress import Progress
from sennit.unsup.fit import preprocessing
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings, options_among
from sennit.unsup.fit.table import DEFAULT_MODEL, RECIPES, choose

_SECONDS_BETWEEN_CHECKPOINTS = 5
_SECONDS_BETWEEN_LINES = 2
_DEFAULT_ATOMS = f"{by_model('atoms')}; with --rows, 4 × width for topk, batch-topk, jumprelu and gated"

Kind: TypeAlias = Literal[tuple(RECIPES)]  # type: ignore[valid-type]


def train(
    data: Annotated[
        list[Path] | None,
        Argument(help="Images, arrays, tables or folders. Without any: six photos.", show_default=False),
    ] = None,
    *,
    out: Annotated[Path, Option(help="The folder for the results.")],
    model: Annotated[
        Kind | None, Option(metavar="KIND", help=f"One of {', '.join(RECIPES)}.", show_default=DEFAULT_MODEL)
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, max=10**9, help="Optimiser steps.", show_default=by_model("steps"))
    ] = None,
    atoms: Annotated[int | None, Option(min=1, help="Filters to learn.", show_default=_DEFAULT_ATOMS)] = None,
    patch: Annotated[int | None, Option(min=2, help="Side of a patch.", show_default=by_model("patch"))] = None,
    lam: Annotated[float | None, Option(help="Higher gives sparser codes.", show_default=by_model("lam"))] = None,
    k: Annotated[
        int | None, Option(min=1, help="topk, batch-topk: active units.", show_default="atoms / 16; --rows 32 at most")
    ] = None,
    kernel: Annotated[int | None, Option(min=1, help="conv-psd: side of a filter.", show_default="9")] = None,
    color: Annotated[bool | None, Option("--color", help="Learn colour filters.")] = None,
    whiten: Annotated[bool | None, Option(help="Whiten the data.", show_default="images only")] = None,
    samples: Annotated[int | None, Option(min=10, help="Patches to draw from images.", show_default="50000")] = None,
    rows: flags.AsRows = None,
    validation: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Data to judge the model on.", show_default="a tenth is held out"),
    ] = None,
    target: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Train a transcoder to give these rows, one for each of DATA.")
    ] = None,
    validation_target: Annotated[
        list[Path] | None, Option(metavar="PATH", help="With --target: the targets of --validation.")
    ] = None,
    skip: Annotated[bool | None, Option("--skip", help="With --target: add a linear map of the input.")] = None,
    columns: Annotated[
        list[str] | None, Option(metavar="A,B", help="The columns of a table to use.", show_default="all numbers")
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to leave out, such as labels.")] = None,
    missing: Annotated[bool | None, Option("--missing", help="Leave out rows with an empty cell or NaN.")] = None,
    standardize: Annotated[bool | None, Option("--standardize", help="Give every column the same variance.")] = None,
    keep_outliers: Annotated[bool | None, Option("--keep-outliers", help="Train on rows far from the rest.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Samples a step.", show_default=by_model("batch_size"))
    ] = None,
    rate: Annotated[float | None, Option(help="Adam's first learning rate.", show_default=by_model("rate"))] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Fixes every draw.", show_default="0")] = None,
    device: flags.Device = None,
    devices: Annotated[str | None, Option(help="Split batches over 'all' devices, or gpu:0,gpu:1.")] = None,
    shard: Annotated[bool, Option("--shard", help="Split the weights and the optimiser's state over them.")] = False,
    deterministic: flags.Deterministic = None,
    coordinator: Annotated[str | None, Option(help="Several machines: HOST:PORT of process 0.")] = None,
    num_processes: Annotated[int | None, Option(min=1, help="Several machines: how many processes.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="Several machines: this one's number.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(min=1, help="Steps between checkpoints.", show_default="5 s")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in the folder.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in the folder, once this one ends.")
    ] = False,
) -> None:
    """Learn a tied or sparse autoencoder, or a dictionary, from images, arrays or tables."""
    given = options_among(locals())
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(runs.opened(out, given, resume=resume, overwrite=overwrite, is_writer=not process_id))
        paths = {"data": data, "validation": validation, "target": target, "validation_target": validation_target}
        inputs = open_inputs(run, paths)
        recipe, settings = choose(run.options, inputs.training)

        if settings.deterministic:
            cluster.make_deterministic()
        placement = cluster.start(device, devices, coordinator, num_processes, process_id)
        settings = _agreed(settings, [checkpoint_every, shard, inputs.outline()])
        shards = _count_shards(settings, placement, devices or coordinator) if shard else 1
        _require_room(recipe, settings, inputs.training, placement, shards)
        if shards > 1:  # No card need hold the whole model, so it is made, gathered and judged in the machine's memory.
            placement = placement._replace(home=_host(placement))
            stack.enter_context(jax.default_device(placement.home))

        dataset = inputs.training.dataset(settings, inputs.validation)
        _warn_of_batch_size(given, settings, dataset, placement)
        pipeline = _of_first_process(recipe.pipeline(settings, dataset))

        run.prepare()
        result = run_training(
            type(pipeline).loss,
            pipeline if placement.spread else to(pipeline, placement.home),
            dataset.loader(settings),
            recipe.optimizer(settings, dataset.sample_shape),
            steps=settings.steps,
            callbacks=_callbacks(run, settings, dataset, checkpoint_every),
            devices=placement.spread,
            shard=shards > 1,
        )
        trained = recipe.trained(settings, result.trainer)

        if run.is_writer:
            trained = to(trained, placement.home)
            figures = recipe.metrics(settings, trained, dataset)
            reports.report(run, trained, figures, result, dataset)


def _agreed(settings: Settings, more: object) -> Settings:
    """The settings, once every process is known to have the same ones, and the same `more`."""
    # No flag gives the version, and only the first process need have the folder that does.
    version = int(from_first(np.array(settings.version or 0, np.int32)))
    settings = settings.replace(version=version or None)
    cluster.require_agreement([settings.fixed(), settings.steps, more])
    return settings


def _count_shards(settings: Settings, placement: cluster.Placement, asked_for: str | None) -> int:
    """Into how many parts `--shard` cuts the weights."""
    count = placement.device_count
    if asked_for is None:
        raise ValueError("--shard needs several devices to split over. Pass --devices all, or --coordinator.")
    if count == 1:
        warn("there is only one device, so --shard splits nothing.")
    if settings.atoms % count:
        raise ValueError(
            f"--shard cannot split {settings.atoms} atoms equally among {count} devices. "
            "Choose --atoms, or a number of devices, so that it can."
        )
    return count


def _host(placement: cluster.Placement) -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        warn("JAX_PLATFORMS leaves out cpu, so one device must hold the whole model at the start and at the end.")
        return placement.home


def _require_room(
    recipe: Recipe, settings: Settings, sampler: Sampler, placement: cluster.Placement, shards: int
) -> None:
    sample_shape = sampler.sample_shape(settings)
    preprocessing.require_possible(settings, sample_shape)
    memory = recipe.memory(settings, sample_shape, sampler.target_width(), placement.device_count, shards)
    if placement.home.platform == "cpu":
        needs = {"this machine": (memory.device + memory.host, cluster.host_memory())}
    else:
        needs = {
            "the device": (memory.device, cluster.memory_of(placement.home)),
            "this machine": (memory.host, cluster.host_memory()),
        }
    for place, (needed, available) in needs.items():
        if available is not None and needed > available:
            other = ", or pass --shard with several --devices" if place == "the device" and shards == 1 else ""
            raise ValueError(
                f"--atoms {settings.atoms} with --batch-size {settings.batch_size} needs about "
                f"{needed / 2**30:,.1f} GiB, but {place} has {available / 2**30:,.1f} GiB. Lower either{other}."
            )


def _warn_of_batch_size(given: Options, settings: Settings, dataset: Dataset, placement: cluster.Placement) -> None:
    size = min(settings.batch_size, len(dataset.training))
    if "batch_size" in given and size < settings.batch_size:
        warn(
            f"--batch-size is {settings.batch_size}, but there are only {size} training samples, so a batch has those."
        )
    if size % placement.device_count:
        warn(f"a batch of {size} does not divide among {placement.device_count} devices, so each computes all of it.")


def _of_first_process(pipeline: Pipeline) -> Pipeline:
    """Different machines may round the preprocessing differently."""
    flat = flatten(pipeline)
    return unflatten(flat.layout, jax.device_put(from_first(flat.arrays)))


def _callbacks(run: runs.Run, settings: Settings, dataset: Dataset, checkpoint_every: int | None) -> list[Callback]:
    def begin(progress: Progress) -> None:
        if progress.step > settings.steps:
            raise ValueError(f"Cannot resume {run.folder} to --steps {settings.steps}: it has taken {progress.step}.")
        run.begin(settings)
        news = f"Training {settings.model} on {len(dataset.training):,} samples from {dataset.name}"
        if progress.step:
            news += f", from step {progress.step}"
        elif run.resumes:
            news += ", with nothing to resume"
        if run.folder != run.out:
            news += f", to replace the run in {run.out}"
        say(f"{news}.")

    def log(progress: Progress) -> None:
        say(f"step {progress.step}/{progress.total}, loss {progress.loss:.4g}")

    checksums = {"the checksum of the data": dataset.checksum}
    if dataset.target:
        checksums["the checksum of the target"] = dataset.target.checksum
    checkpoint = Checkpoint(
        run.checkpoint,
        checkpoint_every,
        seconds=_SECONDS_BETWEEN_CHECKPOINTS,
        resume=run.resumes,
        settings={**settings.fixed(), **checksums},
    )
    callbacks = [checkpoint, AtStart(begin)]
    if not sys.stderr.isatty():  # A terminal gets a progress bar.
        callbacks.append(throttle(log, _SECONDS_BETWEEN_LINES))
    return callbacks
