"""The flags that several commands share, and `--help` by subject."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

ROWS_HELP = "Read (sequences, positions, width) as rows, not as pictures."
DEVICE_HELP = "cpu, gpu, gpu:1 and so on."
DETERMINISTIC_HELP = "On a GPU, use XLA's deterministic operations, which are slower."

ModelPath = Annotated[Path, Argument(help="A run, its model.safetensors, or a folder of SAELens or sparsify.")]
AsRows = Annotated[bool | None, Option(help=ROWS_HELP)]
Device = Annotated[str | None, Option(help=DEVICE_HELP, show_default="a GPU if any")]
Deterministic = Annotated[bool | None, Option("--deterministic", help=DETERMINISTIC_HELP)]


class CommandWithSubjects(TyperCommand):
    """Lists options under their `rich_help_panel`, which Typer does only where it may take help for markup."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        def subject(parameter: Any) -> str:
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            return getattr(parameter, "rich_help_panel", None) or usual

        for title, parameters in itertools.groupby(self.get_params(ctx), subject):
            with formatter.section(title):
                formatter.write_dl([record for each in parameters if (record := each.get_help_record(ctx))])
