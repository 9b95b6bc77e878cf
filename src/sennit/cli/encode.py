"""`sennit encode`."""

import functools
import math
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from typer import Argument, Option

from sennit.cli import cluster, datasets
from sennit.cli.messages import say
from sennit.core.placement import to
from sennit.io.container import replacing
from sennit.io.models import load
from sennit.io.sources import open_data
from sennit.unsup.pipeline import Pipeline
from sennit.unsup.recipes import padded_call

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
    pipeline = load(model / "model.safetensors" if model.is_dir() else model)
    if not isinstance(pipeline, Pipeline):
        raise ValueError(f"{model} holds a {type(pipeline).__name__}, not a model from `sennit train`.")
    source, shape = open_data(data), pipeline.preprocess.sample_shape
    if out.exists() and any(
        out.resolve().is_relative_to(path.resolve()) for path in data if path.is_file() or hasattr(source, "names")
    ):
        raise ValueError(f"--out {out} would overwrite the data.")
    run = functools.partial(jax.jit(Pipeline.infer if exact else Pipeline.encode), to(pipeline, device))
    code = jax.eval_shape(run, np.zeros((1, math.prod(shape)), np.float32))
    size, count = max(1, _VALUES_AT_ONCE // max(code.size, math.prod(shape))), 0
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary, temporary.open("wb") as file:

        def write_header() -> None:
            # NumPy leaves room in the header for the first axis to grow.
            file.seek(0)
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": (count, *code.shape[1:])}
            )

        write_header()
        for rows in datasets.stream(source, shape, stride, size):
            file.write(padded_call(run, rows, size).astype("<f4").tobytes())
            count += len(rows)
        write_header()
    say(f"Wrote codes of shape {(count, *code.shape[1:])} to {out}.")
