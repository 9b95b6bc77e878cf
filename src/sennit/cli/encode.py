"""`sennit encode`."""

import functools
import math
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from typer import Argument, Option

from sennit.cli import flags, outputs, runs
from sennit.cli.messages import say, warn
from sennit.data.errors import DataError
from sennit.data.folders import data_files
from sennit.data.opening import open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.recipes.preprocessing import pixel_range
from sennit.recipes.samplers import sampler_for
from sennit.training.batches import in_blocks
from sennit.unsup.models.pipeline import Pipeline

_VALUES_AT_ONCE = 1 << 19


def encode(
    model: flags.ModelPath,
    data: Annotated[list[Path], Argument(help="Images, folders of them, or arrays.")],
    out: Annotated[Path, Option(help="For the codes of each row or patch, in order: .npy, or .npz for CSR.")],
    exact: Annotated[bool, Option("--exact", help="Use the solver in place of the encoder.")] = False,
    stride: Annotated[int | None, Option(min=1, help="Pixels between patches.", show_default="the patch")] = None,
    rows: flags.AsRows = None,
    device: flags.Device = None,
    deterministic: flags.Deterministic = None,
) -> None:
    """Write the codes of some data."""
    if deterministic:
        cluster.make_deterministic()
    cluster.keep_to(device)
    model = runs.model_file(model)
    pipeline = to(runs.load_pipeline(model), device)
    sample_shape = pipeline.preprocess.sample_shape
    as_rows = len(sample_shape) == 1 if rows is None else rows
    files = data_files(data, skip=runs.files_of_run, rows=as_rows)
    outputs.require_writable(out, files)
    sampler = sampler_for(open_data(files, rows=as_rows))
    if rows:
        sampler.require_use_for("sequences", wanted_by="--rows")
    if stride:
        sampler.require_use_for("stride")

    features = math.prod(sample_shape)
    codes_of = functools.partial(jax.jit(Pipeline.infer if exact else Pipeline.encode), pipeline)
    code = jax.eval_shape(codes_of, np.zeros((1, features), np.float32))
    size = max(1, _VALUES_AT_ONCE // max(code.size, features))
    count, widest = 0, 0.0
    with outputs.writing(out, code.shape[1:]) as append:
        for samples in sampler.stream(sample_shape, stride, size):
            codes = in_blocks(codes_of, samples, size)
            _require_finite(codes, count, sampler.name)
            append(codes)
            count += len(samples)
            widest = max(widest, float(samples.max()) - float(samples.min()))
    _warn_of_units(pipeline, widest)
    say(f"Wrote codes of shape {(count, *code.shape[1:])} to {out}, with {model}.")


def _require_finite(codes: np.ndarray, first: int, name: str) -> None:
    if not np.isfinite(codes).all():
        sample = first + np.argwhere(~np.isfinite(codes))[0, 0]
        raise DataError(f"{name}: sample {sample} has values too large for the model.")


def _warn_of_units(pipeline: Pipeline, span: float) -> None:
    usual = pixel_range(pipeline.preprocess)
    if usual and not usual / 10 < span < usual * 10:
        warn(f"these pixels span {span:.3g}, but the model's spanned {usual:.3g}. Check the units.")
