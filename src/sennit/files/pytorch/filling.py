"""Filling a model from a state dict, and reporting all that does not fit at once."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import is_inexact
from sennit.core.errors import TieError
from sennit.core.param import variable
from sennit.core.sparse import Pattern
from sennit.core.traversal import Flat, unflatten
from sennit.core.types import PyTree
from sennit.core.views import apply_view, invert
from sennit.files.container import Tensors
from sennit.files.pytorch.counterparts import Correspondence, Counterpart
from sennit.files.pytorch.parts import site_at
from sennit.files.templates import placed_like
from sennit.layers.dropout import Dropout


def filled(template: Flat, correspondence: Correspondence, tensors: Tensors, kept: Collection[str]) -> PyTree:
    """The template with these tensors in place of its arrays, except for those with the names in `kept`."""
    filling = _Filling(template, correspondence)
    absent = []
    for counterpart in correspondence.counterparts:
        if not counterpart.names:
            filling.keep_random_state(counterpart)
        elif any(name in kept for name in counterpart.names):
            filling.keep(counterpart)
        elif all(name in tensors for name in counterpart.names):
            filling.read(counterpart, [tensors[name] for name in counterpart.names])
        else:
            absent.append(counterpart)

    for counterpart in absent:
        lacking = [name for name in counterpart.names if name not in tensors]
        # One site is enough to fill a tie, but half of a site is a mistake.
        if not filling.covers(counterpart) or len(lacking) < len(counterpart.names):
            filling.problems["missing"] += lacking
    expected = set(correspondence.names)
    filling.problems["unused"] += [name for name in tensors if name not in expected]
    return filling.model()


class _Filling:
    """The values found so far for each slot of a template, and the problems."""

    def __init__(self, template: Flat, correspondence: Correspondence) -> None:
        self._template = template
        self._correspondence = correspondence
        self._arrays = template.arrays
        # For each slot that has a value: the path at which it was first found, and the value as it is stored.
        self._found: dict[int, tuple[str, np.ndarray]] = {}
        self._covered: set[int] = set()
        self.problems: dict[str, list[str]] = {"missing": [], "unused": [], "misshapen": [], "unfit": [], "tied": []}

    def covers(self, counterpart: Counterpart) -> bool:
        """Whether all its arrays have been dealt with."""
        return self._covered.issuperset(self._slots(counterpart))

    def keep(self, counterpart: Counterpart) -> None:
        for path, slot in zip(counterpart.paths, self._slots(counterpart)):
            self._covered.add(slot)
            if isinstance(self._arrays[slot], jax.ShapeDtypeStruct):
                self.problems["unfit"].append(f"{path} is to be kept, but the template has only its shape")

    def keep_random_state(self, counterpart: Counterpart) -> None:
        """A template from `jax.eval_shape` has none to keep, and gets a new one."""
        (slot,) = self._slots(counterpart)
        if isinstance(self._arrays[slot], jax.ShapeDtypeStruct):
            self._arrays[slot] = Dropout(0.0).random_state.value

    def read(self, counterpart: Counterpart, tensors: list[np.ndarray]) -> None:
        self._covered.update(self._slots(counterpart))
        expected = self._correspondence.shapes(counterpart)
        misfits = [
            _describe_misfit(name, tensor.shape, shape)
            for name, tensor, shape in zip(counterpart.names, tensors, expected)
            if tensor.shape != shape
        ]
        self.problems["misshapen"] += misfits
        if misfits or not counterpart.paths:
            return
        arrays = self._correspondence.arrays(counterpart, list(map(_computable, tensors)))
        for path, array in zip(counterpart.paths, arrays):
            try:
                self._store(path, array)
            except _Unfit as error:
                self.problems["unfit"].append(f"{' and '.join(counterpart.names)} {error}")

    def _store(self, path: str, shown: np.ndarray) -> None:
        site = site_at(self._template, path)
        cell = self._template.cells[site.slot]
        pattern = variable(cell, site.view).pattern
        stored = _stored_values(shown, pattern) if pattern else apply_view(shown, invert(site.view))
        if site.slot not in self._found:
            self._found[site.slot] = (path, stored)
            self._arrays[site.slot] = placed_like(cell.array, _cast(stored, cell.array), path)
            return
        first_path, first = self._found[site.slot]
        if not np.array_equal(first, stored, equal_nan=True):
            self.problems["tied"].append(f"{first_path} and {path} get different values. Load into sn.untie(like)")

    def _slots(self, counterpart: Counterpart) -> list[int]:
        return [site_at(self._template, path).slot for path in counterpart.paths]

    def model(self) -> PyTree:
        """The filled model, or one error that lists every problem."""
        lines = [f"  {kind}: {problem}" for kind, problems in self.problems.items() for problem in problems]
        if not lines:
            return unflatten(self._template.layout, self._arrays)
        if self.problems["missing"] or self.problems["unused"]:
            lines.append(
                "Match the names with rename=, drop a tensor with ignore=, or leave an array as it is with keep=."
            )
        error = TieError if self.problems["tied"] else ValueError
        raise error("\n".join(["The state dict does not fit the model:", *lines]))


class _Unfit(Exception):
    """A tensor has the right shape, but values that its array cannot hold."""


def _describe_misfit(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    problem = f"{name} has shape {found}, but the model needs {expected}"
    if len(found) == 2 and found[::-1] == expected:
        problem += ". Name it in transpose=, with any square ones of its kind"
    return problem


def _computable(tensor: np.ndarray) -> np.ndarray:
    """Narrow floats as float32, so that a sum of two biases is not rounded."""
    return tensor.astype(np.float32) if is_inexact(tensor) and tensor.itemsize < 4 else tensor


def _stored_values(dense: np.ndarray, pattern: Pattern) -> np.ndarray:
    """The values that a sparse parameter stores. Its pattern may repeat a position, or pad with some past the edge."""
    values = np.zeros(len(pattern.indices), dense.dtype)
    positions, entries = np.unique(pattern.indices, axis=0, return_index=True)
    is_inside = (positions < pattern.shape).all(1)
    values[entries[is_inside]] = dense[tuple(positions[is_inside].T)]
    if np.count_nonzero(values) != np.count_nonzero(dense):
        raise _Unfit("has values where the model's sparse weight has no connection")
    return values


def _cast(array: np.ndarray, like: Array) -> np.ndarray:
    """A copy in the dtype of `like`, which may round but changes nothing more."""
    drops_imaginary_part = jnp.iscomplexobj(array) and not jnp.issubdtype(like.dtype, jnp.complexfloating)
    if is_inexact(array) != is_inexact(like) or drops_imaginary_part:
        raise _Unfit(f"is {array.dtype}, but the model has {like.dtype} there")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.array(array, like.dtype, order="C")
    is_lost = np.isfinite(array) & ~np.isfinite(cast) if is_inexact(array) else cast != array
    if is_lost.any():
        raise _Unfit(f"has values beyond the range of the model's {like.dtype}")
    return cast
