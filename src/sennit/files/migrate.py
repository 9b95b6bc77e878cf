"""Turning a file of an earlier format into today's, before any object is built."""

import itertools
import re
from typing import Any

import numpy as np

from sennit.core.layout import Layout, is_module
from sennit.core.paths import is_under
from sennit.core.traversal import Flat, flatten
from sennit.core.types import PyTree
from sennit.files import version1
from sennit.files.container import FORMAT_VERSION, Contents, JsonObject, Tensors, interpreting, read_file
from sennit.files.encoding import decode_array, decode_as_stored, encode, encode_array
from sennit.files.migrate_checkpoints import migrate_checkpoint
from sennit.files.rewriting import Rewritten, rewrite
from sennit.files.structure import with_field_names, with_stored_names
from sennit.files.writing import PathLike


def read_current(path: PathLike, like: PyTree = None) -> Contents:
    """What a file holds, in today's format. `like` says which of a user's classes derive from built-in ones."""
    return migrate(path, read_file(path), like)


def migrate(path: PathLike, contents: Contents, like: PyTree = None) -> Contents:
    """`read_current`, for a file that has been read already."""
    tensors, document = contents
    if document is None or document["version"] == FORMAT_VERSION:
        return contents
    template = flatten(like).layout
    with interpreting(path):
        old = decode_as_stored(tensors, document, template)
        new = migrate_model(old)
        new_tensors, new_document = encode(new.flat)
        for entry, origin in zip(new_document["slots"], new.origins):
            entry["numpy"] = origin is not None and document["slots"][origin]["numpy"]
        if "training" in document:
            tensors, document = migrate_checkpoint(tensors, document)
            new_tensors |= {name: array for name, array in tensors.items() if name.startswith("training:")}
            training = _without_moments_of_state(document["training"], old.layout, template)
            new_document["training"] = _following_the_model(training, new_tensors, old, new)
    return Contents(new_tensors, new_document | {"version": FORMAT_VERSION})


def migrate_model(old: Flat) -> Rewritten:
    """Today's description of a model of version 1, from a file or a pickle."""
    (layout, cells), origins = rewrite(old, version1.MODULES)
    return Rewritten(Flat(with_field_names(layout), cells), origins)


def _without_moments_of_state(training: JsonObject, old: Layout, template: Layout) -> JsonObject:
    """Version 1 gave the optimiser every floating variable of Flax NNX, its running statistics too."""
    states = {template.paths[index] for index in template.state_slots}
    is_kept = {f".{_leaf_name(old, index)}": old.paths[index] not in states for index in old.trainable()}

    def keeps(leaf: JsonObject) -> bool:
        return is_kept.get(max(filter(f".{leaf['path']}".endswith, is_kept), key=len, default=""), True)

    return training | {"state": training["state"] | {"optimizer": list(filter(keeps, training["state"]["optimizer"]))}}


def _following_the_model(training: JsonObject, tensors: Tensors, old: Flat, new: Rewritten) -> JsonObject:
    """A checkpoint's own part, in which whatever lies as the model's arrays do has moved with them."""
    if new.flat.layout.paths == old.layout.paths and list(new.flat.cells) == list(old.cells):
        return training
    optimizer = _moved_leaves(training["state"]["optimizer"], tensors, old.layout, new)
    return training | {
        "state": training["state"] | {"optimizer": optimizer},
        "callbacks": _with_copies_migrated(training["callbacks"], tensors, old),
    }


def _with_copies_migrated(state: Any, tensors: Tensors, old: Flat) -> Any:
    """Callbacks keep copies of the model, such as the best or the average: as its leaves, or as a list of arrays."""
    if isinstance(state, list):
        return [_with_copies_migrated(item, tensors, old) for item in state]
    if not isinstance(state, dict):
        return state
    key = "leaves" if "leaves" in state else "list"
    entries = state.get(key)
    are_arrays = isinstance(entries, list) and all(isinstance(entry, dict) and "array" in entry for entry in entries)
    if are_arrays and (copy := _migrated_copy([entry["array"] for entry in state[key]], tensors, old)):
        return state | {key: [{"array": entry, "scalar": False} for entry in copy]}
    return {name: _with_copies_migrated(value, tensors, old) for name, value in state.items()}


def _migrated_copy(entries: list[JsonObject], tensors: Tensors, old: Flat) -> list[JsonObject] | None:
    """The entries of today's arrays, or None if these are not of a copy of the model."""
    arrays = [decode_array(entry, tensors) for entry in entries]
    if [array.shape for array in arrays] != [array.shape for array in old.arrays]:
        return None
    flat, origins = migrate_model(Flat.of(old.layout, arrays))
    return [_added(array, tensors) if at is None else entries[at] for array, at in zip(flat.arrays, origins)]


def _moved_leaves(leaves: list[JsonObject], tensors: Tensors, old: Layout, new: Rewritten) -> list[JsonObject]:
    """A leaf's path is a place in the optimiser's state, then its parameter's. A new parameter's begin as zeros."""
    slots = {_leaf_name(old, index): index for index in old.trainable()}
    layout = with_stored_names(new.flat.layout)

    def split(leaf: JsonObject) -> tuple[str, int | None]:
        """The place, and the slot that the leaf is for."""
        name = max((name for name in slots if f".{leaf['path']}".endswith(f".{name}")), key=len, default=None)
        return (leaf["path"], None) if name is None else (leaf["path"].removesuffix(name), slots[name])

    moved = []
    for place, group in itertools.groupby(leaves, key=lambda leaf: split(leaf)[0]):
        by_slot = {split(leaf)[1]: leaf for leaf in group}
        if None in by_slot:
            moved.append(by_slot[None])
            continue
        for index in layout.trainable():
            origin, path = new.origins[index], {"path": place + _leaf_name(layout, index)}
            if origin is None:
                moved.append(_added(np.zeros_like(new.flat.cells[index].array), tensors) | path)
            elif origin in by_slot:
                moved.append(by_slot[origin] | path)
    return moved


def _leaf_name(layout: Layout, index: int) -> str:
    """JAX writes `a.0.weight` for `a[0].weight`, until it comes to a module, which names its own leaves."""
    path = layout.paths[index]
    outer = next((at for at, node in layout.nodes.items() if is_module(node) and is_under(path, at)), path)
    parts = re.sub(r"\['?(.*?)'?\]", r".\1", outer), path[len(outer) :]
    return ".".join(part.removeprefix(".") for part in parts if part)


def _added(array: Any, tensors: Tensors) -> JsonObject:
    return encode_array(array, f"training:added:{len(tensors)}", tensors) | {"numpy": False}
