"""A model as text."""

import functools
from collections.abc import Iterator
from typing import Any

from sennit.core.arrays import is_array, location, signature
from sennit.core.constants import Constant
from sennit.core.layout import Branch, Node, Site, is_module
from sennit.core.param import variable
from sennit.core.paths import join
from sennit.core.traversal import Flat, flatten
from sennit.core.views import compose, describe_view, invert


def summary(tree: Any) -> str:
    """Any model as a tree of shapes, dtypes, devices, ties and frozen parts. Totals count a tie once."""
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


def _setting(node: Any) -> str:
    if isinstance(node, Branch):
        return f"({', '.join(map(_setting, node.children))}{',' * (len(node.children) == 1)})"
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
    shape = variable(cell, site.view).shape
    notes = [
        f"{cell.array.dtype}{list(shape)}" if site.view or cell.slot.pattern else signature(cell.array),
        cell.slot.pattern and f"sparse with {cell.array.size:,} values",
        location(cell.array),
        cell.slot.is_state and "state",
        cell.slot.frozen and "frozen",
        path != home_path and f"tied to {home_path}{describe_view(compose(invert(home.view), site.view))}",
    ]
    return ", ".join(note for note in notes if note)


def _totals(flat: Flat) -> str:
    counts = {"trainable": 0, "frozen": 0, "state": 0}
    for cell in flat.cells:
        role = "state" if cell.slot.is_state else "frozen" if cell.slot.frozen else "trainable"
        counts[role] += cell.array.size if is_array(cell.array) else 0
    text = f"{counts['trainable'] + counts['frozen']:,} parameters"
    if counts["frozen"]:
        text += f" ({counts['trainable']:,} trainable, {counts['frozen']:,} frozen)"
    return text + (f", {counts['state']:,} values of state" if counts["state"] else "")
