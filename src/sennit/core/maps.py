"""Listing a model's parameters and mapping over them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from sennit.core.alignment import values_at_sites
from sennit.core.errors import TieError
from sennit.core.layout import Layout
from sennit.core.paths import Where
from sennit.core.traversal import flatten, unflatten

T = TypeVar("T")
Merge = Literal["sum"] | Callable[[list[Any]], Any] | None


def params(tree: Any, where: Where = None) -> dict[str, Any]:
    """The trainable parameters by path, each once. A sparse parameter gives its stored values.

    >>> list(sn.params(sn.Chain(sn.Dense(2, 3), sn.Dense(3, 1, bias=False))))
    ['layers[0].weight', 'layers[0].bias', 'layers[1].weight']
    """
    flat = flatten(tree)
    return {flat.layout.paths[index]: flat.shown(index) for index in flat.layout.trainable(where)}


def ties(tree: Any) -> list[list[str]]:
    """The groups of paths that hold one parameter."""
    return [[path for path, _ in uses] for uses in flatten(tree).layout.uses if len(uses) > 1]


def clone(tree: T) -> T:
    """A copy with new parameters: tied within itself as `tree` is, and not tied to `tree`."""
    flat = flatten(tree)
    return unflatten(flat.layout, [array.copy() for array in flat.arrays])


def fmap(f: Callable[..., Any], tree: T, *others: Any, merge: Merge = None, where: Where = None) -> T:
    """Call `f` once per distinct parameter of `tree`, frozen or not, and keep its ties. `State` stays as it is.

    `f` also gets the value at the same path in each of `others`, or None where that tree has None for the
    leaf or a branch above it. Where `tree` has a tie and another tree holds separate arrays at its sites,
    `merge` combines them: `"sum"`, or a function of the list. Without `merge` that is a `TieError`.

    >>> s = jnp.ones(2)
    >>> sn.fmap(lambda p, g: p - g, {"x": s, "z": s}, {"x": 3 * s, "z": 13 * s}, merge="sum")["z"]
    Array([-15., -15.], dtype=float32)
    """
    return fmap_with_path(lambda _, *values: f(*values), tree, *others, merge=merge, where=where)


def fmap_with_path(f: Callable[..., Any], tree: T, *others: Any, merge: Merge = None, where: Where = None) -> T:
    """Like `fmap`, with the parameter's path as the first argument of `f`."""
    if not (merge in (None, "sum") or callable(merge)):
        raise ValueError(f"merge must be 'sum', a function of a list or None, not {merge!r}.")
    flat = flatten(tree)
    layout = flat.layout
    # The model that an optimiser is shown has None for its frozen parameters.
    indices = [i for i in layout.selected(where) if not layout.slots[i].is_state and flat.cells[i].array is not None]
    columns = [merged_values(layout, other, indices, merge) for other in others]
    return flat.with_shown(
        {index: f(layout.paths[index], flat.shown(index), *values) for index, *values in zip(indices, *columns)}
    )


def merged_values(layout: Layout, other: Any, indices: list[int], merge: Merge) -> list[Any]:
    """For each of some slots of `layout`, the one value that `other` has for it."""
    values = []
    for index, (found, identical) in zip(indices, values_at_sites(layout, other, indices)):
        present = [value for value in found if value is not None]
        if len(found) == 1 or not present or (identical and merge is None):
            values.append(found[0])
        elif merge is None:
            raise TieError(
                f"{' and '.join(path for path, _ in layout.uses[index])} are tied, but the other tree holds "
                "different values there. For a gradient from plain jax.grad, pass merge='sum' to add them."
            )
        else:
            values.append(functools.reduce(operator.add, present) if merge == "sum" else merge(present))
    return values
