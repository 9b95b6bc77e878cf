"""The flags that several commands share, and the text that `--help` shows for defaults."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.unsup.fit.table import DEFAULT_MODEL, RECIPES

ModelPath = Annotated[Path, Argument(help="A run, its model.safetensors, or a folder of SAELens or sparsify.")]
AsRows = Annotated[bool | None, Option(help="Read (sequences, positions, width) as rows, not as pictures.")]
Device = Annotated[str | None, Option(help="cpu, gpu, gpu:1 and so on.", show_default="a GPU if any")]
Deterministic = Annotated[
    bool | None, Option("--deterministic", help="On a GPU, use XLA's deterministic operations, which are slower.")
]


def by_model(setting: str) -> str:
    """A setting's default for the default model, and then the models that have another."""
    defaults = {model: recipe.defaults[setting] for model, recipe in RECIPES.items()}
    usual = defaults[DEFAULT_MODEL]
    exceptions = [f"{model} {value}" for model, value in defaults.items() if value != usual]
    return "; ".join([str(usual), *exceptions])
