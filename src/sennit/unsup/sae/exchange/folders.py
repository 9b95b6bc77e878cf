"""Telling the formats apart, and writing a folder whole or not at all."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from sennit.files.container import FormatError, write_tensors
from sennit.files.writing import PathLike, new_folder, write_json
from sennit.unsup.sae.exchange import saelens, sparsify
from sennit.unsup.sae.exchange.reading import Arrays, Settings
from sennit.unsup.sae.exchange.weights import Contents, Weights

SETTINGS = "cfg.json"

# Neither format has ties, nor SAELens a gated transcoder. Their loaders pass over these notes in the file's header.
_TIE_NOTE = "encoder_is_tied"
_TRANSCODER_NOTE = "is_transcoder"
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")


class Format(NamedTuple):
    """The name of a library's file of tensors, and the two ways between its folder and `Weights`."""

    file: str
    read: Callable[[Settings, Arrays], Weights]
    written: Callable[[Weights], Contents]


FORMATS = {
    saelens.FORMAT: Format(saelens.FILE, saelens.read, saelens.written),
    sparsify.FORMAT: Format(sparsify.FILE, sparsify.read, sparsify.written),
}
FILES = (SETTINGS, *(format.file for format in FORMATS.values()))


def has_any(folder: Path) -> bool:
    """Whether a folder has a file of either format, or holds such folders."""
    return any((folder / name).is_file() for name in FILES) or any(folder.glob(f"*/{SETTINGS}"))


def read_folder(folder: PathLike) -> Weights:
    """The autoencoder in a folder of either format."""
    folder = Path(folder)
    format = _format_of(folder)
    settings, arrays = Settings(folder / SETTINGS), Arrays(folder / format.file)
    weights = format.read(settings, arrays)
    arrays.finish()
    with safetensors.safe_open(arrays.path, "numpy") as file:
        notes = file.metadata() or {}
    is_tied = _TIE_NOTE in notes and np.array_equal(weights.encoder.T, weights.atoms)
    return dataclasses.replace(
        weights, is_tied=is_tied, is_transcoder=weights.is_transcoder or _TRANSCODER_NOTE in notes
    )


def write_folder(folder: PathLike, weights: Weights, format: str) -> None:
    """Write a folder that is new or empty, in float32."""
    if format not in FORMATS:
        raise ValueError(f"The format must be {' or '.join(FORMATS)}, got {format!r}.")
    settings, tensors, others, module = FORMATS[format].written(weights)
    with np.errstate(over="ignore"):
        tensors = {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise ValueError(f"The model's {name} is not finite in float32, so {folder} is not written.")
    facts = {_TIE_NOTE: weights.is_tied, _TRANSCODER_NOTE: weights.is_transcoder}
    notes = {"format": "pt"} | {note: "true" for note, holds in facts.items() if holds}
    with new_folder(folder) as temporary:
        write_tensors(temporary / FORMATS[format].file, tensors, notes)
        for name, contents in {SETTINGS: settings, **others}.items():
            write_json(temporary / name, contents)
        # sparsify has one loader for a folder of these files, and others for a folder of folders named after modules.
        if module and module != Path(folder).name:
            (temporary / module).mkdir()
            for name in (SETTINGS, FORMATS[format].file):
                _link(temporary / name, temporary / module / name)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, target)


def _format_of(folder: Path) -> Format:
    if not folder.exists():
        raise FileNotFoundError(
            f"{folder} does not exist. For an autoencoder on Hugging Face, pass its folder under the one that "
            "huggingface_hub.snapshot_download gives."
        )
    names = " or ".join(format.file for format in FORMATS.values())
    if not folder.is_dir():
        raise FormatError(f"{folder} is a file. Pass the folder that holds {SETTINGS} and {names}.")
    found = [format for format in FORMATS.values() if (folder / format.file).is_file()]
    if len(found) == 1:
        return found[0]
    if found:
        raise FormatError(f"{folder} holds both {found[0].file} and {found[1].file}. Give each its own folder.")
    if inner := sorted(folder.glob(f"*/{SETTINGS}")):
        raise FormatError(f"{folder} holds a folder for each autoencoder. Pass one, such as {inner[0].parent}.")
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in _PICKLE_SUFFIXES):
        raise FormatError(f"{folder} holds no {names}. Sennit does not open {pickles[0]}: a pickle could run any code.")
    raise FormatError(f"{folder} holds no {names}.")
