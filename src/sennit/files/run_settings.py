"""A run's `settings.json`, and what can be kept of a run that an earlier release began."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sennit.core.constants import Constant
from sennit.files.container import FORMAT_VERSION, FormatError, JsonObject, interpreting, read_file
from sennit.files.encoding import decode, decode_array
from sennit.files.migrate import migrate
from sennit.files.models import load
from sennit.files.writing import write_json

# The first release wrote no version here, and the second wrote 2.
_VERSION = 3
_CHECKPOINT = "checkpoint.safetensors"


class CarriedOver(NamedTuple):
    """What goes on of a run whose model, optimiser or batches may not be today's."""

    model: Any
    losses: np.ndarray
    optimizer: list[np.ndarray]
    checksums: dict[str, int]


def write_settings(path: Path, settings: JsonObject) -> None:
    """Write the settings, with their version."""
    write_json(path, settings | {"version": _VERSION})


def read_settings(path: Path) -> JsonObject:
    """The settings, as they would be written today."""
    try:
        settings = dict(json.loads(path.read_bytes()))
        version = settings.pop("version", 1)
        is_newer = version > _VERSION
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged ({error!r}). Remove it and give the options again.") from None
    if is_newer:
        raise FormatError(f"{path.parent} was written by a newer Sennit. Upgrade Sennit to resume it.")
    return settings if version == _VERSION else _migrated(settings, path.with_name(_CHECKPOINT))


def carried_over(checkpoint: Path) -> CarriedOver | None:
    """None if there is no checkpoint, or if it can be resumed exactly."""
    if not checkpoint.exists():
        return None
    contents = read_file(checkpoint, mapped=True)
    if contents.document is None or contents.document["version"] == FORMAT_VERSION:
        return None
    with interpreting(checkpoint):
        tensors, training = contents.tensors, contents.document["training"]
        settings, losses = training["settings"], decode_array(training["losses"], tensors)
        optimizer = [decode_array(entry, tensors) for entry in training["optimizer"].values()]
    checksums = {name: value for name, value in settings.items() if name.startswith("the checksum")}
    # It was taken over the complete rows alone.
    checksums = {} if settings.get("missing") else checksums
    return CarriedOver(load(checkpoint), np.array(losses), list(map(np.array, optimizer)), checksums)


def _migrated(settings: JsonObject, checkpoint: Path) -> JsonObject:
    if settings.get("model") == "dictionary":  # It was trained by Adam.
        settings.pop("rate", None)
    if "patch" in settings:
        return settings
    # Tables were not standardised by default, and a column of identifiers was a feature.
    columns = _columns_of(checkpoint) if checkpoint.exists() else []
    return {"standardize": False, **({"columns": columns} if columns else {}), **settings}


def _columns_of(checkpoint: Path) -> list[str]:
    tensors, document = migrate(checkpoint, read_file(checkpoint))
    if document is None:
        return []
    with interpreting(checkpoint):
        nodes = decode(tensors, document).layout.nodes.items()
        return [node.value for at, node in nodes if at.startswith("preprocess.columns[") and isinstance(node, Constant)]
