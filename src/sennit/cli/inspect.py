"""`sennit inspect`."""

from pathlib import Path
from typing import Annotated

from safetensors import SafetensorError, safe_open
from typer import Argument

from sennit.cli.messages import show
from sennit.core.summary import describe
from sennit.core.traversal import flatten
from sennit.data.readers.arrays import DTYPES
from sennit.files.container import interpreting
from sennit.files.encoding import decode, decode_array
from sennit.files.migrate import read_current
from sennit.unsup.fit.runs import model_file
from sennit.unsup.fit.saved_models import is_foreign
from sennit.unsup.sae.exchange.conversion import load_sae


def inspect(model: Annotated[Path, Argument(help="A model file or a checkpoint, or the folder of a run.")]) -> None:
    """Show a model's layers, shapes and ties."""
    if model.is_dir() and is_foreign(model):
        show(describe(flatten(load_sae(model))).split("\n"))
        return
    path = model_file(model)
    show(_foreign_tensors(path) or _structure(path))


def _foreign_tensors(path: Path) -> list[str] | None:
    """A table from the header alone, since another library's file may be huge, and hold types that NumPy lacks."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError):
        return None  # Reading it as a model gives the better message.
    if "sennit" in metadata or metadata.get("format") == "sennit":
        return None
    lines = ["Not written by Sennit."]
    for name, tensor in tensors.items():
        dtype = tensor.get_dtype()
        lines.append(f"{name}: {DTYPES.get(dtype, dtype)}{tensor.get_shape()}")
    return lines


def _structure(path: Path) -> list[str]:
    tensors, document = read_current(path)
    assert document is not None
    with interpreting(path):
        lines = describe(decode(tensors, document)).split("\n")
        if "training" in document:
            (step,) = document["training"]["state"]["step"]
            lines.append(f"A checkpoint at step {decode_array(step, tensors)}.")
    return lines
