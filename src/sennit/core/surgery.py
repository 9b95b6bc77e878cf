"""Changing a model's structure: freezing, tying, untying and replacing parts."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from sennit.core.cell import Cell
from sennit.core.errors import TieError
from sennit.core.layout import Layout, Node, Site, descend
from sennit.core.param import Variable, is_bare, variable
from sennit.core.paths import Where, normalise, select, unknown_path
from sennit.core.traversal import KEEP, Builder, Flat, flatten, unflatten
from sennit.core.views import apply_view, compose, invert

T = TypeVar("T")


def freeze(tree: T, where: Where = None) -> T:
    """Exclude parameters from training. Freezing one site freezes its whole tie.

    `where` is a path prefix, a list of them, or a predicate on the path. Outside a `Module`, a frozen
    array becomes a `Param`, since a plain array has nowhere to keep the mark.

    >>> list(sn.params(sn.freeze(sn.Dense(2, 3), "weight")))
    ['bias']
    """
    return _set_frozen(tree, where, True)


def thaw(tree: T, where: Where = None) -> T:
    """Undo `freeze`."""
    return _set_frozen(tree, where, False)


def _set_frozen(tree: Any, where: Where, frozen: bool) -> Any:
    layout, cells = flatten(tree)
    cells = list(cells)
    changed = [i for i in layout.selected(where) if not cells[i].slot.is_state and cells[i].slot.frozen != frozen]
    for index in changed:
        cells[index] = dataclasses.replace(cells[index], slot=cells[index].slot._replace(frozen=frozen))
    root = wrapped(layout, changed).root
    return Flat(Layout(root, tuple(cell.slot for cell in cells)), cells).build()


def wrapped(layout: Layout, indices: Collection[int]) -> Layout:
    """`layout` with a `Param` or `State` in place of each plain array of some slots."""
    chosen = set(indices)
    return layout.mapped(lambda n: n._replace(bare=False) if isinstance(n, Site) and n.slot in chosen else n)


def replace(tree: T, path: str, value: Any) -> T:
    """A model with `value` at `path`, which may name a parameter, a sub-module or a constant.

    A parameter put in place of a tied one replaces it at every site, so the tie holds; `untie` first to
    change one site. `value` may be made from parts of `tree`, and is then tied to them.

    >>> sn.replace(sn.Dense(2, 3), "bias", None).bias is None
    True
    """
    flat = flatten(tree)
    path, node = find(flat.layout, path)
    changes = {path: value}
    if isinstance(node, Site) and (isinstance(value, Variable) or is_bare(value)):
        old_shape = variable(flat.cells[node.slot], node.view).shape
        if value.shape != old_shape:
            raise ValueError(
                f"{path} has shape {old_shape}, but its replacement has {value.shape}. "
                "To change a shape, replace the whole layer."
            )
        # Another view of the same parameter keeps the tie as it is.
        is_same = isinstance(value, Variable) and value._cell.identity is flat.cells[node.slot].identity
        for other_path, site in [] if is_same else flat.layout.uses[node.slot]:
            if isinstance(value, Variable):
                view = compose(value._view, compose(invert(node.view), site.view))
                changes[other_path] = variable(value._cell, view)
            else:
                changes[other_path] = value
    return _renewed(flat.build(lambda at, *_: changes.get(at, KEEP)))


def with_value(tree: T, parameter: Variable, value: Any) -> T:
    """`tree` with one parameter showing `value`. Unlike after `replace`, writes to its `State` still reach `tree`."""
    (layout, cells), old = flatten(tree), parameter._cell
    new = Cell(value if old.slot.pattern else apply_view(value, invert(parameter._view)), old.slot)
    return Flat(layout, [new if cell.identity is old.identity else cell for cell in cells]).build()


def tie(tree: T, source: str, *targets: str, view: Callable[[Any], Any] | None = None) -> T:
    """Make the parameters at `targets` the same as those at `source`, whose values are kept.

    The paths name single parameters or sub-trees of one shape. `view` turns the source into the target.

    >>> model = sn.Chain(sn.Dense(4, 2), sn.Dense(2, 4))
    >>> sn.ties(sn.tie(model, "layers[0].weight", "layers[1].weight", view=lambda w: w.T))
    [['layers[0].weight', 'layers[1].weight']]
    """
    if not targets:
        raise TypeError("tie needs a source path and at least one target path.")
    for target in targets:
        flat = flatten(tree)
        origins, destinations = _sites_below(flat, source), _sites_below(flat, target)
        if not origins or origins.keys() != destinations.keys():
            raise TieError(f"{source} and {target} cannot be tied: they do not hold matching parameters.")
        for label in origins:
            tree = _tie_sites(tree, normalise(source) + label, normalise(target) + label, view)
    return tree


def _tie_sites(tree: Any, source: str, target: str, view: Callable[[Any], Any] | None) -> Any:
    flat = flatten(tree)
    site: Any = flat.layout.nodes[source]
    if view is not None:  # A plain array cannot show a view, so both ends become Params.
        flat = Flat(wrapped(flat.layout, [site.slot]), flat.cells)
        tree, site = flat.build(), flat.layout.nodes[source]
    value = flat.cells[site.slot].identity if site.bare else Builder(flat.cells).build(site, source, False)
    if view is not None and not isinstance(value := view(value), Variable):
        raise TieError("view must return a tied view, made with .T, .transpose, .reshape or .flip.")
    return replace(tree, target, value)


def untie(tree: T, where: Where = None) -> T:
    """Give each tied site that `where` picks a parameter of its own, with the value that it shows now."""
    flat = flatten(tree)
    layout = flat.layout
    chosen = select((path for uses in layout.uses for path, _ in uses), where)

    def separate(path: str, node: Node, _: bool) -> Any:
        if not isinstance(node, Site) or path not in chosen or len(layout.uses[node.slot]) == 1:
            return KEEP
        cell = flat.cells[node.slot]
        slot = cell.slot._replace(pattern=variable(cell, node.view).pattern)
        own = Cell(apply_view(cell.array, layout.view(node.slot, node)).copy(), slot)
        return Builder([own]).build(Site(0, bare=node.bare), path, False)

    return _renewed(flat.build(separate))


def find(layout: Layout, path: str) -> tuple[str, Node]:
    path = normalise(path)
    if path not in layout.nodes:
        raise unknown_path(path, layout.nodes)
    return path, layout.nodes[path]


def _sites_below(flat: Flat, path: str) -> dict[str, Site]:
    path, node = find(flat.layout, path)
    below = descend(node, path)
    return {at.removeprefix(path): site for at, site in below if isinstance(site, Site)}


def _renewed(tree: Any) -> Any:
    """Traversing the edited tree checks it and numbers its parameters afresh."""
    flat = flatten(tree)
    return unflatten(flat.layout, flat.arrays)
