"""`sennit decode`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import flags, outputs
from sennit.cli.messages import say, warn
from sennit.cli.models import files_of_models, open_model
from sennit.data.folders import data_files, warn_if_out_of_order
from sennit.data.opening import open_data
from sennit.devices import cluster
from sennit.devices.placement import to
from sennit.unsup.fit.encoding import Coder


def decode(
    model: flags.ModelPath,
    codes: Annotated[list[Path], Argument(help="Files that `sennit encode` wrote, or others like them.")],
    out: Annotated[Path, Option(help="For the rows, in the data's units: .npy, .csv, .tsv or .parquet.")],
    device: flags.Device = None,
) -> None:
    """Turn codes back into rows."""
    cluster.keep_to(device)
    pipeline, model = open_model(model)
    pipeline = to(pipeline, device)
    preprocess = pipeline.output
    if len(preprocess.sample_shape) > 1:
        raise ValueError(f"{model} is a model of images, whose codes do not hold a patch's brightness and contrast.")
    files = data_files(codes, skip=files_of_models, rows=True)
    outputs.require_writable(out, files)
    warn_if_out_of_order(files)
    opened = open_data(files, rows=True)

    if getattr(pipeline.model, "skip", None) is not None:
        warn("the model's skip connection needs its input, which codes do not hold, so these rows are without it.")
    form = outputs.RowForm(preprocess.sample_shape, "feature", preprocess.columns)
    count = outputs.write_blocks(out, form, Coder(pipeline).decoded(opened), str(files[0]))
    say(f"Wrote rows of shape {(count, *form.shape)} to {out}, with {model}.")
