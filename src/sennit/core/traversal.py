"""The one traversal, from any tree to its distinct arrays and a layout, and the way back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sennit.core.arrays import as_jax_array, is_array, is_inexact, location
from sennit.core.cell import Cell, NnxIdentity, Slot
from sennit.core.constants import Constant, is_hashable
from sennit.core.containers import Record, close_container, is_nnx, open_container
from sennit.core.errors import TieError
from sennit.core.hidden_params import hidden_params
from sennit.core.layout import Branch, Layout, Node, Site, is_module
from sennit.core.param import Variable, bare_array_error, is_bare, variable
from sennit.core.paths import join
from sennit.core.sparse import is_sparse, split_sparse
from sennit.core.types import PyTree
from sennit.core.views import apply_view, invert

KEEP = object()
# Given a path, its node and whether it lies in a module: the object to put there, or KEEP.
Edit = Callable[[str, Node, bool], Any]


class Flat(NamedTuple):
    """A tree taken apart: one cell per slot of the layout."""

    layout: Layout
    cells: Sequence[Cell]

    @classmethod
    def of(cls, layout: Layout, arrays: Iterable[Any]) -> "Flat":
        """New parameters that hold `arrays`."""
        pairs = zip(arrays, layout.slots, strict=True)
        if layout.loan is None:
            return cls(layout, [Cell(array, slot, object(), (), True) for array, slot in pairs])
        cells = [layout.loan.cell(index, array, slot) for index, (array, slot) in enumerate(pairs)]
        return cls(layout.with_loan(None), cells)

    @property
    def arrays(self) -> list[Any]:
        return [cell.array for cell in self.cells]

    def device_arrays(self) -> list[jax.Array]:
        return [as_jax_array(cell.array, path) for cell, path in zip(self.cells, self.layout.paths)]

    def shown(self, index: int) -> Any:
        """A slot's array as it looks at the path that names it."""
        return apply_view(self.cells[index].array, self.layout.view(index))

    def lent_layout(self, up_to_date: Collection[int] = ()) -> Layout:
        """The layout to build a copy from, so that the copy of a running model can pass its writes on.

        Args:
            up_to_date: The slots in which the copy will have the running model's latest values.
        """
        claims = {index: found for index in self.layout.state_slots if (found := self.cells[index].claim())}
        if not claims:
            return self.layout
        for index, claim in claims.items():
            claim.origin.was_lent = True
            if index in up_to_date:
                claims[index] = claim._replace(writes=claim.origin.writes)
        return self.layout.with_loan(claim.origin.run.lend(claims))

    def with_arrays(self, arrays: Iterable[Any]) -> PyTree:
        """A tree of the same shape, with new parameters that hold `arrays`."""
        return unflatten(self.lent_layout(), arrays)

    def with_shown(self, changes: dict[int, Any]) -> PyTree:
        """A new tree in which some slots show other arrays."""
        arrays = self.arrays
        for index, array in changes.items():
            arrays[index] = apply_view(array, invert(self.layout.view(index))) if is_array(array) else array
        return self.with_arrays(arrays)

    def build(self, edit: Edit | None = None) -> PyTree:
        """The tree again, with these very cells."""
        if edit is None and self.layout.is_module:
            return self.layout.root.kind.detail._from_flat(self)  # type: ignore[union-attr]
        return Builder(self.cells, edit).build(self.layout.root, "", False)


def flatten(tree: PyTree) -> Flat:
    return tree._flat() if isinstance(tree, Record) else walk(tree)


def unflatten(layout: Layout, arrays: Iterable[Any]) -> PyTree:
    if layout.is_module:
        return layout.root.kind.detail._from_leaves(layout, list(arrays))  # type: ignore[union-attr]
    return Flat.of(layout, arrays).build()


def walk(tree: PyTree, name: str = "") -> Flat:
    """Traverse `tree` afresh. `name` is what errors call its root."""
    walker = _Walker()
    root = walker.visit(tree, name, False)
    return Flat(Layout(root, tuple(cell.slot for cell in walker.cells)), walker.cells)


class _Walker:
    def __init__(self) -> None:
        self.cells: list[Cell] = []
        self._first_use: dict[int, tuple[int, str]] = {}
        self._ancestors: dict[int, str] = {}

    def visit(self, value: Any, path: str, in_module: bool, nnx_variable: object = None) -> Node:
        if isinstance(value, Variable):
            return Site(self._slot_of(value._cell, path), value._view)
        if is_bare(value) and not (in_module and isinstance(value, np.generic)):
            if in_module:
                raise bare_array_error(path, value)
            return Site(self._slot_of(_bare_cell(value, nnx_variable), path), bare=True)
        if id(value) in self._ancestors:
            raise ValueError(
                f"{path} refers back to {self._ancestors[id(value)] or 'the root'}, which holds it. "
                "A model cannot contain itself: remove that reference."
            )
        opened = open_container(value, in_module)
        if opened is None:
            return _constant(value, path, in_module)
        kind, labels, children = opened
        in_module = in_module or kind.tag == "module"
        self._ancestors[id(value)] = path
        if kind.is_nnx_variable:
            nnx_variable = value
        nodes = [
            self.visit(child, join(path, label), in_module, nnx_variable) for label, child in zip(labels, children)
        ]
        del self._ancestors[id(value)]
        return Branch(kind, labels, tuple(nodes))

    def _slot_of(self, cell: Cell, path: str) -> int:
        index, first_path = self._first_use.setdefault(id(cell.identity), (len(self.cells), path))
        if index == len(self.cells):
            self.cells.append(cell)
        elif cell is not self.cells[index]:
            for first, second in zip(_form(self.cells[index]), _form(cell)):
                if first and second and first != second:
                    raise TieError(
                        f"{first_path} and {path} are one parameter in two forms: {first} and {second}. "
                        "Move, cast or freeze the whole model to keep the tie, or sn.clone one part to untie it."
                    )
        return index


def _form(cell: Cell) -> tuple[str | None, ...]:
    """What all uses of one parameter must agree on, in words."""
    roundings = ", then ".join(map(str, cell.precisions[1:]))
    return (
        location(cell.array),
        str(getattr(cell.array, "dtype", "")),
        f"rounded to {roundings}" if roundings else "not rounded",
        "frozen" if cell.slot.frozen else "not frozen",
    )


def _bare_cell(value: Any, nnx_variable: object) -> Cell:
    if isinstance(value, np.generic):  # A scalar has no identity to tie by.
        value = np.asarray(value)
    array, pattern = value, None
    if is_sparse(value):
        array, pattern = split_sparse(value)
    if nnx_variable is None:
        return Cell(array, Slot(is_state=not is_inexact(array), pattern=pattern), identity=value)
    is_trained = is_inexact(array) and is_nnx(type(nnx_variable), "Param")
    return Cell(array, Slot(is_state=not is_trained, pattern=pattern), NnxIdentity.of(nnx_variable, value))


def _constant(value: Any, path: str, in_module: bool) -> Constant:
    hidden = next(hidden_params(value), None)
    if hidden is not None:
        what = "an array" if is_bare(hidden) else f"a {type(hidden).__name__}"
        raise TypeError(
            f"{path or 'The model'} is a {type(value).__name__} that conceals {what}, which would never be "
            "trained, moved or saved. Hold it in a field of an sn.Module and use it in __call__ "
            "(for jax.checkpoint(layer), write sn.Remat(layer))."
        )
    if in_module and isinstance(value, Iterator):
        raise TypeError(
            f"{path} is a {type(value).__name__}, which can be read only once, so any layers in it would never be "
            "trained. Make it a list."
        )
    if in_module and not is_hashable(value):
        raise TypeError(
            f"{path} is a {type(value).__name__}, which is not hashable. A field must be a Param, a State, "
            "a module, a tuple, list or dict of those, or a hashable constant."
        )
    return Constant(value)


class Builder:
    """Makes objects from nodes, one object for all equal uses of a parameter or a module."""

    def __init__(self, cells: Sequence[Cell], edit: Edit | None = None) -> None:
        self._cells, self._edit = cells, edit
        self._made: dict[Node, Any] = {}
        self._bare_ids: set[int] = set()
        self._nnx_variables: dict[tuple[int, ...], Any] = {}

    def build(self, node: Node, path: str, in_module: bool) -> Any:
        if self._edit and (edited := self._edit(path, node, in_module)) is not KEEP:
            return edited
        if isinstance(node, Constant):
            return node.for_use()
        if isinstance(node, Site):
            if node not in self._made:
                cell = self._cells[node.slot]
                self._made[node] = self._bare(cell) if node.bare else variable(cell, node.view)
            return self._made[node]
        children = self.children(node, path, in_module)
        made = close_container(node.kind, children, in_module)
        if node.kind.is_nnx_variable:
            arrays = jax.tree.leaves(children, lambda child: isinstance(child, Variable | Record))
            if arrays and all(isinstance(array, jax.Array | np.ndarray) for array in arrays):
                return self._nnx_variables.setdefault(tuple(map(id, arrays)), made)
        if is_module(node) and not self._edit:
            return self._made.setdefault(node, made)
        return made

    def children(self, node: Branch, path: str = "", in_module: bool = False) -> list[Any]:
        in_module = in_module or is_module(node)
        paths = [join(path, label) for label in node.labels] if self._edit else node.labels
        return [self.build(child, where, in_module) for where, child in zip(paths, node.children)]

    def _bare(self, cell: Cell) -> Any:
        array = cell.array
        if is_array(array) and cell.slot.pattern:
            return cell.slot.pattern.matrix(array)
        # One object in two slots would read as a tie the next time the tree is traversed.
        if id(array) in self._bare_ids and isinstance(array, jax.Array | np.ndarray):
            array = array.copy()
        self._bare_ids.add(id(array))
        return array
