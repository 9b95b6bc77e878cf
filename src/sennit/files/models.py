"""Saving and loading models."""

from typing import Any

import jax
import numpy as np

from sennit.core.arrays import X64_SWITCH, is_inexact
from sennit.core.cell import Slot
from sennit.core.constants import Constant
from sennit.core.containers import Kind
from sennit.core.errors import TieError
from sennit.core.layout import Branch, Layout, Node, Site
from sennit.core.param import variable
from sennit.core.surgery import wrapped
from sennit.core.traversal import KEEP, Flat, flatten, unflatten
from sennit.core.views import apply_view, invert
from sennit.files.container import Contents, FormatError, interpreting, read_file, write_file
from sennit.files.encoding import Foreign, decode, encode
from sennit.files.writing import PathLike


def save(path: PathLike, tree: Any) -> None:
    """Write any model to one safetensors file, each parameter once. The old file stays whole until the new one is."""
    write_file(path, *encode(flatten(tree)))


def load(path: PathLike, like: Any = None) -> Any:
    """Read a model, or the model in a checkpoint. Nothing that the file names is imported or run.

    Built-in layers, tuples, lists and dicts need no template, and arrive on the default device. For anything else
    pass `like`, a model with the same paths, shapes and ties. It supplies classes, constants and devices; the
    file supplies values, dtypes, sparsity patterns and what is frozen.
    """
    return model_from(path, read_file(path), like)


def model_from(path: PathLike, contents: Contents, like: Any) -> Any:
    tensors, document = contents
    if document is None:
        if like is None:
            raise FormatError(f"{path} was not written by Sennit. Pass like= to read its tensors by path.")
        return _fill(path, _by_name(tensors), flatten(like), from_sennit=False)
    with interpreting(path):
        saved = decode(tensors, document)
    if like is not None:
        return _fill(path, saved, flatten(like), from_sennit=True)
    for at, node in saved.layout.nodes.items():
        part = node.value if isinstance(node, Constant) else node.kind.detail if isinstance(node, Branch) else None
        if isinstance(part, Foreign):
            raise FormatError(
                f"{path} holds {part.description} at {at or 'its root'}, which is not built in. "
                "Build a model of the same shape and pass it as like=."
            )
    arrays = [
        cell.array if entry["numpy"] else _to_jax(cell.array, at, None)
        for cell, at, entry in zip(saved.cells, saved.layout.paths, document["slots"])
    ]
    return unflatten(saved.layout, arrays)


def _by_name(tensors: dict[str, np.ndarray]) -> Flat:
    sites = tuple(Site(index, bare=True) for index in range(len(tensors)))
    root = Branch(Kind("foreign"), tuple(f".{name}" for name in tensors), sites)
    return Flat.of(Layout(root, (Slot(),) * len(tensors)), tensors.values())


def _fill(path: PathLike, saved: Flat, template: Flat, *, from_sennit: bool) -> Any:
    layout = template.layout
    _require_room(path, saved, layout)
    arrays, slots = [], []
    for index, (cell, uses) in enumerate(zip(template.cells, layout.uses)):
        # Another program may have saved a tie at only one of its sites.
        uses = [use for use in uses if from_sennit or use[0] in saved.layout.nodes] or uses
        (first_path, (array, slot)), *others = [(at, _read_site(path, saved, template, at, site)) for at, site in uses]
        for at, (other, other_slot) in others:
            if other_slot.pattern != slot.pattern or _bits(other) != _bits(array):
                raise TieError(
                    f"{first_path} and {at} are tied in the template, but {path} holds different values for them. "
                    "Load it into sn.untie(template)."
                )
        frozen = slot.frozen if from_sennit else cell.slot.frozen
        slots.append(cell.slot._replace(frozen=frozen and not cell.slot.is_state, pattern=slot.pattern))
        is_numpy = isinstance(cell.array, np.ndarray | np.generic)
        arrays.append(array if is_numpy else _to_jax(array, layout.paths[index], cell.array))
    root = wrapped(layout, [index for index, slot in enumerate(slots) if slot.frozen]).root

    def saved_number(at: str, node: Node, in_module: bool) -> Any:
        """Outside a module, a number or a string is data, such as a step count, and not a setting."""
        found = saved.layout.nodes.get(at)
        are_plain = all(isinstance(n, Constant) and type(n.value) in (bool, int, float, str) for n in (node, found))
        return found.value if are_plain and not in_module else KEEP  # type: ignore[union-attr]

    return Flat.of(Layout(root, tuple(slots)), arrays).build(None if layout.is_module else saved_number)


def _require_room(path: PathLike, saved: Flat, layout: Layout) -> None:
    """Every array and every tie of the file must have a place in the template."""
    for cell, uses in zip(saved.cells, saved.layout.uses):
        slots = {}
        for at, _ in uses:
            node = layout.nodes.get(at)
            if isinstance(node, Site):
                slots[node.slot] = at
            elif node != Constant(None) or not at.endswith("bias") or np.any(cell.array):
                raise ValueError(f"{path} holds an array at {at}, but the template has none there.")
        if len(slots) > 1:
            raise TieError(
                f"{' and '.join(slots.values())} are tied in {path}, but not in the template. "
                "Tie them with sn.tie, and sn.untie the loaded model if you want them apart."
            )


def _read_site(path: PathLike, saved: Flat, template: Flat, at: str, site: Site) -> tuple[Any, Slot]:
    """What the file holds at a site of the template, as the template would store it."""
    source = saved.layout.nodes.get(at)
    if not isinstance(source, Site):
        raise ValueError(f"The template has an array at {at}, but {path} has none there.")
    cell = saved.cells[source.slot]
    found, expected = variable(cell, source.view), variable(template.cells[site.slot], site.view)
    if found.shape != expected.shape:
        raise ValueError(f"{at} has shape {found.shape} in {path}, but {expected.shape} in the template.")
    for quality, test in {"sparse": lambda v: v.pattern is not None, "floating": is_inexact}.items():
        if test(found) != test(expected):
            raise ValueError(f"{at} is {quality} in only one of {path} and the template.")
    if found.pattern:
        return cell.array, cell.slot._replace(pattern=found.pattern.viewed(invert(site.view)))
    return apply_view(apply_view(cell.array, source.view), invert(site.view)), cell.slot


def _bits(array: Any) -> tuple[Any, bytes]:
    return array.dtype, np.asarray(array if isinstance(array, np.ndarray) else jax.random.key_data(array)).tobytes()


def _to_jax(array: Any, at: str, like: Any) -> jax.Array:
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"{at} was saved as {array.dtype}, which JAX would narrow. To load it, {X64_SWITCH}.")
    return jax.device_put(array, like.sharding if getattr(like, "committed", False) else None)
