"""Reading a state dict from memory, from a safetensors file or from a Hugging Face folder."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sennit.core.arrays import refuse_mask
from sennit.files.container import FormatError, Tensors, read_file
from sennit.files.writing import PathLike

Source: TypeAlias = Mapping[str, Any] | PathLike
"""A state dict of PyTorch's tensors or of arrays, a safetensors file, or a folder of such files."""

_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_INDEX_SUFFIX = ".safetensors.index.json"


def read_state_dict(source: Source) -> Tensors:
    """Every tensor of the source as a NumPy array, which may share the source's memory."""
    if isinstance(source, Mapping):
        return {name: _as_numpy(name, tensor) for name, tensor in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"from_torch needs a state dict, a safetensors file or a folder, not a {type(source).__name__}. "
            "Of a PyTorch module, pass module.state_dict()."
        )
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. For a model on Hugging Face, pass the folder that "
            "huggingface_hub.snapshot_download gives."
        )
    if path.is_dir():
        path = _weights_in(path)
    if path.name.endswith(_INDEX_SUFFIX):
        return _read_shards(path)
    return _read_one(path)


def _as_numpy(name: str, tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # PyTorch gives NumPy neither bfloat16 nor float8. float32 holds their values exactly.
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_narrow else tensor).numpy()
    if not hasattr(tensor, "__array__"):
        raise TypeError(
            f"The state dict has a {type(tensor).__name__} at {name!r}, not a tensor. "
            "Of a training checkpoint, pass only the entry with the model's weights."
        )
    refuse_mask(tensor)
    return np.asarray(tensor)


def _weights_in(folder: Path) -> Path:
    """The one index or file of a folder that holds its model. As in `transformers`, a whole file beats its index."""
    for pattern in (f"model{_INDEX_SUFFIX}", "model.safetensors", f"*{_INDEX_SUFFIX}", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            whole = folder / found[0].name.removesuffix(".index.json")
            return whole if whole.exists() else found[0]
        if found:
            raise FormatError(f"{folder} holds {', '.join(path.name for path in found)}. Pass the one that you mean.")
    pickles = sorted(path for path in folder.iterdir() if path.suffix in _PICKLE_SUFFIXES)
    if pickles:
        raise _pickle_error(pickles[0])
    raise FormatError(f"{folder} holds no safetensors file.")


def _read_one(path: Path) -> Tensors:
    try:
        tensors, document = read_file(path)
    except FormatError:
        if path.suffix in _PICKLE_SUFFIXES:
            raise _pickle_error(path) from None
        raise
    if document is not None:
        raise FormatError(f"{path} was written by sn.save, so its axes are in Sennit's order. Read it with sn.load.")
    return tensors


def _read_shards(index: Path) -> Tensors:
    tensors = {}
    for file, names in _names_by_shard(index).items():
        path = index.parent / file
        if not path.is_file():
            raise FormatError(f"{index} lists the shard {file}, which is missing. Download the model again.")
        shard = _read_one(path)
        if shard.keys() != names:
            raise FormatError(f"{path} and its index disagree on whether it holds {min(shard.keys() ^ names)!r}.")
        tensors.update(shard)
    return tensors


def _names_by_shard(index: Path) -> dict[str, set[str]]:
    shards: dict[str, set[str]] = {}
    try:
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            if Path(file).name != file:
                raise ValueError(f"{file!r} is not a file beside it")
            shards.setdefault(file, set()).add(name)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"{index} is not an index of shards ({error!r:.200}).") from None
    return shards


def _pickle_error(path: Path) -> FormatError:
    return FormatError(
        f"{path} is named like a pickle, which could run any code, so Sennit does not open it. "
        "Pass torch.load(path, weights_only=True), or get the model as safetensors."
    )
