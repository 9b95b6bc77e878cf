"""Finding, in a second tree, what stands at the sites of the first."""

from collections.abc import Iterator
from typing import Any

from sennit.core.arrays import is_array
from sennit.core.constants import Constant
from sennit.core.layout import Layout, Node, Site
from sennit.core.paths import is_under
from sennit.core.traversal import flatten
from sennit.core.types import PyTree
from sennit.core.views import apply_view, compose, invert

_NONE = Constant(None)


def values_at_sites(layout: Layout, other: PyTree, indices: list[int]) -> Iterator[tuple[list[Any], bool]]:
    """For each slot: the values of `other` at its sites, and whether they are all one object.

    Each value is turned to lie as the slot does at its home. Sites that `other` ties with one `Param`
    give one value between them.
    """
    theirs = flatten(other)
    if theirs.layout.root != layout.root:
        _refuse_extra_sites(layout, theirs.layout)
    for index in indices:
        found: list[Any] = []
        sources: list[object] = []
        for path, site in layout.uses[index]:
            node = _node_at(theirs.layout, path)
            if isinstance(node, Constant):
                found.append(node.value)
                sources.append(node)
                continue
            if not isinstance(node, Site):
                raise ValueError(f"{path} is a parameter in the first tree but a container in another.")
            _require_same_pattern(layout, site, theirs.layout, node, path)
            to_home = compose(invert(layout.view(index, site)), layout.view(index))
            view = compose(theirs.layout.view(node.slot, node), to_home)
            if node.bare or (node.slot, view) not in sources:
                array = theirs.cells[node.slot].array
                found.append(apply_view(array, view) if is_array(array) else array)
                sources.append((node.slot, view))
        yield found, len(set(sources)) == 1


def _node_at(layout: Layout, path: str) -> Node:
    if path in layout.nodes:
        return layout.nodes[path]
    if any(node == _NONE and is_under(path, above) for above, node in layout.nodes.items()):
        return _NONE
    raise ValueError(f"{path} is in the first tree but not in another. Put None there to leave it out.")


def _refuse_extra_sites(layout: Layout, other: Layout) -> None:
    for uses in other.uses:
        for path, _ in uses:
            if path not in layout.nodes or layout.nodes[path] == _NONE:
                raise ValueError(f"Another tree has an array at {path}, where the first has none.")


def _require_same_pattern(layout: Layout, site: Site, other: Layout, other_site: Site, path: str) -> None:
    ours, theirs = layout.slots[site.slot].pattern, other.slots[other_site.slot].pattern
    if theirs and (not ours or ours.viewed(site.view) != theirs.viewed(other_site.view)):
        raise ValueError(f"{path} does not have the same sparsity pattern in every tree.")
