"""`sennit encode` and `sennit decode`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import flags
from sennit.cli.messages import say
from sennit.data.folders import data_files
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.unsup.fit.code_files import decode_file, encode_file
from sennit.unsup.fit.saved_models import files_of_models, open_model


def encode(
    model: flags.ModelPath,
    data: Annotated[list[Path], Argument(help="Images, arrays, tables or folders.")],
    out: Annotated[Path, Option(help="For the codes: .npy, .npz (CSR), .csv, .tsv, .xlsx or .parquet.")],
    exact: Annotated[bool, Option("--exact", help="Use the solver in place of the encoder.")] = False,
    missing: Annotated[bool, Option("--missing", help="Take NaN in an array for an empty cell.")] = False,
    stride: Annotated[int | None, Option(min=1, help="Pixels between patches.", show_default="the patch")] = None,
    rows: flags.AsRows = None,
    device: flags.Device = None,
    deterministic: flags.Deterministic = None,
) -> None:
    """Write the codes of some data, with a table's other columns and each row's residual."""
    if deterministic:
        cluster.make_deterministic()
    cluster.keep_to(device)
    pipeline, model = open_model(model)
    as_rows = len(pipeline.preprocess.sample_shape) == 1 if rows is None else rows
    files = data_files(data, skip=files_of_models, rows=as_rows)
    shape = encode_file(to(pipeline, device), files, out, exact=exact, stride=stride, rows=rows, missing=missing)
    say(f"Wrote codes of shape {shape} to {out}, with {model}.")


def decode(
    model: flags.ModelPath,
    codes: Annotated[list[Path], Argument(help="Files that `sennit encode` wrote, or others like them.")],
    out: Annotated[Path, Option(help="For the rows, in the data's units: .npy, .csv, .tsv, .xlsx or .parquet.")],
    device: flags.Device = None,
) -> None:
    """Turn codes back into rows."""
    cluster.keep_to(device)
    pipeline, model = open_model(model)
    shape = decode_file(to(pipeline, device), data_files(codes, skip=files_of_models, rows=True), out)
    say(f"Wrote rows of shape {shape} to {out}, with {model}.")
