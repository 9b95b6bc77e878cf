"""`sennit inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from sennit.cli.messages import printable
from sennit.cli.runs import model_file
from sennit.core.arrays import signature
from sennit.core.summary import describe
from sennit.files.container import interpreting, read_file
from sennit.files.encoding import decode


def inspect(model: Annotated[Path, Argument(help="A model file or a checkpoint, or the folder of a run.")]) -> None:
    """Show a model's layers, shapes and ties."""
    path = model_file(model)
    tensors, document = read_file(path)
    if document is None:
        lines = ["Not written by Sennit.", *(f"{name}: {signature(array)}" for name, array in tensors.items())]
    else:
        with interpreting(path):
            lines = describe(decode(tensors, document)).split("\n")
            if "training" in document:
                lines.append(f"A checkpoint at step {document['training']['position'][0]}.")
    print("\n".join(map(printable, lines)))
