"""A model as tensors and a JSON document, and back. `docs/format.md` describes the result."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_array, is_key
from sennit.core.cell import Slot
from sennit.core.constants import Constant
from sennit.core.containers import Kind, labels_of
from sennit.core.layout import Branch, Layout, Node, Site
from sennit.core.module import Module
from sennit.core.names import name_of, named
from sennit.core.sparse import Pattern
from sennit.core.traversal import Flat
from sennit.core.views import Step, apply_view, invert, view_shape
from sennit.files.container import FormatError

MAX_DEPTH = 100
_STORED_AS_IS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
_PLAIN = (type(None), bool, int, str)


@dataclass(frozen=True)
class Foreign:
    """Stands for a class or a constant that a file can describe but not rebuild."""

    description: str


def encode(flat: Flat) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    tensors: dict[str, np.ndarray] = {}
    slots = []
    for index, (cell, path) in enumerate(zip(flat.cells, flat.layout.paths)):
        if not is_array(cell.array) or isinstance(cell.array, jax.ShapeDtypeStruct):
            raise TypeError(f"{path} holds {cell.array!r}, not an array, so there is nothing to save.")
        slot, name = cell.slot, path or "array"
        entry = {"state": slot.is_state, "frozen": slot.frozen, "full_precision": slot.full_precision}
        entry |= encode_array(flat.shown(index), name, tensors)
        if slot.pattern:
            tensors[f"{name}:indices"] = slot.pattern.indices
            entry["sparse"] = {"indices": f"{name}:indices", "shape": slot.pattern.shape}  # type: ignore[assignment]
        slots.append(entry)
    return tensors, {"slots": slots, "tree": _encode_node(flat.layout.root, 0)}


def encode_array(array: Any, name: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    entry: dict[str, Any] = {"tensor": name, "numpy": isinstance(array, np.ndarray | np.generic)}
    if is_key(array):
        entry["key"], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
    array = np.asarray(array)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise TypeError(f"{name} has dtype {array.dtype}, but only numeric arrays can be saved.")
    if array.dtype.name not in _STORED_AS_IS.split():
        entry["bytes_of"] = array.dtype.name
        array = np.array(array[..., None], array.dtype.newbyteorder("="), order="C").view(np.uint8)
    tensors[name] = array
    return entry


def decode_array(entry: dict[str, Any], tensors: dict[str, np.ndarray]) -> Any:
    array: Any = tensors[entry["tensor"]]
    if "bytes_of" in entry:
        array = array.view(jnp.dtype(entry["bytes_of"]))[..., 0]
    return jax.random.wrap_key_data(array, impl=entry["key"]) if "key" in entry else array


def decode(tensors: dict[str, np.ndarray], document: dict[str, Any]) -> Flat:
    """The saved model with NumPy arrays, and `Foreign` wherever it needs a template."""
    slots, arrays = [], []
    for entry in document["slots"]:
        array, pattern = decode_array(entry, tensors), None
        if sparse := entry.get("sparse"):
            pattern = Pattern(tensors[sparse["indices"]], sparse["shape"])
            if pattern.indices.shape != (array.shape[-1], len(pattern.shape)):
                raise ValueError("a sparse pattern does not fit its values")
        slots.append(Slot(bool(entry["state"]), bool(entry["frozen"]), pattern, bool(entry["full_precision"])))
        arrays.append(array)
    layout = Layout(_decode_node(document["tree"], 0), tuple(slots))
    if not all(layout.uses):
        raise ValueError("an array belongs nowhere")
    arrays = [apply_view(array, invert(layout.view(index))) for index, array in enumerate(arrays)]
    for index, uses in enumerate(layout.uses):
        for _, site in uses:
            if math.prod(view_shape(arrays[index].shape, layout.view(index, site))) != arrays[index].size:
                raise ValueError("a view does not fit its array")
    return Flat.of(layout, arrays)


def _encode_node(node: Node, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"The model is nested more than {MAX_DEPTH} deep, which a file does not allow.")
    if isinstance(node, Site):
        return {"slot": node.slot, "view": node.view, "bare": node.bare}
    if isinstance(node, Constant):
        return {"constant": _encode_constant(node.value)}
    tag, detail, keys = node.kind
    entry: dict[str, Any] = {"children": [_encode_node(child, depth + 1) for child in node.children]}
    if tag in ("tuple", "list"):
        return {"type": tag, **entry}
    if tag == "dict" and not any(isinstance(_decode_constant(_encode_constant(key)), Foreign) for key in keys):
        return {"type": tag, "keys": list(map(_encode_constant, keys)), "order": list(map(keys.index, detail)), **entry}
    if tag == "module" and name_of(detail):
        return {"type": tag, "class": name_of(detail), "keys": keys, **entry}
    cls = dict if tag == "dict" else detail.node_data()[0] if tag == "pytree" else detail
    return {"type": "foreign", "class": cls.__qualname__, "labels": node.labels, **entry}


def _decode_node(entry: dict[str, Any], depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise RecursionError
    if "slot" in entry:
        view = tuple(Step(name, _integers(argument), _integers(source)) for name, argument, source in entry["view"])
        if entry["slot"] < 0 or any(step.name not in ("transpose", "reshape", "flip") for step in view):
            raise ValueError("unknown slot or view")
        return Site(entry["slot"], view, bool(entry["bare"]))
    if "constant" in entry:
        return Constant(_decode_constant(entry["constant"]))
    children = tuple(_decode_node(child, depth + 1) for child in entry["children"])
    match entry["type"]:
        case "tuple" | "list":
            kind = Kind(entry["type"], None, tuple(range(len(children))))
        case "dict":
            keys = tuple(map(_decode_constant, entry["keys"]))
            kind = Kind("dict", tuple(keys[index] for index in entry["order"]), keys)
        case "module":
            kind = Kind("module", _built_in(entry["class"]), tuple(entry["keys"]))
            if not issubclass(kind.detail, Module):
                raise ValueError("a function stands where a layer should")
        case _:
            kind = Kind("foreign", Foreign(f"the class {entry['class']}"))
    labels = tuple(entry["labels"]) if kind.tag == "foreign" else labels_of(kind)
    if len(labels) != len(children):
        raise ValueError("a container's keys do not fit its children")
    return Branch(kind, labels, children)


def _encode_constant(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if isinstance(value, np.number | np.bool_):
        return {"scalar": value.dtype.name, "value": _encode_constant(value.item())}
    if name := name_of(value):
        return {"function": name}
    if type(value) is tuple:
        return {"tuple": list(map(_encode_constant, value))}
    if type(value) is functools.partial:
        parts = (value.func, value.args, tuple(value.keywords.items()))
        return {"partial": list(map(_encode_constant, parts))}
    return {"foreign": getattr(value, "__qualname__", type(value).__qualname__)}


def _decode_constant(entry: Any) -> Any:
    match entry:
        case None | bool() | int() | str():
            return entry
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"scalar": dtype, "value": value} if jnp.dtype(dtype).kind in "biufc":
            return jnp.dtype(dtype).type(_decode_constant(value))
        case {"function": name}:
            return _built_in(name)
        case {"tuple": items} | {"partial": items}:
            parts = tuple(map(_decode_constant, items))
            if foreign := next((part for part in parts if isinstance(part, Foreign)), None):
                return foreign
            return parts if "tuple" in entry else functools.partial(parts[0], *parts[1], **dict(parts[2]))
    return Foreign(f"the constant {entry['foreign']}")


def _built_in(name: str) -> Any:
    try:
        return named(name)
    except KeyError:
        raise FormatError(
            f"names {name!r:.100}, which this Sennit does not have. It may be from a newer one."
        ) from None


def _integers(values: list[Any]) -> tuple[int, ...]:
    return tuple(map(int, values))
