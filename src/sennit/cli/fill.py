"""`sennit fill`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli.messages import say
from sennit.unsup.preprocessing.table_filling import fill_file


def fill(
    data: Annotated[Path, Argument(help="A table or a matrix: .csv, .tsv, .txt, .xlsx, .parquet or .npy.")],
    out: Annotated[Path, Option(help="For the copy, in the same format.")],
    columns: Annotated[list[str] | None, Option(help="The columns to use and fill, as a,b,c.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Columns to leave alone, as a,b,c.")] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the known cells on which the error is measured.")] = 0,
) -> None:
    """Fill a table's empty cells, and leave all others as they are."""
    cells, error = fill_file(data, out, columns=columns or None, exclude=exclude or (), seed=seed)
    if not cells:
        say(f"{data} has no empty cell to fill, so {out} is a copy of it.")
        return
    say(f"Filled {cells:,} {'cell' if cells == 1 else 'cells'}, and wrote {out}.")
    if math.isnan(error):
        say("Too few cells are known to measure the error.")
    else:
        say(f"On hidden known cells, the error is {error:.2g} standard deviations. A column's mean scores about 1.")
