"""Rewriting a model's description, module by module, without building it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sennit.core.arrays import is_array
from sennit.core.cell import Cell
from sennit.core.constants import Constant
from sennit.core.containers import Kind, Record, labels_of
from sennit.core.layout import Branch, Layout, Node, Site, is_module
from sennit.core.names import name_of, named
from sennit.core.param import Variable, variable
from sennit.core.traversal import Flat


class Retired(Record):
    """The base of the stand-ins for built-in classes that are gone. A row must replace each."""


@functools.cache
def retired(name: str) -> type:
    return type(name, (Retired,), {})


class Part(dict[str, Any]):
    """A module's description: a class, and its fields by their stored names.

    A field is a constant, a `Param`, a `State`, another `Part`, or a tuple or list of those.
    """

    def __init__(self, cls: type, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.cls = cls

    def is_a(self, name: str) -> bool:
        """Whether its class is the built-in of that name, or a subclass."""
        return name in built_in_bases(self.cls)

    def become(self, name: str) -> None:
        """Change to another built-in class."""
        self.cls = named(f"sennit.{name}")

    def rename(self, **new_names: str) -> None:
        """Rename fields in their places: `rename(old="new")`."""
        self._hold({new_names.get(name, name): value for name, value in self.items()})

    def arrange(self, order: str) -> None:
        """Put the fields in the order in which `__init__` assigns them. Any others, such as a subclass's, follow."""
        self._hold({name: self[name] for name in order.split()} | self)

    def _hold(self, fields: dict[str, Any]) -> None:
        self.clear()
        self.update(fields)


Row = Callable[[Part], None]


def part(name: str, /, **fields: Any) -> Part:
    """The description of a new module of a built-in class."""
    return Part(named(f"sennit.{name}"), fields)


def built_in_bases(cls: type) -> list[str]:
    """The names of Sennit's classes that `cls` is or derives from, nearest first."""
    return [base.__name__ for base in cls.__mro__ if name_of(base) or issubclass(base, Retired)]


class Rewritten(NamedTuple):
    """A rewritten model, and for each of its slots the one that it was, or None if it is new."""

    flat: Flat
    origins: list[int | None]


def rewrite(flat: Flat, rows: Mapping[str, Row]) -> Rewritten:
    """Apply to each module, inner ones first, the row of its class or else of its nearest base that has one."""
    # An optimiser's state is a model with None for all that is not trained. Rows see a number in each such place.
    cells = [cell if is_array(cell.array) else cell.holding(np.zeros((), np.float32)) for cell in flat.cells]

    def visit(node: Node) -> Node:
        if not (isinstance(node, Branch) and is_module(node)):
            return node
        row = next((rows[name] for name in built_in_bases(node.kind.detail) if name in rows), None)
        if row is None:
            return node
        module = _opened(node, cells)
        row(module)
        return _closed(module, cells)

    # Slots are numbered as a traversal meets them, so that the result equals a model built today.
    numbers: dict[int, int] = {}

    def renumber(node: Node) -> Node:
        return node._replace(slot=numbers.setdefault(node.slot, len(numbers))) if isinstance(node, Site) else node

    root = flat.layout.mapped(visit).mapped(renumber).root
    added = cells[len(flat.cells) :]
    is_whole = all(map(is_array, flat.arrays))
    cells = [*flat.cells, *(added if is_whole else [cell.holding(None) for cell in added])]
    kept = [cells[index] for index in numbers]
    origins = [index if index < len(flat.cells) else None for index in numbers]
    return Rewritten(Flat(Layout(root, tuple(cell.slot for cell in kept)), kept), origins)


def _opened(node: Node, cells: list[Cell]) -> Any:
    if isinstance(node, Constant):
        return node.value
    if isinstance(node, Site):
        return variable(cells[node.slot], node.view)
    if node.kind.tag not in ("module", "tuple", "list"):
        return node
    children = [_opened(child, cells) for child in node.children]
    if is_module(node):
        return Part(node.kind.detail, dict(zip(node.kind.keys, children)))
    return tuple(children) if node.kind.tag == "tuple" else children


def _closed(value: Any, cells: list[Cell]) -> Node:
    if isinstance(value, Branch):
        return value
    if isinstance(value, Variable):
        if value._cell not in cells:
            cells.append(value._cell)
        return Site(cells.index(value._cell), value._view)
    if isinstance(value, Part):
        kind, children = Kind("module", value.cls, tuple(value)), list(value.values())
    elif type(value) in (tuple, list):
        kind, children = Kind(type(value).__name__, None, tuple(range(len(value)))), value
    else:
        return Constant(value)
    return Branch(kind, labels_of(kind), tuple(_closed(child, cells) for child in children))
