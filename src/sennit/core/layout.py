"""The layout: everything about a model except its arrays, in a form that `jit` can hash."""

import copy
import types
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from sennit.core.cell import Slot
from sennit.core.constants import Constant
from sennit.core.containers import Kind
from sennit.core.names import name_of
from sennit.core.paths import Where, join, select
from sennit.core.running import Loan
from sennit.core.views import View


class Site(NamedTuple):
    """One use of a parameter. A `bare` site holds a plain array, not a `Param`."""

    slot: int
    view: View = ()
    bare: bool = False


class Branch(NamedTuple):
    """A container or a module. Each label is what a child adds to the path."""

    kind: Kind
    labels: tuple[str, ...]
    children: tuple["Node", ...]


Node = Site | Branch | Constant


class Layout:
    """A tree of nodes whose sites point into a list of slots, one per distinct array.

    Attributes:
        loan: Links the `State` of a tree that is built from this layout to a running model. Equality ignores it
            until it is spent.
    """

    loan: Loan | None = None

    def __init__(self, root: Node, slots: tuple[Slot, ...]) -> None:
        self.root, self.slots = root, slots
        self._hash = hash((root, slots))
        self._equals = object()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout) or self._hash != other._hash:
            return False
        if (self.loan and not self.loan.matches(other.loan)) or (other.loan and not other.loan.matches(self.loan)):
            return False
        if self._equals is not other._equals:
            if (self.root, self.slots) != (other.root, other.slots):
                return False
            # jit compares layouts on every call, so remember the answer if it cannot change.
            if not self._holds_closures:
                self._equals = other._equals
        return True

    def __copy__(self) -> "Layout":
        twin = object.__new__(Layout)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self

    def __repr__(self) -> str:
        parts = ["=".join(path for path, _ in uses) for uses in self.uses]
        # JAX shows this when two models differ, and functions are the likeliest cause.
        for path, node in self.nodes.items():
            if isinstance(node, Constant) and isinstance(node.value, types.FunctionType) and not name_of(node.value):
                parts.append(f"{path}: {node.value!r}")
        return f"Layout({', '.join(parts)})"

    @cached_property
    def _holds_closures(self) -> bool:
        constants = [node for node in _leaves(self.root) if isinstance(node, Constant)]
        return any(function.__closure__ for constant in constants for function in constant.functions)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """Every node by its path, parents first."""
        return dict(descend(self.root))

    @cached_property
    def modules(self) -> list[Branch]:
        """The node of every module, parents first."""
        return [node for node in self.nodes.values() if isinstance(node, Branch) and is_module(node)]

    @cached_property
    def uses(self) -> list[list[tuple[str, Site]]]:
        """For each slot, the paths and sites that use it."""
        uses: list[list[tuple[str, Site]]] = [[] for _ in self.slots]
        for path, node in self.nodes.items():
            if isinstance(node, Site):
                uses[node.slot].append((path, node))
        return uses

    @cached_property
    def homes(self) -> list[tuple[str, Site]]:
        """For each slot, the use that names it: the first with no view, or else the first."""
        return [min(uses, key=lambda use: bool(use[1].view), default=("", Site(-1))) for uses in self.uses]

    @cached_property
    def paths(self) -> list[str]:
        """The path that names each slot."""
        return [path for path, _ in self.homes]

    @cached_property
    def site_paths(self) -> list[str]:
        return [path for uses in self.uses for path, _ in uses]

    @cached_property
    def state_slots(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.is_state]

    @cached_property
    def random_slots(self) -> list[int]:
        """The slots that hold the random state of a layer such as `Dropout`."""
        return _random_slots(self.modules)

    @cached_property
    def training_random_slots(self) -> list[int]:
        """Those of the layers that are in training mode."""
        on = ("training", Constant(True))
        return _random_slots([module for module in self.modules if on in zip(module.kind.keys, module.children)])

    @cached_property
    def shown_through_views(self) -> frozenset[int]:
        """The slots that have a view at every use."""
        sites = [node for node in _leaves(self.root) if isinstance(node, Site)]
        return frozenset(site.slot for site in sites) - {site.slot for site in sites if not site.view}

    @cached_property
    def is_module(self) -> bool:
        return is_module(self.root)

    @cached_property
    def shadows_class(self) -> bool:
        """Whether looking up one of the root module's fields could succeed before the fields are built."""
        assert isinstance(self.root, Branch)
        cls, names = self.root.kind.detail, self.root.kind.keys
        overrides_lookup = sum("__getattr__" in vars(base) for base in cls.__mro__) > 1
        return overrides_lookup or any(
            hasattr(cls, name) and not isinstance(getattr(cls, name), property) for name in names
        )

    def view(self, index: int, site: Site | None = None) -> View:
        """The view from a slot's stored array to a site, by default its home. Sparse values have none."""
        if self.slots[index].pattern:
            return ()
        if site is None:
            _, site = self.homes[index]
        return site.view

    def selected(self, where: Where) -> list[int]:
        """The slots with at least one use that `where` picks."""
        chosen = select(self.site_paths, where)
        return [index for index, uses in enumerate(self.uses) if any(path in chosen for path, _ in uses)]

    def trainable(self, where: Where = None) -> list[int]:
        if where is None:
            return list(self._trainable)
        return sorted(set(self._trainable) & set(self.selected(where)))

    @cached_property
    def _trainable(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.trainable]

    def with_loan(self, loan: Loan | None) -> "Layout":
        twin = copy.copy(self)
        twin.loan = loan
        return twin

    def mapped(self, change: Callable[[Node], Node]) -> "Layout":
        """This layout with `change` applied to every node, children first."""

        def visit(node: Node) -> Node:
            if isinstance(node, Branch):
                node = node._replace(children=tuple(map(visit, node.children)))
            return change(node)

        return Layout(visit(self.root), self.slots)


def is_module(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind.tag == "module"


def _random_slots(modules: list[Branch]) -> list[int]:
    fields = [
        child
        for module in modules
        for key, child in zip(module.kind.keys, module.children)
        if key == module.kind.detail._random_field
    ]
    return sorted({field.slot for field in fields if isinstance(field, Site)})


def _leaves(node: Node) -> list[Node]:
    if not isinstance(node, Branch):
        return [node]
    return [leaf for child in node.children for leaf in _leaves(child)]


def descend(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Each node at or below `node` with its path, parents first."""
    yield path, node
    if isinstance(node, Branch):
        for label, child in zip(node.labels, node.children):
            yield from descend(child, join(path, label))
