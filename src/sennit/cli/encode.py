"""`sennit encode`."""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array
from typer import Argument, Option

from sennit.cli import flags, outputs
from sennit.cli.messages import say, warn
from sennit.cli.models import files_of_models, open_model
from sennit.data.folders import data_files, warn_if_out_of_order
from sennit.data.opening import open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.preprocessing import pixel_range
from sennit.unsup.fit.samplers import sampler_for
from sennit.unsup.fit.sparse_rows import as_csr, compact_codes, padded


def encode(
    model: flags.ModelPath,
    data: Annotated[list[Path], Argument(help="Images, arrays, tables or folders.")],
    out: Annotated[Path, Option(help="For a code a row or patch: .npy, .npz (CSR), .csv, .tsv or .parquet.")],
    exact: Annotated[bool, Option("--exact", help="Use the solver in place of the encoder.")] = False,
    missing: Annotated[bool, Option("--missing", help="Solve for codes from the cells that are not empty.")] = False,
    stride: Annotated[int | None, Option(min=1, help="Pixels between patches.", show_default="the patch")] = None,
    rows: flags.AsRows = None,
    device: flags.Device = None,
    deterministic: flags.Deterministic = None,
) -> None:
    """Write the codes of some data."""
    if deterministic:
        cluster.make_deterministic()
    cluster.keep_to(device)
    pipeline, model = open_model(model)
    pipeline = to(pipeline, device)
    sample_shape = pipeline.preprocess.sample_shape
    as_rows = len(sample_shape) == 1 if rows is None else rows
    files = data_files(data, skip=files_of_models, rows=as_rows)
    outputs.require_writable(out, files)
    warn_if_out_of_order(files)
    opened = open_data(files, rows=as_rows, columns=pipeline.preprocess.columns, missing="keep" if missing else "error")
    sampler = sampler_for(opened)
    if rows:
        sampler.require_use_for("sequences", wanted_by="--rows")
    if stride:
        sampler.require_use_for("stride")

    method = Pipeline.infer if exact else Pipeline.encode
    codes_of = functools.partial(jax.jit(_infer_from_known if missing else method), pipeline)
    code = jax.eval_shape(codes_of, np.zeros((1, math.prod(sample_shape)), np.float32))
    form = outputs.RowForm(code.shape[1:], "unit")
    blocks = _warning_of_units(sampler.blocks(sample_shape, stride), pixel_range(pipeline.preprocess))
    has_sparsifier = getattr(pipeline.model, "sparsifier", None) is not None
    if has_sparsifier and len(form.shape) == 1 and not (exact or missing):
        count = outputs.write_blocks(out, form, _sparse_codes(pipeline, blocks, form.shape[0]), sampler.name)
    else:
        count = outputs.write_results(out, form, codes_of, blocks, sampler.name)
    say(f"Wrote codes of shape {(count, *form.shape)} to {out}, with {model}.")


def _infer_from_known(pipeline: Pipeline, rows: jax.Array) -> jax.Array:
    return pipeline.infer(rows, known=~jnp.isnan(rows))


def _sparse_codes(pipeline: Pipeline, blocks: Iterable[np.ndarray], n_code: int) -> Iterator[csr_array]:
    codes_of = jax.jit(compact_codes)
    for rows, size in outputs.of_one_size(blocks, lambda width: rows_at_once(max(n_code, width))):
        yield as_csr(codes_of(pipeline, padded(rows, size)))[: len(rows)]


def _warning_of_units(blocks: Iterable[np.ndarray], usual: float | None) -> Iterator[np.ndarray]:
    """The same blocks, and then a warning if they are of pixels whose range is far from the `usual` one."""
    span = 0.0
    for block in blocks:
        if usual and block.size:
            span = max(span, float(block.max()) - float(block.min()))
        yield block
    if usual and not usual / 10 < span < usual * 10:
        warn(f"these pixels span {span:.3g}, but the model's spanned {usual:.3g}. Check the units.")
