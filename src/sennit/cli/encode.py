"""`sennit encode`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import flags, outputs
from sennit.cli.messages import say
from sennit.cli.models import files_of_models, open_model
from sennit.data.folders import data_files, warn_if_out_of_order
from sennit.data.opening import open_data
from sennit.data.rows import Rows
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.unsup.fit.encoding import Coder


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
    if rows and not isinstance(opened, Rows):
        raise ValueError(f"--rows is for a matrix, but {files[0]} holds images.")
    coder = Coder(pipeline, exact)
    form = outputs.RowForm(coder.code_shape, "unit")
    count = outputs.write_blocks(out, form, (block.codes for block in coder.blocks(opened, stride)), str(files[0]))
    say(f"Wrote codes of shape {(count, *form.shape)} to {out}, with {model}.")
