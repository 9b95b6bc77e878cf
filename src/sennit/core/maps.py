"""Listing a model's parameters and mapping over them."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from sennit.core.arrays import is_array
from sennit.core.cell import Cell
from sennit.core.constants import Constant
from sennit.core.errors import TieError
from sennit.core.layout import Layout, Node, Site
from sennit.core.paths import Where, is_under
from sennit.core.random import branched_for_a_clone
from sennit.core.running import stream_for_a_copy
from sennit.core.traversal import Flat, flatten
from sennit.core.types import Model, PyTree
from sennit.core.views import apply_view, compose, invert

Merge = Literal["sum"] | Callable[[list[Any]], Any] | None
_NONE = Constant(None)


def params(tree: PyTree, where: Where = None) -> dict[str, jax.Array]:
    """List the trainable parameters, each once.

    Args:
        tree: Any model.
        where: A path prefix, a list of them, or a predicate on the path. By default, all.

    Returns:
        The arrays by path. A sparse parameter gives its stored values.

    Example:
        >>> list(sn.params(sn.Chain(sn.Dense(2, 3), sn.Dense(3, 1, bias=False))))
        ['layers[0].weight', 'layers[0].bias', 'layers[1].weight']
    """
    flat = flatten(tree)
    return {flat.layout.paths[index]: flat.shown(index) for index in flat.layout.trainable(where)}


def ties(tree: PyTree) -> list[list[str]]:
    """List the ties of a model.

    Args:
        tree: Any model.

    Returns:
        For each parameter that is used in several places, the paths of those places.
    """
    return [[path for path, _ in uses] for uses in flatten(tree).layout.uses if len(uses) > 1]


def clone(tree: Model) -> Model:
    """Make an independent copy of a model.

    Args:
        tree: Any model.

    Returns:
        A model with new parameters of the same values, tied within itself as `tree` is, and not tied to `tree`.
        Its `Dropout` layers draw masks of their own.
    """
    flat = flatten(tree)
    arrays = [array.copy() for array in flat.arrays]
    flat.lent_layout()  # A running model's streams then move on, and with them those of the next step's clone.
    for index in flat.layout.random_slots:
        arrays[index] = branched_for_a_clone(stream_for_a_copy(flat.cells[index], arrays[index]))
    return Flat(flat.layout, list(map(Cell, arrays, flat.layout.slots))).build()


def fmap(f: Callable[..., Any], tree: Model, *others: PyTree, merge: Merge = None, where: Where = None) -> Model:
    """Call `f` once for each distinct parameter of a model, frozen or not, and keep its ties.

    Args:
        f: Gets a parameter's array, then the value at the same path in each of `others`, and returns the new array.
        tree: Any model.
        *others: Trees of the same shape. Where one has None for a leaf or a branch above it, `f` gets None.
        merge: Where `tree` has a tie and another tree holds separate arrays at its sites, how to combine them:
            `"sum"`, or a function of the list. Without it that is a `TieError`.
        where: A path prefix, a list of them, or a predicate on the path. By default, all.

    Returns:
        A model of the results. `State` stays as it is.

    Example:
        >>> s = jnp.ones(2)
        >>> sn.fmap(lambda p, g: p - g, {"x": s, "z": s}, {"x": 3 * s, "z": 13 * s}, merge="sum")["z"]
        Array([-15., -15.], dtype=float32)
    """
    return fmap_with_path(lambda _, *values: f(*values), tree, *others, merge=merge, where=where)


def fmap_with_path(
    f: Callable[..., Any], tree: Model, *others: PyTree, merge: Merge = None, where: Where = None
) -> Model:
    """`fmap` for a function that also needs each parameter's path.

    Args:
        f: Gets the path, and then what it would get from `fmap`.
        tree: Any model.
        *others: As for `fmap`.
        merge: As for `fmap`.
        where: As for `fmap`.

    Returns:
        A model of the results.
    """
    if not (merge in (None, "sum") or callable(merge)):
        raise ValueError(f"merge must be 'sum', a function of a list or None, not {merge!r}.")
    flat = flatten(tree)
    layout = flat.layout
    # The model that an optimiser is shown has None for its frozen parameters.
    indices = [i for i in layout.selected(where) if not layout.slots[i].is_state and flat.cells[i].array is not None]
    columns = [merged_values(layout, other, indices, merge) for other in others]
    results = {index: f(layout.paths[index], flat.shown(index), *values) for index, *values in zip(indices, *columns)}
    return flat.with_shown(results)


def merged_values(layout: Layout, other: PyTree, indices: list[int], merge: Merge) -> list[Any]:
    """For each of some slots of `layout`, the one value that `other` has for it."""
    values = []
    for index, (found, identical) in zip(indices, _values_at_sites(layout, other, indices)):
        present = [value for value in found if value is not None]
        if len(found) == 1 or not present or (identical and merge is None):
            values.append(found[0])
        elif merge is None:
            raise TieError(
                f"{' and '.join(path for path, _ in layout.uses[index])} are tied, but the other tree holds "
                "different values there. For a gradient from plain jax.grad, pass merge='sum' to add them."
            )
        elif merge == "sum":
            values.append(functools.reduce(operator.add, present))
        else:
            values.append(merge(present))
    return values


def _values_at_sites(layout: Layout, other: PyTree, indices: list[int]) -> Iterator[tuple[list[Any], bool]]:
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
