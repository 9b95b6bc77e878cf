"""`sennit encode`."""

import functools
import math
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from typer import Argument, Option

from sennit.cli.messages import say
from sennit.cli.runs import model_file
from sennit.data.arrays import Rows
from sennit.data.sources import data_files, is_among, open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.files.models import load
from sennit.files.writing import growing_npy, remove_leftovers
from sennit.recipes import datasets
from sennit.recipes.kinds import pixel_range
from sennit.training.batches import in_blocks
from sennit.unsup.models.pipeline import Pipeline

_VALUES_AT_ONCE = 1 << 19


def encode(
    model: Annotated[Path, Argument(help="A model.safetensors from `sennit train`, or its folder.")],
    data: Annotated[list[Path], Argument(help="Images, folders of them, or arrays.")],
    out: Annotated[Path, Option(help="The .npy file to write: the codes of each row or patch, in order.")],
    exact: Annotated[bool, Option("--exact", help="Use the solver in place of the encoder.")] = False,
    stride: Annotated[int | None, Option(min=1, help="Pixels between patches.", show_default="the patch")] = None,
    device: Annotated[str | None, Option(help="cpu, gpu, gpu:1 and so on.", show_default="a GPU if any")] = None,
) -> None:
    """Write the codes of some data."""
    if out.suffix.lower() != ".npy" or out.is_dir():
        raise ValueError(f"--out must name a .npy file, got {out}.")
    cluster.keep_to(device)
    pipeline = load(model := model_file(model))
    if not isinstance(pipeline, Pipeline):
        raise ValueError(f"{model} holds a {type(pipeline).__name__}, not a model from `sennit train`.")
    files = data_files(data)
    if is_among(out, files):
        raise ValueError(f"--out {out} would overwrite the data, which includes every array in a folder of arrays.")
    source, shape, spread = open_data(files), pipeline.preprocess.sample_shape, 0.0
    if stride and isinstance(source, Rows):
        raise ValueError(f"--stride is for images, but {datasets.describe(source)} is a matrix.")
    run = functools.partial(jax.jit(Pipeline.infer if exact else Pipeline.encode), to(pipeline, device))
    code = jax.eval_shape(run, np.zeros((1, math.prod(shape)), np.float32))
    size, count = max(1, _VALUES_AT_ONCE // max(code.size, math.prod(shape))), 0
    out.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(out)
    with growing_npy(out, code.shape[1:]) as append:
        for rows in datasets.stream(source, shape, stride, size):
            codes = in_blocks(run, rows, size)
            if not np.isfinite(codes).all():
                bad = count + np.argwhere(~np.isfinite(codes))[0, 0]
                raise ValueError(f"{datasets.describe(source)}: sample {bad} has values too large for the model.")
            append(codes)
            count, spread = count + len(rows), max(spread, float(rows.max()) - float(rows.min()))
    if (usual := pixel_range(pipeline.preprocess)) and not usual / 10 < spread < usual * 10:
        say(f"sennit: warning: these pixels span {spread:.3g}, but the model's spanned {usual:.3g}. Check the units.")
    say(f"Wrote codes of shape {(count, *code.shape[1:])} to {out}, with {model}.")
