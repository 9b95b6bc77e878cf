"""Saving and loading models."""

import functools
import itertools
import json
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.cell import Slot
from sennit.core.containers import Kind
from sennit.core.layout import Branch, Layout, Site
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.core.types import Model, PyTree
from sennit.devices.meshes import row_of
from sennit.devices.processes import from_first, text_from_first
from sennit.devices.shards import from_parts
from sennit.files.container import (
    Contents,
    FormatError,
    JsonObject,
    Tensors,
    interpreting,
    read_file,
    write_file,
)
from sennit.files.encoding import decode, dotted_names, encode
from sennit.files.migrate import migrate
from sennit.files.pytorch.axes import ambiguous_weights
from sennit.files.structure import foreign_part
from sennit.files.templates import fill, placed_like
from sennit.files.writing import PathLike


def save(path: PathLike, tree: PyTree) -> None:
    """Write a model to one safetensors file, each parameter once. An old file stays whole until the new one is.

    Args:
        path: The file to write. Its folder must exist.
        tree: A module, or any tree of modules, arrays and constants.

    Example:
        >>> import tempfile
        >>> encoder = sn.Dense(4, 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sn.save(f"{folder}/model.safetensors", sn.Chain(encoder, encoder.transposed()))
        ...     sn.ties(sn.load(f"{folder}/model.safetensors"))
        [['layers[0].weight', 'layers[1].weight']]
    """
    write_file(path, *encode(flatten(tree)))


@overload
def load(path: PathLike, like: None = None) -> PyTree: ...


@overload
def load(path: PathLike, like: Model, *, check_axes: bool = True) -> Model: ...


def load(path: PathLike, like: PyTree = None, *, check_axes: bool = True) -> PyTree:
    """Read a model, or the model in a checkpoint. Nothing that the file names is imported or run.

    Args:
        path: A file that `save` or a `Checkpoint` wrote. With `like`, also another program's safetensors file whose
            tensors are named by the template's paths and laid out as Sennit's are. For PyTorch's, use `from_torch`.
        like: A template: a model with the same paths, shapes and ties. It supplies classes, constants and devices,
            and the file supplies values, dtypes, sparsity patterns and what is frozen. Built-in layers, tuples, lists
            and dicts need none, and then arrive on the default device.
        check_axes: Whether to refuse a weight in another program's file, such as a square one, whose shape does not
            show the order of its axes. Pass False if you know that they are in Sennit's order.

    Returns:
        The model, with the type of `like` if there is one.

    Raises:
        FormatError: The file is damaged or too new, needs a template, or does not show the order of its axes.
        TieError: The file's ties and the template's cannot both hold.
        ValueError: A path or a shape differs between the file and the template.
    """
    contents = read_for(path, like)
    model = model_from(path, contents, like)
    if contents.document is None and check_axes:
        _require_plain_axes(path, contents.tensors, flatten(like))
    return model


def read_for(path: PathLike, like: PyTree, *, to_resume: bool = False) -> Contents:
    """A file in today's format. If `like` lies in shards, its matrices go there a part at a time.

    `to_resume`, so do the optimiser's, and only the first process reads the file, for all.
    """
    row, is_shared = row_of(flatten(like).arrays), to_resume and jax.process_count() > 1
    tensors: Tensors = {}
    document = None
    if not is_shared or jax.process_index() == 0:
        tensors, document = migrate(path, read_file(path, mapped=row is not None), like)
    if is_shared:
        shapes = {name: [array.shape, array.dtype.name] for name, array in tensors.items()}
        shapes, document = json.loads(text_from_first(json.dumps([shapes, document])))
        tensors = tensors or {name: np.broadcast_to(np.zeros((), jnp.dtype(t)), s) for name, (s, t) in shapes.items()}
    if row is None:
        return Contents(from_first(tensors) if is_shared else tensors, document)

    def read(tensor: np.ndarray, index: Any = ...) -> np.ndarray:
        return from_first(np.array(tensor[index])) if is_shared else np.array(tensor[index])

    with interpreting(path):
        fields = document["training"]["state"].values() if document and to_resume and "training" in document else []
        entries = itertools.chain(document["slots"] if document else [], *fields)
        in_jax = {entry["tensor"] for entry in entries if not (entry["numpy"] or {"key", "bytes_of"} & entry.keys())}
    placed: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name in in_jax and tensor.ndim > 1 and jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype:
            placed[name] = from_parts(tensor.shape, row.for_parameter(tensor.shape), functools.partial(read, tensor))
        elif to_resume or not name.startswith("training:"):
            placed[name] = read(tensor)
    return Contents(placed, document)


def model_from(path: PathLike, contents: Contents, like: PyTree) -> PyTree:
    """`load`, for what `read_for` has given."""
    tensors, document = contents
    if document is None:
        if like is None:
            raise FormatError(f"{path} was not written by Sennit. Pass like= to read its tensors by path.")
        template = flatten(like)
        return fill(path, _as_tree(_by_path(tensors, template.layout)), template, from_sennit=False)
    template = flatten(like)
    with interpreting(path):
        saved = decode(tensors, document, template.layout)
    if like is None:
        return _rebuilt(path, saved, document)
    return fill(path, saved, template, from_sennit=True)


def _rebuilt(path: PathLike, saved: Flat, document: JsonObject) -> PyTree:
    for at, node in saved.layout.nodes.items():
        if foreign := foreign_part(node):
            raise FormatError(
                f"{path} holds the {foreign.sort} {foreign.name} at {at or 'its root'}, which is not built in. "
                "Build a model of the same shape and pass it as like=."
            )
    arrays = [
        array if entry["numpy"] else placed_like(None, array, at)
        for array, at, entry in zip(saved.arrays, saved.layout.paths, document["slots"])
    ]
    return unflatten(saved.layout, arrays)


def _by_path(tensors: Tensors, template: Layout) -> Tensors:
    """Another program's tensors, with `a.b` under the path `['a.b']` if that is where the template has it."""
    dotted = dotted_names(template)
    path_of = {name: at for at, name in dotted.items() if name not in dotted and at not in tensors}
    return {path_of.get(name, name): array for name, array in tensors.items()}


def _as_tree(tensors: Tensors) -> Flat:
    """A tree that has each tensor at the path that names it."""
    sites = tuple(Site(index, bare=True) for index in range(len(tensors)))
    root = Branch(Kind("foreign"), tuple(f".{name}" for name in tensors), sites)
    return Flat.of(Layout(root, (Slot(),) * len(tensors)), tensors.values())


def _require_plain_axes(path: PathLike, tensors: Tensors, template: Flat) -> None:
    found = _by_path(tensors, template.layout)
    if at := next((at for at in ambiguous_weights(template) if at in found), None):
        raise FormatError(
            f"{path} was not written by Sennit, and the shape {found[at].shape} of {at} does not show whether it is in "
            "Sennit's order of axes or in PyTorch's, which is transposed. For PyTorch's, call "
            "sn.from_torch(path, like). For Sennit's, pass `check_axes=False`."
        )
