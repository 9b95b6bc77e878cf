"""Constants in a model, and when two of them count as the same.

Models with equal constants share a compilation, so two constants are equal only if they are certain to act alike.
"""

import dataclasses
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from sennit.core.containers import Record
from sennit.core.functions import captured_values, global_values, is_self_contained
from sennit.core.names import name_of, named
from sennit.core.param import Variable

ATOMS = (type(None), bool, int, str, bytes, type, types.ModuleType, np.dtype, range)


class Constant:
    """A leaf of a layout that is no array."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = _key(value, ())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return isinstance(value, slice)
    return True


class _Identity:
    """Equal only for one and the same object. Holding the object keeps its `id` from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _key(value: Any, parents: tuple[int, ...]) -> Hashable:
    """What cannot change is compared by its type and content. What can must also be the same object."""
    kind: type = type(value)
    if isinstance(value, ATOMS) or name_of(value):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # Tells 0.0 from -0.0, and makes NaN equal itself.
    if id(value) in parents:
        return "cycle", parents.index(id(value))

    def keys(parts: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(_key(part, (*parents, id(value))) for part in parts)

    if isinstance(value, types.FunctionType):
        # One function computes something else once a number that it reads has changed.
        numbers = [v for v in global_values(value) if isinstance(v, int | float | complex | str | tuple | np.generic)]
        function = value.__code__ if is_self_contained(value) else _Identity(value)
        return function, keys([*captured_values(value), *numbers, *filter(_is_module, global_values(value))])
    if isinstance(value, functools.partial):
        return kind, keys([value.func, value.args, *sorted(value.keywords.items())])
    if isinstance(value, tuple):
        return kind, keys(value)
    if isinstance(value, slice):
        return kind, keys([value.start, value.stop, value.step])
    if isinstance(value, list):
        return _Identity(value), keys(value)
    if isinstance(value, dict):
        return _Identity(value), keys(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, Record):
        fields = keys(getattr(value, field.name, None) for field in dataclasses.fields(value))
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[union-attr]
        return kind if is_frozen else _Identity(value), fields
    if is_hashable(value) and not isinstance(value, Variable):
        return kind, value
    return _Identity(value)


def _is_module(value: object) -> bool:
    return isinstance(value, types.ModuleType)


# Pickles name these two.


def _named_constant(name: str) -> Constant:
    return Constant(named(name))


def _partial_constant(function: Constant, args: tuple[Any, ...], keywords: dict[str, Any]) -> Constant:
    return Constant(functools.partial(function.value, *args, **keywords))
