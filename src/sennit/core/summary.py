"""A model as text."""

import functools
from collections.abc import Iterator

from sennit.core.arrays import is_array, location
from sennit.core.constants import Constant
from sennit.core.layout import Branch, Node, Site, is_module
from sennit.core.param import variable
from sennit.core.paths import join
from sennit.core.traversal import Flat, flatten
from sennit.core.types import PyTree
from sennit.core.views import compose, describe_view, invert


def summary(tree: PyTree) -> str:
    """Describe any model as text. Printing a `Module` shows the same.

    Args:
        tree: Any model.

    Returns:
        A tree of shapes, dtypes, devices, ties and frozen parts, and totals that count a tie once.
    """
    return describe(flatten(tree))


def describe(flat: Flat) -> str:
    root = flat.layout.root
    lines = [_describe(flat, root, ""), *_lines_below(flat, root, "")]
    return "\n".join([*lines, _totals(flat)] if flat.cells else lines)


def _lines_below(flat: Flat, node: Node, path: str) -> Iterator[str]:
    rows = list(_rows(node, ""))
    for number, (label, child) in enumerate(rows, 1):
        branch, indent = ("└─ ", "   ") if number == len(rows) else ("├─ ", "│  ")
        child_path = join(path, label)
        yield f"{branch}{label.removeprefix('.')}: {_describe(flat, child, child_path)}"
        yield from (indent + line for line in _lines_below(flat, child, child_path))


def _rows(node: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    """The children that get a line of their own. Plain containers only lengthen the label."""
    if isinstance(node, Branch):
        for label, child in zip(node.labels, node.children):
            if is_module(node) and _is_setting(child):
                continue
            if isinstance(child, Branch) and not is_module(child):
                yield from _rows(child, prefix + label)
            else:
                yield prefix + label, child


def _is_setting(node: Node) -> bool:
    if isinstance(node, Branch):
        return not is_module(node) and all(map(_is_setting, node.children))
    return isinstance(node, Constant)


def _describe(flat: Flat, node: Node, path: str) -> str:
    if isinstance(node, Site):
        return _describe_site(flat, node, path)
    if isinstance(node, Constant):
        return _setting(node)
    if not is_module(node):
        return node.kind.tag
    settings = [f"{key}={_setting(child)}" for key, child in zip(node.kind.keys, node.children) if _is_setting(child)]
    return node.kind.detail.__name__ + (f"({', '.join(settings)})" if settings else "")


def _setting(node: Node) -> str:
    if isinstance(node, Branch):
        items = ", ".join(map(_setting, node.children))
        return f"({items},)" if len(node.children) == 1 else f"({items})"
    assert isinstance(node, Constant)
    value = node.value
    if isinstance(value, functools.partial):
        arguments = [*map(repr, value.args), *(f"{key}={item!r}" for key, item in value.keywords.items())]
        return f"{_setting(Constant(value.func))}({', '.join(arguments)})"
    return getattr(value, "__name__", None) or repr(value)


def _describe_site(flat: Flat, site: Site, path: str) -> str:
    cell = flat.cells[site.slot]
    if not is_array(cell.array):
        return repr(cell.array)
    home_path, home = flat.layout.homes[site.slot]
    notes = [f"{cell.array.dtype}{list(variable(cell, site.view).shape)}"]
    if cell.slot.pattern:
        notes.append(f"sparse with {cell.array.size:,} values")
    if place := location(cell.array):
        notes.append(place)
    if cell.slot.is_state:
        notes.append("state")
    if cell.slot.frozen:
        notes.append("frozen")
    if path != home_path:
        notes.append(f"tied to {home_path}{describe_view(compose(invert(home.view), site.view))}")
    return ", ".join(notes)


def _totals(flat: Flat) -> str:
    sizes = [(cell.slot, cell.array.size) for cell in flat.cells if is_array(cell.array)]
    trainable = sum(size for slot, size in sizes if slot.trainable)
    state = sum(size for slot, size in sizes if slot.is_state)
    frozen = sum(size for slot, size in sizes if slot.frozen and not slot.is_state)
    text = f"{trainable + frozen:,} parameters"
    if frozen:
        text += f" ({trainable:,} trainable, {frozen:,} frozen)"
    if state:
        text += f", {state:,} values of state"
    return text
