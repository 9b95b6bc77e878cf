"""A model's containers and constants as JSON, and back. `docs/format.md` describes the result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.constants import Constant
from sennit.core.containers import Kind, labels_of
from sennit.core.layout import Branch, Layout, Node, Site, is_module
from sennit.core.module import Module
from sennit.core.names import name_of
from sennit.core.traversal import flatten, unflatten
from sennit.core.types import PyTree
from sennit.core.views import Step
from sennit.files.container import FormatError, JsonObject
from sennit.files.rewriting import Retired
from sennit.files.version1 import named_then

MAX_DEPTH = 100

Json: TypeAlias = JsonObject | bool | int | str | None


@dataclass(frozen=True)
class Foreign:
    """Stands for a class or a constant that a file can describe but not rebuild."""

    sort: str
    name: str


def encode_node(node: Node, depth: int = 0) -> JsonObject:
    """A node of a layout, and all below it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"The model is nested more than {MAX_DEPTH} deep, which a file does not allow.")
    if isinstance(node, Site):
        return {"slot": node.slot, "view": node.view, "bare": node.bare}
    if isinstance(node, Constant):
        return {"constant": _encode_constant(node.value)}
    children = [encode_node(child, depth + 1) for child in node.children]
    return {**_encode_kind(node), "children": children}


def decode_node(entry: JsonObject, depth: int = 0) -> Node:
    """The inverse of `encode_node`, with `Foreign` for whatever is not built in."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if "slot" in entry:
        return _decode_site(entry)
    if "constant" in entry:
        return Constant(_decode_constant(entry["constant"]))
    children = tuple(decode_node(child, depth + 1) for child in entry["children"])
    kind = _decode_kind(entry)
    labels = tuple(entry["labels"]) if kind.tag == "foreign" else labels_of(kind)
    if len(labels) != len(children):
        raise ValueError("a container's keys do not fit its children")
    return Branch(kind, labels, children)


def with_stored_names(layout: Layout) -> Layout:
    """The layout with each field under the name that files give it."""
    return _renamed(layout, lambda stored_as: stored_as)


def with_field_names(layout: Layout) -> Layout:
    """The inverse of `with_stored_names`."""
    return _renamed(layout, lambda stored_as: {stored: field for field, stored in stored_as.items()})


def leaf_paths(tree: PyTree) -> list[str]:
    """What a checkpoint calls each leaf of a tree that holds models, such as an optimiser's state."""

    def stored(part: object) -> object:
        if not isinstance(part, Module):
            return part
        flat = flatten(part)
        return unflatten(with_stored_names(flat.layout), flat.arrays)

    leaves = jax.tree.leaves_with_path(jax.tree.map(stored, tree, is_leaf=lambda part: isinstance(part, Module)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]


def _renamed(layout: Layout, direction: Callable[[dict[str, str]], dict[str, str]]) -> Layout:
    def rename(node: Node) -> Node:
        if not (isinstance(node, Branch) and is_module(node)):
            return node
        names = direction(node.kind.detail._stored_as)
        kind = node.kind._replace(keys=tuple(names.get(key, key) for key in node.kind.keys))
        return Branch(kind, labels_of(kind), node.children)

    return layout.mapped(rename) if any(node.kind.detail._stored_as for node in layout.modules) else layout


def with_classes_of(template: Layout, saved: Layout) -> Layout:
    """A file only names a user's class. The template has the class itself, and so tells of any built-in base."""
    by_name = {node.kind.detail.__qualname__: node.kind.detail for node in template.modules}
    by_place = {
        id(node): twin.kind.detail
        for path, node in saved.nodes.items()
        if isinstance(twin := template.nodes.get(path), Branch) and is_module(twin)
    }

    def visit(node: Node) -> Node:
        if not isinstance(node, Branch):
            return node
        kind = node.kind
        if kind.tag == "foreign" and all(label.startswith(".") for label in node.labels):
            cls = by_name.get(kind.detail.name) or by_place.get(id(node))
            kind = Kind("module", cls, tuple(label[1:] for label in node.labels)) if cls else kind
        return Branch(kind, node.labels, tuple(map(visit, node.children)))

    return Layout(visit(saved.root), saved.slots)


def foreign_part(node: Node) -> Foreign | None:
    """What keeps this node itself from being rebuilt without a template, if anything does."""
    if isinstance(node, Site):
        return None
    part = node.value if isinstance(node, Constant) else node.kind.detail
    return part if isinstance(part, Foreign) else None


def _decode_site(entry: JsonObject) -> Site:
    view = tuple(
        Step(name, tuple(map(int, argument)), tuple(map(int, source))) for name, argument, source in entry["view"]
    )
    if entry["slot"] < 0 or any(step.name not in ("transpose", "reshape", "flip") for step in view):
        raise ValueError("unknown slot or view")
    return Site(entry["slot"], view, bool(entry["bare"]))


def _encode_kind(node: Branch) -> JsonObject:
    tag, detail, keys = node.kind
    if tag in ("tuple", "list"):
        return {"type": tag}
    if tag == "dict" and all(map(_can_be_rebuilt, keys)):
        return {"type": tag, "keys": list(map(_encode_constant, keys)), "order": list(map(keys.index, detail))}
    if tag == "module" and name_of(detail):
        return {"type": tag, "class": name_of(detail), "keys": keys}
    name = detail.name if tag == "foreign" else _class_of(node.kind).__qualname__
    return {"type": "foreign", "class": name, "labels": node.labels}


def _class_of(kind: Kind) -> type:
    if kind.tag == "dict":
        return dict
    if kind.tag == "pytree":
        return kind.detail.node_data()[0]
    return kind.detail


def _decode_kind(entry: JsonObject) -> Kind:
    match entry["type"]:
        case "tuple" | "list":
            return Kind(entry["type"], None, tuple(range(len(entry["children"]))))
        case "dict":
            keys = tuple(map(_decode_constant, entry["keys"]))
            return Kind("dict", tuple(keys[index] for index in entry["order"]), keys)
        case "module":
            cls = built_in_named(entry["class"])
            if not issubclass(cls, Module | Retired):
                raise ValueError("a function stands where a layer should")
            return Kind("module", cls, tuple(entry["keys"]))
    return Kind("foreign", Foreign("class", entry["class"]))


def _can_be_rebuilt(value: object) -> bool:
    return not isinstance(_decode_constant(_encode_constant(value)), Foreign)


def _encode_constant(value: Any) -> Json:
    if type(value) in (type(None), bool, int, str):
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
    if isinstance(value, Foreign):
        return {"foreign": value.name}
    return {"foreign": getattr(value, "__qualname__", type(value).__qualname__)}


def _decode_constant(entry: Json) -> Any:
    if isinstance(entry, bool | int | str | None):
        return entry
    match entry:
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"scalar": dtype, "value": value} if jnp.dtype(dtype).kind in "biufc":
            return jnp.dtype(dtype).type(_decode_constant(value))
        case {"function": name}:
            return built_in_named(name)
        case {"tuple": items}:
            return _decode_tuple(items)
        case {"partial": items}:
            parts = _decode_tuple(items)
            if isinstance(parts, Foreign):
                return parts
            function, args, keywords = parts
            return functools.partial(function, *args, **dict(keywords))
    return Foreign("constant", entry["foreign"])


def _decode_tuple(items: list[Json]) -> tuple[Any, ...] | Foreign:
    """One foreign item makes the whole tuple foreign."""
    parts = tuple(map(_decode_constant, items))
    return next((part for part in parts if isinstance(part, Foreign)), parts)


def built_in_named(name: str) -> Any:
    try:
        return named_then(name)
    except KeyError:
        raise FormatError(
            f"names {name!r:.100}, which this Sennit does not have. It may be from a newer one."
        ) from None
