"""`fit`: the training of `sennit train`."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sennit.core.random import resume_stream, stream_position
from sennit.core.surgery import replace
from sennit.core.traversal import flatten, unflatten
from sennit.data.hookpoints import folder_of_layer
from sennit.devices import cluster
from sennit.devices.meshes import DeviceRow, making_on
from sennit.devices.placement import to
from sennit.devices.processes import from_first
from sennit.devices.shards import fetched, is_cut
from sennit.files.run_settings import carried_over
from sennit.training.callbacks import AtStart, Callback, throttle
from sennit.training.checkpoints import Checkpoint
from sennit.training.loop import under_way
from sennit.training.progress import Progress
from sennit.unsup.fit import resources, runs, scaling
from sennit.unsup.fit.continuing import CheckpointAfter, require_same_data, with_weights_of
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.defaults import DEFAULT_MODEL, choose
from sennit.unsup.fit.metrics import GAIN, splice_summary
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.results import write_results
from sennit.unsup.fit.settings import PATHS, Settings, checked
from sennit.unsup.fit.training_data import layers_of, open_inputs, recorded

_SECONDS_BETWEEN_CHECKPOINTS = 5
_SECONDS_BETWEEN_LINES = 2
_STEPS_IN_LAST_LOSS = 100
_NEXT_TO_NOTHING = 0.01

_log = logging.getLogger("sennit")


class _LeftOut(str):
    """A default that gives way to the setting of a run that is resumed."""


_DEFAULT_MODEL = _LeftOut(DEFAULT_MODEL)


@dataclasses.dataclass(frozen=True)
class Run:
    """What `fit` returns.

    Attributes:
        model: The trained model behind its preprocessing, as `sn.load` gives it from `model.safetensors`. With
            `shard`, it still lies in its shards.
        metrics: The figures on held-out data, as in `metrics.json`.
        losses: The loss at each step.
        settings: Every option that was in use, as in `settings.json`.
    """

    model: Pipeline = dataclasses.field(repr=False)
    metrics: dict[str, float]
    losses: np.ndarray = dataclasses.field(repr=False)
    settings: dict[str, Any]


def fit(
    data: Any = None,
    model: str = _DEFAULT_MODEL,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int | None = None,
    device: Any = None,
    devices: Any = None,
    shard: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    progress_bar: bool | None = None,
    **options: Any,
) -> Any:
    """Learn a sparse autoencoder or a dictionary, with preprocessing and defaults that suit the data.

    This is `sennit train`, whose flags are these arguments. It reports to the logger `"sennit"`.

    Args:
        data: An array, a data frame, one path or several, or what `open_data` or `interpret.activations` returns.
            By default, six photos.
        model: `"tied"`, `"topk"`, `"batch-topk"`, `"jumprelu"`, `"gated"`, `"relu"`, `"dictionary"`, `"psd"` or
            `"conv-psd"`. For a stream of activations the default is `"topk"`.
        out: A folder for the model, its figures, pictures and checkpoints. Without one, nothing is written.
        resume: Go on with the run in `out`, with its own settings for those that are left out.
        overwrite: Replace the run in `out`, once this one has ended well.
        checkpoint_every: Steps between checkpoints, besides one every five seconds, or less often if they are large.
        device: Where to train, such as `"cpu"` or `"gpu:1"`. By default, a GPU if there is one.
        devices: Devices to split each batch over, or `"all"`.
        shard: Split the weights and the optimiser's state over them too.
        coordinator: For several machines, `HOST:PORT` of process 0.
        num_processes: For several machines, how many processes there are.
        process_id: For several machines, this one's number.
        progress_bar: By default there is one if standard error is a terminal.
        **options: The settings that `sennit train --help` lists, such as `atoms`, `lam`, `k`, `steps`, `rows`,
            `columns`, `precision` and `seed`. `validation`, `target` and `validation_target` take what `data` takes.
            `penalty` takes a `Penalty` in place of L1, and `start` the folder of an autoencoder to go on from.

    Returns:
        The finished `Run`, with its `.model` and `.metrics`. For a stream of several layers, a dict of one for each.

    Raises:
        FitError: If the model ends no better than the mean on held-out data.
        DataError: If the data cannot be used.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (500, 2)) @ jnp.array([[1.0, 2, 3, 4], [4, -3, 2, -1]])
        >>> run = sn.unsup.fit(x, "topk", atoms=8, k=2, steps=200)
        >>> run.metrics["variance_explained"] > 0.9, run.model.encode(x).shape
        (True, (500, 8))
    """
    options |= {"data": data, "model": None if isinstance(model, _LeftOut) else model}
    if options.get("start") is not None:
        options["start"] = str(Path(options["start"]).absolute())
    if out is None and (resume or overwrite or checkpoint_every):
        raise ValueError("`resume=True`, `overwrite=True` and `checkpoint_every=` need a folder. Pass `out=`.")
    processes = coordinator, num_processes, process_id
    how = _How(resume, overwrite, checkpoint_every, device, devices, shard, processes, progress_bar)
    parts = _by_layer(options, None if out is None else Path(out))

    with contextlib.ExitStack() as stack:
        if resume:  # A checkpoint would rewind the caller's `sn.seed` stream, from which no run draws.
            stack.callback(resume_stream, *stream_position())
        jobs = [_Job(stack.enter_context(contextlib.ExitStack()), *part, how) for part in parts.values()]
        _train_in_turns(jobs)
        runs_by_layer, failures = {}, []
        for name, job in reversed(list(zip(parts, jobs))):
            try:
                with job.stack:
                    runs_by_layer[name] = job.finish()
            except runs.FitError as error:  # The other layers' runs are still worth having.
                failures.append(error)
        if failures:
            raise failures[-1]
    return runs_by_layer[""] if len(parts) == 1 else {name: runs_by_layer[name] for name in parts}


class _How(NamedTuple):
    """The arguments of `fit` that are no settings."""

    resume: bool
    overwrite: bool
    checkpoint_every: int | None
    device: Any
    devices: Any
    shard: bool
    processes: tuple[str | None, int | None, int | None]
    progress_bar: bool | None


def _by_layer(options: dict[str, Any], out: Path | None) -> dict[str, tuple[dict[str, Any], Path | None]]:
    """The options and the folder of each run. Only a stream of several layers makes more than one."""
    layers, validation = (layers_of(options.get(name)) for name in ("data", "validation"))
    if layers is None:
        return {"": (options, out)}
    if validation and len(validation) != len(layers):
        raise ValueError(f"The data has {len(layers)} layers, but `validation=` has {len(validation)}.")
    parts = {}
    for layer in layers:
        name = str(layer.hookpoint.layer) if len(layers) > 1 else ""
        streams = {"data": layer, **({"validation": validation[layer.index]} if validation else {})}
        parts[name] = {**options, **layer.options(), **streams}, out and folder_of_layer(out, name)
    return parts


class _Job:
    """One run, from its options to its results. It holds its folder until `stack` is closed."""

    def __init__(self, stack: contextlib.ExitStack, options: dict[str, Any], out: Path | None, how: _How) -> None:
        sources = {name: options[name] for name in PATHS if options.get(name) is not None}
        given = checked(options | {name: recorded(source) for name, source in sources.items()})
        coordinator, _, process_id = how.processes
        folder = None
        if out is not None:
            opened = runs.opened(out, given, resume=how.resume, overwrite=how.overwrite, is_writer=not process_id)
            folder = stack.enter_context(opened)
        options = dict(folder.options) if folder else given
        inputs = open_inputs(sources, options, folder)
        recipe, settings = choose(options, inputs.training)
        scaling.require_possible(settings, inputs.training.sample_shape(settings))

        if settings.deterministic:
            cluster.make_deterministic()
        placement = resources.start_devices(how.device, how.devices, *how.processes)
        cluster.require_agreement([settings.fixed(), settings.steps, how.checkpoint_every, how.shard, inputs.outline()])
        shards = resources.count_shards(settings, placement, bool(how.devices or coordinator)) if how.shard else 1
        resources.require_room(recipe, settings, inputs.training, placement, shards)

        dataset = inputs.training.dataset(settings, inputs.validation)
        resources.warn_of_batch_size(given, settings, dataset, placement)
        self.stack, self._how, self._folder, self._placement, self._shards = stack, how, folder, placement, shards
        self._recipe, self._settings, self._dataset = recipe, settings, dataset

    @contextlib.contextmanager
    def under_way(self, *, is_first: bool) -> Iterator[tuple[Progress[Pipeline], Iterator[None]]]:
        """The run and its steps. Of several that take turns, only the first shows its progress."""
        settings, dataset, folder, placement = self._settings, self._dataset, self._folder, self._placement
        with making_on(DeviceRow(placement.spread or [], True) if self._shards > 1 else None):
            pipeline, callbacks = self._recipe.pipeline(settings, dataset), [_announcement(folder, settings, dataset)]
        if dataset.stream:
            pipeline = replace(pipeline, "model.hookpoint", dataset.stream.hookpoint)
        if folder:
            pipeline, checkpoint = _with_checkpoint(folder, pipeline, settings, dataset, self._how.checkpoint_every)
            callbacks.insert(0, checkpoint)
        has_bar = sys.stderr.isatty() if self._how.progress_bar is None else self._how.progress_bar
        if is_first and not has_bar:
            callbacks.append(throttle(_say_step, _SECONDS_BETWEEN_LINES))
        pipeline = _of_first_process(pipeline)
        loss, batches, optimizer = self._recipe.training(settings, pipeline, dataset)
        with under_way(
            loss,
            pipeline if placement.spread else to(pipeline, placement.home),
            batches,
            optimizer,
            steps=settings.steps,
            callbacks=callbacks,
            progress_bar=is_first and has_bar,
            devices=placement.spread,
            shard=self._shards > 1,
        ) as (self._progress, pauses):
            yield self._progress, pauses

    def finish(self) -> Run:
        """Judge the trained model, and write it."""
        recipe, settings, dataset = self._recipe, self._settings, self._dataset
        folder, progress = self._folder, self._progress
        trained = recipe.trained(settings, progress.trainer)
        if not any(map(is_cut, flatten(trained).arrays)):
            trained = to(trained, self._placement.home)
        trained = recipe.finished(settings, trained, dataset)
        metrics = recipe.metrics(settings, trained, dataset) | {
            "loss": float(progress.losses[-_STEPS_IN_LAST_LOSS:].mean()),
            "steps": progress.step,
            "training_samples": dataset.size,
            "held_out_samples": len(dataset.held_out),
            "outliers": dataset.outliers,
        }
        _judge(trained, metrics, settings, f" of {dataset.name}" if dataset.stream else "")
        of_host = dataset.stream.host_figures(trained) if dataset.stream else {}
        metrics |= of_host
        if folder:
            # Activations have no picture worth looking at.
            names = write_results(folder, trained, metrics, progress.losses, dataset, draws_model=not settings.rows)
            if folder.is_writer:
                _log.info(f"Wrote {', '.join(names)} in {folder.out}.")
        if of_host:
            _log.info(splice_summary(of_host))
        if self._how.device is None and not self._placement.spread:
            trained = _uncommitted(trained)
        return Run(trained, metrics, progress.losses, settings.options())


def _train_in_turns(jobs: list[_Job]) -> None:
    """The run that is furthest behind goes next, so that all draw on the same rows of a stream."""
    with contextlib.ExitStack() as stack:
        going = [stack.enter_context(job.under_way(is_first=job is jobs[0])) for job in jobs]
        while going:
            behind = min(going, key=lambda run: run[0].step)
            if next(behind[1], "ended") is not None:
                going.remove(behind)


def _uncommitted(pipeline: Pipeline) -> Pipeline:
    """As `load` gives it, so that it goes wherever its input lies."""
    flat = flatten(pipeline)
    return unflatten(flat.layout, jax.device_put(fetched(flat.arrays)))


def _of_first_process(pipeline: Pipeline) -> Pipeline:
    """Different machines may round the preprocessing differently."""
    flat = flatten(pipeline)
    arrays = [array if is_cut(array) else jax.device_put(from_first(jax.device_get(array))) for array in flat.arrays]
    return unflatten(flat.layout, arrays)


def _with_checkpoint(
    folder: runs.RunFolder, pipeline: Pipeline, settings: Settings, dataset: Dataset, every: int | None
) -> tuple[Pipeline, Callback]:
    """The model to begin with, and the callback that saves the run and resumes it."""
    checksums = {f"the checksum of the {name}": side.checksum for name, side in zip(("data", "target"), dataset.sides)}
    options: dict[str, Any] = {"seconds": _SECONDS_BETWEEN_CHECKPOINTS, "settings": settings.fixed() | checksums}
    folder.prepare()
    earlier = carried_over(folder.checkpoint) if folder.resumes and folder.is_writer else None
    if not from_first(np.array(earlier is not None)):
        return pipeline, Checkpoint(folder.checkpoint, every, resume=folder.resumes, **options)
    pipeline = _uncommitted(pipeline)  # A run of an earlier release is carried over whole.
    if earlier:
        if dataset.origin is None:  # The checksum is of the centred rows.
            require_same_data(earlier, checksums, folder.checkpoint)
        pipeline = with_weights_of(pipeline, earlier.model)
    return pipeline, CheckpointAfter(earlier, folder.checkpoint, every, resume=True, **options)


def _announcement(folder: runs.RunFolder | None, settings: Settings, dataset: Dataset) -> Callback:
    def begin(progress: Progress[Pipeline]) -> None:
        news = f"Training {settings.model} on {dataset.size:,} samples from {dataset.name}"
        if folder:
            if progress.step > settings.steps:
                raise ValueError(
                    f"Cannot resume {folder.out} to `steps={settings.steps}`: it has taken {progress.step}."
                )
            folder.begin(settings)
            if progress.step:
                news += f", from step {progress.step}"
            elif folder.resumes:
                news += ", with nothing to resume"
            if folder.folder != folder.out and (folder.out / runs.SETTINGS).exists():
                news += f", to replace the run in {folder.out}"
        _log.info(f"{news}.")

    return AtStart(begin)


def _say_step(progress: Progress[Pipeline]) -> None:
    _log.info(f"step {progress.step}/{progress.total}, loss {progress.loss:.4g}")


def _judge(trained: Pipeline, metrics: dict[str, float], settings: Settings, of_data: str) -> None:
    explained = metrics["variance_explained"]
    advice = "Try more `steps=`, or a lower `lam=`" + ("." if settings.rate is None else " or `rate=`.")
    if not metrics.pop(GAIN) > 0:
        raise runs.FitError(
            f"The model is no better than the mean: it explains {explained:.1%} of the held-out variance. {advice}",
            trained,
        )
    _log.info(
        f"On held-out data{of_data}: {explained:.1%} of the variance explained, with {metrics['l0']:.1f} active units "
        f"a sample (L0). {metrics['dead_fraction']:.1%} of the units are dead."
    )
    if explained < _NEXT_TO_NOTHING:
        _log.warning(f"The model explains next to nothing. {advice}")
