"""A model as tensors and a JSON document, and back. `docs/format.md` describes the result."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import is_array, is_key, refuse_mask
from sennit.core.cell import Slot
from sennit.core.layout import Branch, Layout, Node, Site
from sennit.core.paths import join
from sennit.core.sparse import Pattern
from sennit.core.traversal import Flat
from sennit.core.views import apply_view, invert, view_shape
from sennit.devices.shards import is_cut
from sennit.files.container import JsonObject, Tensors
from sennit.files.structure import decode_node, encode_node, with_classes_of, with_field_names, with_stored_names

_INDICES_SUFFIX = ":indices"
_STORED_AS_IS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"


def encode(flat: Flat) -> tuple[Tensors, JsonObject]:
    """Each distinct array of a model as a tensor, and the document that says where each belongs."""
    tensors: Tensors = {}
    entries = []
    layout = with_stored_names(flat.layout)
    for index, (cell, name) in enumerate(zip(flat.cells, _tensor_names(layout))):
        if not is_array(cell.array) or isinstance(cell.array, jax.ShapeDtypeStruct):
            raise TypeError(f"{name} holds {cell.array!r}, not an array, so there is nothing to save.")
        slot = cell.slot
        entry: JsonObject = {"state": slot.is_state, "frozen": slot.frozen, "full_precision": slot.full_precision}
        entry |= encode_array(flat.shown(index), name, tensors)
        if slot.pattern:
            tensors[name + _INDICES_SUFFIX] = slot.pattern.indices
            entry["sparse"] = {"indices": name + _INDICES_SUFFIX, "shape": slot.pattern.shape}
        entries.append(entry)
    return tensors, {"slots": entries, "tree": encode_node(layout.root)}


def decode(tensors: Tensors, document: JsonObject, template: Layout | None = None) -> Flat:
    """The saved model with NumPy arrays, and `Foreign` for what neither Sennit nor the template has."""
    layout, cells = decode_as_stored(tensors, document, template)
    return Flat(with_field_names(layout), cells)


def decode_as_stored(tensors: Tensors, document: JsonObject, template: Layout | None) -> Flat:
    """`decode`, with the fields under their stored names."""
    shown = [decode_array(entry, tensors) for entry in document["slots"]]
    slots = tuple(_decode_slot(entry, array, tensors) for entry, array in zip(document["slots"], shown))
    layout = Layout(decode_node(document["tree"]), slots)
    if not all(layout.uses):
        raise ValueError("an array belongs nowhere")
    stored = [apply_view(array, invert(layout.view(index))) for index, array in enumerate(shown)]
    for index, array in enumerate(stored):
        for _, site in layout.uses[index]:
            if math.prod(view_shape(array.shape, layout.view(index, site))) != array.size:
                raise ValueError("a view does not fit its array")
    return Flat.of(layout if template is None else with_classes_of(template, layout), stored)


def encode_array(array: Array | np.ndarray, name: str, tensors: Tensors) -> JsonObject:
    """Add an array to `tensors` in a dtype that safetensors has, and return the entry that `decode_array` needs."""
    entry: JsonObject = {"tensor": name, "numpy": isinstance(array, np.ndarray | np.generic)}
    if isinstance(array, Array) and is_key(array):
        entry["key"] = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    if is_cut(array) and array.dtype.name in _STORED_AS_IS.split():
        tensors[name] = array  # type: ignore[assignment]
        return entry
    refuse_mask(array)
    array = np.asarray(array)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise TypeError(f"{name} has dtype {array.dtype}, but only numeric arrays can be saved.")
    if array.dtype.name not in _STORED_AS_IS.split():
        entry["bytes_of"] = array.dtype.name
        array = np.array(array[..., None], array.dtype.newbyteorder("="), order="C").view(np.uint8)
    tensors[name] = array
    return entry


def decode_array(entry: JsonObject, tensors: Tensors) -> Array | np.ndarray:
    """The array that an entry describes. It is NumPy's unless it holds random keys."""
    array = tensors[entry["tensor"]]
    if "bytes_of" in entry:
        array = array.view(jnp.dtype(entry["bytes_of"]))[..., 0]
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    return array


def _decode_slot(entry: JsonObject, values: Array | np.ndarray, tensors: Tensors) -> Slot:
    pattern = None
    if sparse := entry.get("sparse"):
        pattern = Pattern(tensors[sparse["indices"]], sparse["shape"])
        if pattern.indices.shape != (values.shape[-1], len(pattern.shape)):
            raise ValueError("a sparse pattern does not fit its values")
    return Slot(bool(entry["state"]), bool(entry["frozen"]), pattern, bool(entry["full_precision"]))


def _tensor_names(layout: Layout) -> list[str]:
    """A distinct name for each slot: its dotted name if that is free, and otherwise its path."""
    dotted = dotted_names(layout)
    paths = [path or "array" for path in layout.paths]
    taken = set(paths)
    names = []
    for path in paths:
        name = dotted.get(path, path)
        if name in taken or _is_reserved(name):
            name = path
        while _is_reserved(name) or (name != path and name in taken):
            name = f"[{name!r}]"
        taken.add(name)
        names.append(name)
    return names


def dotted_names(layout: Layout) -> dict[str, str]:
    """For the path of each site, the same with every text key as it stands: `a.b` for `['a.b']`."""
    return dict(_dotted(layout.root, "", ""))


def _dotted(node: Node, path: str, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Site):
        yield path, name
    if not isinstance(node, Branch):
        return
    for key, label, child in zip(node.kind.keys, node.labels, node.children):
        is_quoted = isinstance(key, str) and label.startswith("[")
        yield from _dotted(child, join(path, label), join(name, f".{key}" if is_quoted else label))


def _is_reserved(name: str) -> bool:
    """The container, checkpoints and sparse parameters have names of their own, and a name must be UTF-8."""
    if name in ("", "__metadata__") or not name.isprintable():
        return True
    return name.startswith("training:") or name.endswith(_INDICES_SUFFIX)
