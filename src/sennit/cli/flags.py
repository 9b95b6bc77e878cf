"""The flags that several commands share, and `--help` by subject."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

ROWS_HELP = "Read (sequences, positions, width) as rows, not as pictures."
DEVICE_HELP = "cpu, gpu, gpu:1 and so on."
DETERMINISTIC_HELP = "On a GPU, use XLA's deterministic operations, which are slower."
HOST_HELP = "A model's name on Hugging Face's hub, or its folder."
LAYER_HELP = "N for the stream that leaves block N; a part, such as 3.mlp; or a module's path."
CONTEXT_HELP = "The most tokens in a sequence."
TRUST_HELP = "Run code that comes with the host."
TEXT_HELP = ".txt, .jsonl or .parquet files, or folders. For a vision model, pictures."

ModelPath = Annotated[Path, Argument(help="A run, its model.safetensors, or a folder of SAELens or sparsify.")]
AsRows = Annotated[bool | None, Option(help=ROWS_HELP)]
Device = Annotated[str | None, Option(help=DEVICE_HELP, show_default="a GPU if any")]
Deterministic = Annotated[bool | None, Option("--deterministic", help=DETERMINISTIC_HELP)]
Host = Annotated[str | None, Option(help=HOST_HELP, show_default="the run's")]
Layer = Annotated[str | None, Option(help=LAYER_HELP, show_default="the run's")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help=TRUST_HELP)]
MostTokens = Annotated[int | None, Option("--max-tokens", min=1, help="The most tokens to take from the text's start.")]
Text = Annotated[list[Path], Argument(help=TEXT_HELP)]


class CommandWithSubjects(TyperCommand):
    """Lists options under their `rich_help_panel`, which Typer does only where it may take help for markup."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        def subject(parameter: Any) -> str:
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            return getattr(parameter, "rich_help_panel", None) or usual

        for title, parameters in itertools.groupby(self.get_params(ctx), subject):
            with formatter.section(title):
                formatter.write_dl([record for each in parameters if (record := each.get_help_record(ctx))])
