"""Changing a model's structure: freezing, tying, untying and replacing parts."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import snapshot
from sennit.core.cell import Cell, NnxIdentity
from sennit.core.errors import TieError
from sennit.core.layout import Layout, Node, Site, descend
from sennit.core.param import Variable, is_bare, variable
from sennit.core.paths import Where, is_under, normalise, select, unknown_path
from sennit.core.traversal import KEEP, Builder, Flat, flatten
from sennit.core.types import Model, PyTree
from sennit.core.views import apply_view, compose, invert

Parameter = Variable | jax.Array
"""What stands at a site: a `Param` or `State`, or outside a module a plain array."""


def freeze(tree: Model, where: Where = None) -> Model:
    """Exclude parameters from training. Freezing one site freezes its whole tie.

    Outside a `Module`, a frozen array becomes a `Param`, since a plain array has nowhere to keep the mark.

    Args:
        tree: Any model.
        where: A path prefix, a list of them, or a predicate on the path. By default, every parameter.

    Returns:
        The model with those parameters frozen. They keep their identity.

    Example:
        >>> list(sn.params(sn.freeze(sn.Dense(2, 3), "weight")))
        ['bias']
    """
    return _set_frozen(tree, where, True)


def thaw(tree: Model, where: Where = None) -> Model:
    """Undo `freeze`.

    Args:
        tree: Any model.
        where: A path prefix, a list of them, or a predicate on the path. By default, every parameter.

    Returns:
        The model with those parameters trainable.
    """
    return _set_frozen(tree, where, False)


def replace(tree: Model, path: str, value: Any) -> Model:
    """Put another parameter, sub-module or constant in a model.

    A parameter put in place of a tied one replaces it at every site, so the tie holds; `untie` first to
    change one site.

    Args:
        tree: Any model.
        path: Such as `"layers[0].weight"`.
        value: What to put there. If it is made from parts of `tree`, it is tied as those parts were.

    Returns:
        The changed model.

    Example:
        >>> sn.replace(sn.Dense(2, 3), "bias", None).bias is None
        True
    """
    flat = flatten(tree)
    path, node = find(flat.layout, path)
    edit = _Edit(flat)
    value = _with_earlier_ties(flat, value)
    if isinstance(node, Site) and (isinstance(value, Variable) or is_bare(value)):
        edit.put_parameter(path, value)
    else:
        edit.put(path, _with_outside_ties(flat, path, value))
    return edit.result()


def tie(tree: Model, source: str, *targets: str, view: Callable[[Any], Any] | None = None) -> Model:
    """Make the parameters at `targets` the same as those at `source`, whose values are kept.

    Args:
        tree: Any model.
        source: The path of a parameter or a sub-tree.
        *targets: The paths of parameters or sub-trees of the same shape.
        view: Turns each parameter of the source into a view with the target's shape, such as `lambda w: w.T`.

    Returns:
        The model with those ties.

    Example:
        >>> model = sn.Chain(sn.Dense(4, 2), sn.Dense(2, 4))
        >>> sn.ties(sn.tie(model, "layers[0].weight", "layers[1].weight", view=lambda w: w.T))
        [['layers[0].weight', 'layers[1].weight']]
    """
    if not targets:
        raise TypeError("tie needs a source path and at least one target path.")
    flat = flatten(tree)
    origins = _sites_below(flat.layout, source)
    if view is not None:  # A plain array cannot show a view, so both ends become Params.
        flat = Flat(wrapped(flat.layout, [site.slot for site in origins.values()]), flat.cells)
    edit = _Edit(flat)
    for target in targets:
        if not origins or origins.keys() != _sites_below(flat.layout, target).keys():
            raise TieError(f"{source} and {target} cannot be tied: they do not hold matching parameters.")
        for label in origins:
            parameter = edit.parameter_at(normalise(source) + label)
            if view is not None:
                parameter = view(parameter)
                if not isinstance(parameter, Variable):
                    raise TieError("view must return a tied view, made with .T, .transpose, .reshape or .flip.")
            edit.put_parameter(normalise(target) + label, parameter)
    return edit.result()


def untie(tree: Model, where: Where = None) -> Model:
    """Give tied sites parameters of their own, with the values that they show.

    Args:
        tree: Any model.
        where: A path prefix, a list of them, or a predicate on the path. By default, every site.

    Returns:
        The model without those ties.
    """
    flat = flatten(tree)
    layout = flat.layout
    edit = _Edit(flat)
    for path in select(layout.site_paths, where):
        site = layout.nodes[path]
        assert isinstance(site, Site)
        if len(layout.uses[site.slot]) > 1:
            cell = flat.cells[site.slot]
            slot = cell.slot._replace(pattern=variable(cell, site.view).pattern)
            own = Cell(apply_view(cell.array, layout.view(site.slot, site)).copy(), slot)
            edit.put(path, Builder([own]).build(Site(0, bare=site.bare), path, False))
    return edit.result()


def wrapped(layout: Layout, indices: Collection[int]) -> Layout:
    """`layout` with a `Param` or `State` in place of each plain array of some slots."""
    chosen = set(indices)

    def wrap(node: Node) -> Node:
        return node._replace(bare=False) if isinstance(node, Site) and node.slot in chosen else node

    return layout.mapped(wrap)


def with_value(tree: Model, parameter: Variable, value: jax.Array) -> Model:
    """`tree` with one parameter showing `value`. All its other cells are those of `tree`."""
    layout, cells = flatten(tree)
    old = parameter._cell
    stored = value if old.slot.pattern else apply_view(value, invert(parameter._view))
    new = Cell(stored, old.slot)
    return Flat(layout, [new if cell.identity is old.identity else cell for cell in cells]).build()


def find(layout: Layout, path: str) -> tuple[str, Node]:
    """The path as the layout spells it, and the node there."""
    path = normalise(path)
    if path not in layout.nodes:
        raise unknown_path(path, layout.nodes)
    return path, layout.nodes[path]


class _Edit:
    """Changes to a model, which are collected so that it is built again only once."""

    def __init__(self, flat: Flat) -> None:
        # A plain array in a new NNX variable would be a new parameter, so for the edit those are held in Params.
        in_nnx = [index for index, cell in enumerate(flat.cells) if isinstance(cell.identity, NnxIdentity)]
        self._to_unwrap = {path for index in in_nnx for path, site in flat.layout.uses[index] if site.bare}
        self._flat = Flat(wrapped(flat.layout, in_nnx), flat.cells) if in_nnx else flat
        self._changes: dict[str, Any] = {}
        self._paths_by_identity: dict[int, set[str]] = defaultdict(set)
        for cell, uses in zip(flat.cells, flat.layout.uses):
            self._paths_by_identity[id(cell.identity)].update(path for path, _ in uses)

    def parameter_at(self, path: str) -> Parameter:
        if path in self._changes:
            return self._changes[path]
        site = self._flat.layout.nodes[path]
        assert isinstance(site, Site)
        cell = self._flat.cells[site.slot]
        return cell.identity if site.bare else variable(cell, site.view)  # type: ignore[return-value]

    def put(self, path: str, value: Any) -> None:
        self._changes[path] = value

    def put_parameter(self, path: str, new: Parameter) -> None:
        """Put `new` at `path`, and at every site that is tied to it."""
        old = self.parameter_at(path)
        if new.shape != old.shape:
            raise ValueError(
                f"{path} has shape {old.shape}, but its replacement has {new.shape}. "
                "To change a shape, replace the whole layer."
            )
        if _identity(new) is _identity(old):  # Another view of the same parameter keeps the tie as it is.
            self.put(path, new)
            return
        paths = self._paths_by_identity.pop(id(_identity(old)))
        self._paths_by_identity[id(_identity(new))].update(paths)
        for other in paths:
            if isinstance(new, Variable):
                from_here = compose(invert(getattr(old, "_view", ())), getattr(self.parameter_at(other), "_view", ()))
                self.put(other, variable(new._cell, compose(new._view, from_here)))
            else:
                self.put(other, new)

    def result(self) -> PyTree:
        # Traversing the edited tree checks it and numbers its parameters afresh.
        flat = flatten(self._flat.build(lambda path, *_: self._changes.get(path, KEEP)))
        if self._to_unwrap:
            flat = self._unwrapped(flat)
        result = flat.with_arrays(flat.arrays)
        for new, old in zip(flatten(result).cells, flat.cells):
            new.ancestors = (*old.ancestors, old.identity)
        return result

    def _unwrapped(self, flat: Flat) -> Flat:
        """Plain arrays again in the NNX variables, wherever the variables alone can show the tie."""
        plain = {
            index
            for index, (cell, uses) in enumerate(zip(flat.cells, flat.layout.uses))
            if isinstance(cell.identity, NnxIdentity)
            and not cell.slot.frozen
            and all(site.bare or (path in self._to_unwrap and not site.view) for path, site in uses)
        }

        def unwrap(node: Node) -> Node:
            if isinstance(node, Site) and isinstance(flat.cells[node.slot].identity, NnxIdentity):
                return node._replace(bare=node.slot in plain)
            return node

        return Flat(flat.layout.mapped(unwrap), flat.cells)


def _identity(parameter: Parameter) -> object:
    return parameter._cell.identity if isinstance(parameter, Variable) else parameter


def _with_earlier_ties(flat: Flat, value: PyTree) -> PyTree:
    """`value`, tied to each parameter of the model that an earlier `replace` made from one of its own."""
    if not any(cell.ancestors for cell in flat.cells) or not jax.tree.leaves(value) or is_bare(value):
        return value
    part = flatten(value)
    present = {id(cell.identity) for cell in flat.cells}
    heirs = {id(ancestor): cell for cell in flat.cells for ancestor in cell.ancestors}
    cells = list(part.cells)
    for index, cell in enumerate(cells):
        heir = heirs.get(id(cell.identity))
        if heir is not None and heir.array is cell.array and id(cell.identity) not in present:
            cells[index] = cell.holding(cell.array)
            cells[index].identity = heir.identity
    return value if all(map(operator.is_, cells, part.cells)) else Flat(part.layout, cells).build()


def _with_outside_ties(flat: Flat, path: str, value: PyTree) -> PyTree:
    """`value`, tied to the rest of the model wherever it derives from the part at `path` that it will replace.

    Functions such as `replace` and `testmode` give new parameters that hold the very same arrays.
    """
    layout = flat.layout
    tied = {}
    for label, site in _sites_below(layout, path).items():
        outside = [other for other, _ in layout.uses[site.slot] if not is_under(other, path)]
        if outside:
            tied[label] = flat.cells[site.slot], outside[0]
    if not tied:
        return value
    part = flatten(value)
    identities = {id(cell.array): cell.identity for cell, _ in tied.values()}
    cells = list(part.cells)
    for index, cell in enumerate(cells):
        if cell.is_derived and id(cell.array) in identities:
            cells[index] = cell.holding(cell.array)
            cells[index].identity = identities[id(cell.array)]
    kept = {id(cell.identity) for cell in cells}
    for label, (old, other) in tied.items():
        node = part.layout.nodes.get(label.removeprefix("."))
        if isinstance(node, Site) and cells[node.slot].is_derived and id(old.identity) not in kept:
            raise TieError(
                f"{path}{label} was tied to {other}, but its replacement is a changed copy, which would not be. To "
                "keep the tie, change the whole model or replace that parameter. To end it, sn.untie the model first."
            )
    return Flat(part.layout, cells).build()


def _set_frozen(tree: Model, where: Where, frozen: bool) -> Model:
    layout, old_cells = flatten(tree)
    cells = list(old_cells)
    changed = [i for i in layout.selected(where) if not cells[i].slot.is_state and cells[i].slot.frozen != frozen]
    for index in changed:
        array = cells[index].array
        cells[index] = cells[index].holding(snapshot(array) if isinstance(array, np.ndarray) else array)
        cells[index].slot = cells[index].slot._replace(frozen=frozen)
    root = wrapped(layout, changed).root
    return Flat(Layout(root, tuple(cell.slot for cell in cells)), cells).build()


def _sites_below(layout: Layout, path: str) -> dict[str, Site]:
    """The sites at or below a path, by what follows it in their own paths."""
    path, node = find(layout, path)
    return {at.removeprefix(path): site for at, site in descend(node, path) if isinstance(site, Site)}
