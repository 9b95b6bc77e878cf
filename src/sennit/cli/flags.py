"""The flags that several commands share, and the text that `--help` shows for defaults."""

import collections
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.recipes.table import RECIPES

ModelPath = Annotated[Path, Argument(help="A model.safetensors from `sennit train`, or its folder.")]
AsRows = Annotated[bool | None, Option(help="Read (sequences, positions, width) as rows, not as pictures.")]
Device = Annotated[str | None, Option(help="cpu, gpu, gpu:1 and so on.", show_default="a GPU if any")]
Deterministic = Annotated[
    bool | None, Option("--deterministic", help="On a GPU, repeat a result bit for bit, at some cost in speed.")
]


def by_model(setting: str) -> str:
    """The usual default of a setting, and then the models that have another."""
    defaults = {model: recipe.defaults[setting] for model, recipe in RECIPES.items()}
    [(usual, _)] = collections.Counter(defaults.values()).most_common(1)
    exceptions = [f"{model} {value}" for model, value in defaults.items() if value != usual]
    return "; ".join([str(usual), *exceptions])
