"""Filling a template, the `like=` of `load`, with what a file holds."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from sennit.core.arrays import X64_SWITCH, is_inexact, is_key, is_traced
from sennit.core.cell import Slot
from sennit.core.constants import Constant
from sennit.core.errors import TieError
from sennit.core.layout import Layout, Node, Site
from sennit.core.param import Variable, variable
from sennit.core.surgery import wrapped
from sennit.core.traversal import KEEP, Flat
from sennit.core.types import PyTree
from sennit.core.views import apply_view, compose, invert
from sennit.files.writing import PathLike


class _Stored(NamedTuple):
    """A value of the file, as the template would store it. Those of one `source` need no comparing."""

    array: Array | np.ndarray
    slot: Slot
    source: object = None


def fill(path: PathLike, saved: Flat, template: Flat, *, from_sennit: bool) -> PyTree:
    """The template with the values that `saved`, which was read from `path`, has at the same paths."""
    layout = template.layout
    _require_room(path, saved, layout)
    arrays = []
    slots = []
    for index, cell in enumerate(template.cells):
        uses = layout.uses[index]
        if not from_sennit:  # Another program may have saved a tie at only one of its sites.
            uses = [(at, site) for at, site in uses if at in saved.layout.nodes] or uses
        stored = _read_parameter(path, saved, template, uses)
        frozen = stored.slot.frozen if from_sennit else cell.slot.frozen
        slots.append(cell.slot._replace(frozen=frozen and not cell.slot.is_state, pattern=stored.slot.pattern))
        arrays.append(placed_like(cell.array, stored.array, layout.paths[index]))
    root = wrapped(layout, [index for index, slot in enumerate(slots) if slot.frozen]).root
    filled = Flat.of(Layout(root, tuple(slots)), arrays)
    if layout.is_module:
        return filled.build()

    def saved_number(at: str, node: Node, in_module: bool) -> object:
        """Outside a module, a number or a string is data, such as a step count, and not a setting."""
        found = saved.layout.nodes.get(at)
        if not in_module and isinstance(found, Constant) and _is_plain(found) and _is_plain(node):
            return found.value
        return KEEP

    return filled.build(saved_number)


def placed_like(like: object, array: Array | np.ndarray, at: str) -> Array | np.ndarray:
    """`array` in NumPy if `like` is, and otherwise in JAX, on the devices of `like`. `at` is its path."""
    if isinstance(like, np.ndarray | np.generic):
        return array
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"{at} was saved as {array.dtype}, which JAX would narrow. To load it, {X64_SWITCH}.")
    if isinstance(like, Array) and not is_traced(like) and like.committed:
        return jax.device_put(array, like.sharding)
    return jax.device_put(array)


def _is_plain(node: Node) -> bool:
    return isinstance(node, Constant) and type(node.value) in (bool, int, float, str)


def _require_room(path: PathLike, saved: Flat, layout: Layout) -> None:
    """Every array and every tie of the file must have a place in the template."""
    for cell, uses in zip(saved.cells, saved.layout.uses):
        places = {}
        for at, _ in uses:
            node = layout.nodes.get(at)
            if isinstance(node, Site):
                places[node.slot] = at
                continue
            is_needless_bias = node == Constant(None) and at.endswith("bias") and not np.any(cell.array)
            if not is_needless_bias:
                raise ValueError(f"{path} holds an array at {at}, but the template has none there.")
        if len(places) > 1:
            raise TieError(
                f"{' and '.join(places.values())} are tied in {path}, but not in the template. "
                "Tie them with sn.tie, and sn.untie the loaded model if you want them apart."
            )


def _read_parameter(path: PathLike, saved: Flat, template: Flat, uses: list[tuple[str, Site]]) -> _Stored:
    """The one value that the file holds at all these uses of a parameter."""
    (first_path, first_site), *other_uses = uses
    first = _read_site(path, saved, template, first_path, first_site)
    for at, site in other_uses:
        other = _read_site(path, saved, template, at, site)
        if other.source and other.source == first.source:
            continue
        if other.slot.pattern != first.slot.pattern or _bits(other.array) != _bits(first.array):
            raise TieError(
                f"{first_path} and {at} are tied in the template, but {path} holds different values for them. "
                "Load it into sn.untie(template)."
            )
    return first


def _read_site(path: PathLike, saved: Flat, template: Flat, at: str, site: Site) -> _Stored:
    source = saved.layout.nodes.get(at)
    if not isinstance(source, Site):
        raise ValueError(f"The template has an array at {at}, but {path} has none there.")
    cell = saved.cells[source.slot]
    found = variable(cell, source.view)
    _require_alike(path, at, found, variable(template.cells[site.slot], site.view))
    if found.pattern:
        return _Stored(cell.array, cell.slot._replace(pattern=found.pattern.viewed(invert(site.view))))
    view = compose(source.view, invert(site.view))
    return _Stored(apply_view(cell.array, view), cell.slot, (source.slot, view))


def _require_alike(path: PathLike, at: str, found: Variable, expected: Variable) -> None:
    if found.shape != expected.shape:
        raise ValueError(f"{at} has shape {found.shape} in {path}, but {expected.shape} in the template.")
    if (found.pattern is None) != (expected.pattern is None):
        raise ValueError(f"{at} is sparse in only one of {path} and the template.")
    if is_inexact(found) != is_inexact(expected):
        raise ValueError(f"{at} is floating in only one of {path} and the template.")


def _bits(array: Array | np.ndarray) -> tuple[np.dtype, bytes]:
    data = jax.random.key_data(array) if is_key(array) else array
    return array.dtype, np.asarray(data).tobytes()
