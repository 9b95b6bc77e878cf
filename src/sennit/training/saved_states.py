"""The states of callbacks and data, as a checkpoint stores them: arrays as tensors, and the rest as JSON."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_array, signature
from sennit.core.types import PyTree
from sennit.files.encoding import decode_array, encode_array


class Resumable(Protocol):
    """What a callback or an iterable of batches offers in order to be saved in a checkpoint."""

    def state(self) -> PyTree:
        """Numbers, strings, arrays and models, in any nesting of lists, tuples and dicts."""

    def restore(self, state: PyTree) -> None:
        """Go on from what `state()` returned."""


def is_resumable(value: object) -> bool:
    return callable(getattr(value, "state", None)) and callable(getattr(value, "restore", None))


def resumables_by_kind(candidates: Iterable[Any]) -> dict[str, list[Resumable]]:
    """Those that can be saved, each once and in order, by the name of the class that defines their `state`."""
    kinds = defaultdict(list)
    for candidate in {id(candidate): candidate for candidate in candidates}.values():
        if is_resumable(candidate):
            definers = [base for base in type(candidate).__mro__ if "state" in vars(base)]
            kinds[[*definers, type(candidate)][0].__name__].append(candidate)
        elif callable(getattr(candidate, "state", None)):
            raise TypeError(
                f"{type(candidate).__name__} has state() but no restore(state), so it could not resume. Give it that "
                "method; or, to leave it out of checkpoints, call it from a plain function."
            )
    return dict(kinds)


class StateWriter:
    """Turns states into JSON, and adds their arrays to `tensors`. One array in two places is stored once."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self._tensors = tensors
        self._stored: dict[int, tuple[object, dict[str, Any]]] = {}

    def write(self, value: PyTree, owner: str) -> Any:
        if is_array(value):
            if id(value) not in self._stored:
                entry = encode_array(value, f"training:state:{len(self._stored)}", self._tensors)
                self._stored[id(value)] = value, entry
            return {"array": self._stored[id(value)][1], "scalar": isinstance(value, np.generic)}
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": repr(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.write(item, owner) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[self.write(key, owner), self.write(item, owner)] for key, item in value.items()]}
        if jax.tree_util.all_leaves([value]):
            raise TypeError(
                f"{owner}.state() holds a {type(value).__name__}, which a checkpoint cannot save. It may hold "
                "numbers, strings, arrays and models, in lists, tuples and dicts."
            )
        return {"class": type(value).__name__, "leaves": [self.write(leaf, owner) for leaf in jax.tree.leaves(value)]}


class StateReader:
    """Reverses `StateWriter`. A file names no class to build, so a model takes its structure from a template."""

    def __init__(self, tensors: dict[str, np.ndarray], model: PyTree) -> None:
        self._tensors = tensors
        self._model = model
        self._arrays: dict[str, Any] = {}

    def read(self, entry: Any, template: PyTree, owner: str) -> PyTree:
        """`template` is the state of the same object before it is restored."""
        match entry:
            case {"array": array}:
                return self._array(array, entry["scalar"], template)
            case {"float": text}:
                return float(text)
            case {"list": items} | {"tuple": items}:
                parts = [self.read(item, _part(template, index), owner) for index, item in enumerate(items)]
                return parts if "list" in entry else tuple(parts)
            case {"dict": pairs}:
                keys = [self.read(key, None, owner) for key, _ in pairs]
                return {key: self.read(item, _part(template, key), owner) for key, (_, item) in zip(keys, pairs)}
            case {"class": name, "leaves": leaves}:
                return self._object(name, leaves, template, owner)
        return entry

    def _array(self, entry: dict[str, Any], is_scalar: bool, template: PyTree) -> Any:
        name = entry["tensor"]
        if name not in self._arrays:
            array = decode_array(entry, self._tensors)
            if entry["numpy"]:
                array = np.array(array)
            elif isinstance(template, jax.Array) and template.committed and template.shape == array.shape:
                array = jax.device_put(array, template.sharding)
            else:
                array = jnp.asarray(array)
            self._arrays[name] = array[()] if is_scalar else array
        return self._arrays[name]

    def _object(self, name: str, entries: list[Any], template: PyTree, owner: str) -> PyTree:
        for candidate in (template, self._model):
            like, structure = jax.tree.flatten(candidate)
            if type(candidate).__name__ == name and len(like) == len(entries):
                leaves = [self.read(entry, leaf, owner) for entry, leaf in zip(entries, like)]
                if list(map(np.shape, leaves)) == list(map(np.shape, like)):
                    return jax.tree.unflatten(structure, leaves)
        raise ValueError(
            f"The checkpoint holds a {name} for {owner}, which is like neither the model being trained nor "
            f"{signature(template):.60}, which {owner}.state() has in that place. Start it with one of that shape."
        )


def _part(template: PyTree, key: Any) -> PyTree:
    if isinstance(template, dict):
        return template.get(key)
    if isinstance(template, list | tuple) and isinstance(key, int) and template:
        return template[min(key, len(template) - 1)]
    return None
