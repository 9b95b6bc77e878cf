"""`sennit train`."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from typer import Argument, Option

from sennit.cli import reports, runs
from sennit.cli.messages import say
from sennit.core.traversal import flatten, unflatten
from sennit.data.arrays import Rows
from sennit.data.errors import DataError
from sennit.data.sources import bundled_photos, data_files, is_among, open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.devices.processes import from_first
from sennit.files.writing import remove_leftovers, write_json
from sennit.recipes import datasets, settings
from sennit.recipes import kinds as recipes
from sennit.training.batches import DataLoader
from sennit.training.callbacks import AtStart, Progress, throttle
from sennit.training.checkpoints import Checkpoint
from sennit.training.loop import train as run_training
from sennit.unsup.models.pipeline import Pipeline

MAX_WEIGHTS = 1 << 28
# Rows on disk are shuffled within windows of this many values.
_WINDOW_VALUES = 1 << 23

Kind = Literal["tied", "topk", "dictionary", "psd", "conv-psd"]


def train(
    data: Annotated[
        list[Path] | None,
        Argument(help="Images, folders of them, or arrays. Without any: scikit-image's photos.", show_default=False),
    ] = None,
    *,
    out: Annotated[Path, Option(help="The folder for the results.")],
    model: Annotated[
        Kind | None, Option(metavar="KIND", help=f"One of {', '.join(recipes.RECIPES)}.", show_default="tied")
    ] = None,
    steps: Annotated[int | None, Option(min=1, max=10**9, help="Optimiser steps.", show_default="2000 or 3000")] = None,
    atoms: Annotated[int | None, Option(min=1, help="Filters to learn.", show_default="256; conv-psd 16")] = None,
    patch: Annotated[int | None, Option(min=2, help="Side of a patch.", show_default="12; conv-psd 25")] = None,
    lam: Annotated[float | None, Option(help="Higher gives sparser codes.", show_default="by model")] = None,
    k: Annotated[int | None, Option(min=1, help="topk: active units.", show_default="atoms / 16")] = None,
    kernel: Annotated[int | None, Option(min=1, help="conv-psd: side of a filter.", show_default="9")] = None,
    color: Annotated[bool | None, Option("--color", help="Learn colour filters.")] = None,
    whiten: Annotated[bool | None, Option(help="Whiten the data.", show_default="images only")] = None,
    samples: Annotated[int | None, Option(min=10, help="Patches to draw from images.", show_default="50000")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Samples a step.", show_default="256; conv-psd 16")] = None,
    rate: Annotated[float | None, Option(help="Adam's first learning rate.", show_default="by model")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Fixes every draw.", show_default="0")] = None,
    device: Annotated[str | None, Option(help="cpu, gpu, gpu:1 and so on.", show_default="a GPU if any")] = None,
    devices: Annotated[str | None, Option(help="Split batches over 'all' devices, or gpu:0,gpu:1.")] = None,
    coordinator: Annotated[str | None, Option(help="Several machines: HOST:PORT of process 0.")] = None,
    num_processes: Annotated[int | None, Option(min=1, help="Several machines: how many processes.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="Several machines: this one's number.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(min=1, help="Steps between checkpoints.", show_default="5 s")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in the folder.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")] = False,
) -> None:
    """Learn a tied or sparse autoencoder, or a dictionary, from images or arrays."""
    _require_free(out, resume, overwrite, is_writer=not process_id)
    options = {"model": model, "steps": steps, "atoms": atoms, "patch": patch, "lam": lam, "k": k, "kernel": kernel}
    options |= {"color": color, "whiten": whiten, "samples": samples, "batch_size": batch_size, "rate": rate}
    options |= {"seed": seed, "data": [str(path.absolute()) for path in data] if data else None}  # type: ignore[dict-item]
    given = settings.resolve(options, out, resume)
    paths = data or list(map(Path, given.get("data", [])))
    files = data_files(paths)
    if taken := [out / name for name in runs.FILES if is_among(out / name, files)]:
        raise ValueError(f"The run would overwrite the data in {taken[0]}. Choose another --out.")
    source = open_data(files) if paths else bundled_photos()
    chosen = settings.with_defaults(given, not isinstance(source, Rows))

    cluster.keep_to(device)
    cluster.join(coordinator, num_processes, process_id)
    home, spread = cluster.choose(device, devices)
    fixed = {name: value for name, value in chosen.items() if name not in ("steps", "data")}
    cluster.require_agreement([sorted(fixed.items()), chosen["steps"], checkpoint_every, datasets.outline(source)])
    dataset, pipeline = _prepare(source, chosen)

    is_writer = jax.process_index() == 0
    if is_writer:
        out.mkdir(parents=True, exist_ok=True)
        for name in runs.FILES:
            remove_leftovers(out / name)
            if overwrite:
                (out / name).unlink(missing_ok=True)
    fixed["the checksum of the data"] = dataset.checksum
    checkpoint = Checkpoint(out / runs.CHECKPOINT, checkpoint_every, seconds=5, resume=resume, settings=fixed)

    def announce(progress: Progress) -> None:
        """The checkpoint, if any, has been accepted, so the settings may now replace the earlier ones."""
        if progress.step > chosen["steps"]:
            raise ValueError(f"Cannot resume {out} to --steps {chosen['steps']}: it has taken {progress.step}.")
        if is_writer:
            (out / runs.METRICS).unlink(missing_ok=True)
            write_json(out / runs.SETTINGS, chosen)
        origin = datasets.describe(source) if paths else "the bundled photos"
        start = f", from step {progress.step}" if progress.step else ", with nothing to resume" if resume else ""
        say(f"Training {chosen['model']} on {len(dataset.training):,} samples from {origin}{start}.")

    result = _fit(to(pipeline, home), dataset, chosen, [checkpoint, AtStart(announce)], spread)
    trained = result.model
    if is_writer:
        reports.report(out, to(trained, home or jax.local_devices()[0]), result, dataset)


def _require_free(out: Path, resume: bool, overwrite: bool, is_writer: bool) -> None:
    if resume and overwrite:
        raise ValueError("Give --resume or --overwrite, not both.")
    if (existing := next(path for path in (out, *out.absolute().parents) if path.exists())) and not existing.is_dir():
        raise ValueError(f"--out must be a folder, but {existing} is a file.")
    earlier = [name for name in runs.FILES if (out / name).exists()]
    if is_writer and earlier and not (resume or overwrite):
        raise ValueError(f"{out} already holds a run's {earlier[0]}. Pass --resume, another --out, or --overwrite.")
    if is_writer and resume and runs.MODEL in earlier and runs.CHECKPOINT not in earlier:
        raise ValueError(f"{out} holds a model but no checkpoint to resume from. Pass --overwrite to replace it.")


def _prepare(source: Any, chosen: dict[str, Any]) -> tuple[datasets.Dataset, Pipeline]:
    is_matrix = isinstance(source, Rows)
    features = source.shape[1] if is_matrix else chosen["patch"] ** 2 * (3 if chosen["color"] else 1)
    if chosen["whiten"] and features > recipes.MAX_WHITENED_FEATURES:
        raise ValueError(
            f"Whitening takes at most {recipes.MAX_WHITENED_FEATURES} features, but a sample has {features}. "
            f"Pass --no-whiten{'' if is_matrix else ', or lower --patch'}."
        )
    if max(features, chosen["batch_size"]) * chosen["atoms"] > MAX_WEIGHTS:
        raise ValueError(f"--atoms {chosen['atoms']} needs arrays of more than {MAX_WEIGHTS:,} values. Lower it.")
    if is_matrix:
        dataset = datasets.from_matrix(source)
    else:
        dataset = datasets.from_images(source, chosen["patch"], chosen["color"], chosen["samples"], chosen["seed"])
    try:
        preprocess = recipes.fit_preprocessor(dataset.fitting, dataset.sample_shape, chosen["whiten"])
    except ValueError as error:
        raise DataError(f"{datasets.describe(source)}, read as float32: {error}") from None
    options = {name: chosen.get(name, 0) for name in ("atoms", "lam", "k", "kernel", "seed")}
    flat = flatten(recipes.build(chosen["model"], preprocess, dataset.fitting, **options))
    # Different machines may round the preprocessing differently.
    return dataset, unflatten(flat.layout, jax.device_put(from_first(flat.arrays)))


def _fit(
    pipeline: Pipeline, dataset: datasets.Dataset, chosen: dict[str, Any], callbacks: list[Any], devices: Any
) -> Progress:
    rows, features = dataset.training.shape
    size = min(chosen["batch_size"], rows)
    window = None if isinstance(dataset.training, np.ndarray) else max(size, _WINDOW_VALUES // features)
    loader = DataLoader(
        dataset.training, batch_size=size, shuffle=True, seed=chosen["seed"], drop_last=True, window=window
    )
    atom_size = math.prod(pipeline.model.atoms.shape) // chosen["atoms"]
    log = throttle(lambda progress: say(f"step {progress.step}/{progress.total}, loss {progress.loss:.4g}"), 2)
    try:
        return run_training(
            Pipeline.loss,
            pipeline,
            loader,
            recipes.optimizer(chosen["rate"], atom_size),
            steps=chosen["steps"],
            callbacks=callbacks if sys.stderr.isatty() else [*callbacks, log],
            devices=devices,
        )
    except (KeyboardInterrupt, SystemExit):
        if (path := callbacks[0].path).exists():
            say(f"The run is saved in {path}. Pass --resume to go on.")
        raise
