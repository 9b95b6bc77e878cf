"""`sennit decode`."""

import functools
from pathlib import Path
from typing import Annotated

import jax
from typer import Argument, Option

from sennit.cli import flags, outputs, runs
from sennit.cli.messages import say
from sennit.data.folders import data_files
from sennit.data.opening import open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.recipes.samplers import sampler_for
from sennit.unsup.models.pipeline import Pipeline


def decode(
    model: flags.ModelPath,
    codes: Annotated[list[Path], Argument(help="Files that `sennit encode` wrote, or others like them.")],
    out: Annotated[Path, Option(help="For the rows, in the data's units: .npy, .csv, .tsv or .parquet.")],
    device: flags.Device = None,
) -> None:
    """Turn codes back into rows."""
    cluster.keep_to(device)
    model = runs.model_file(model)
    pipeline = to(runs.load_pipeline(model), device)
    preprocess = pipeline.preprocess
    if len(preprocess.sample_shape) > 1:
        raise ValueError(f"{model} is a model of images, whose codes do not hold a patch's brightness and contrast.")
    files = data_files(codes, skip=runs.files_of_run, rows=True)
    outputs.require_writable(out, files)
    sampler = sampler_for(open_data(files, rows=True))

    units = len(pipeline.model.atoms)
    form = outputs.RowForm(preprocess.sample_shape, "feature", preprocess.columns)
    rows_of = functools.partial(jax.jit(Pipeline.decode), pipeline)
    count = outputs.write_results(out, form, rows_of, sampler.blocks((units,), None), sampler.name)
    say(f"Wrote rows of shape {(count, *form.shape)} to {out}, with {model}.")
