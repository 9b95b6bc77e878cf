"""Constants in a model, and when two of them count as the same.

Models with equal constants share a compilation, so two constants are equal only if they are certain to act alike.
"""

import dataclasses
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from sennit.core.closures import captured_values, global_values, is_from_a_library, is_transparent
from sennit.core.containers import Record
from sennit.core.names import name_of
from sennit.core.param import Variable

ATOMS = (type(None), bool, int, str, bytes, type, types.ModuleType, np.dtype, range)


class Constant:
    """A leaf of a layout that is no array.

    Attributes:
        key: What it held, and what its functions read, when it was made.
        functions: The functions in it that equal others of the same code, while what they read stays as it was.
    """

    __slots__ = ("_has_changed", "functions", "key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.functions: list[types.FunctionType] = []
        self.key = _key(value, (), self.functions)
        self._has_changed = False

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Constant) and self.key == other.key):
            return False
        return self.functions == other.functions or not (self.has_changed() or other.has_changed())

    def has_changed(self) -> bool:
        """Whether one of its functions has ever been seen to read something else than it first did."""
        if self.functions and not self._has_changed:
            self._has_changed = _key(self.value, (), []) != self.key
        return self._has_changed

    def for_use(self) -> Any:
        """The value. Code that is traced with it now must not later be taken for what the key describes."""
        self.has_changed()
        return self.value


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


def _key(value: Any, parents: tuple[int, ...], functions: list[types.FunctionType]) -> Hashable:
    """What cannot change is compared by its type and content. What can must also be the same object."""
    kind: type = type(value)
    if isinstance(value, ATOMS) or name_of(value):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # Tells 0.0 from -0.0, and makes NaN equal itself.
    if id(value) in parents:
        return "cycle", parents.index(id(value))

    def keys(parts: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(_key(part, (*parents, id(value)), functions) for part in parts)

    if isinstance(value, types.FunctionType):
        if is_from_a_library(value):
            return kind, value
        if is_transparent(value):
            functions.append(value)
            return value.__code__, keys([*captured_values(value), *global_values(value)])
        # One function computes something else once a number that it reads has changed.
        numbers = [v for v in global_values(value) if isinstance(v, int | float | complex | str | tuple | np.generic)]
        return _Identity(value), keys([*captured_values(value), *numbers])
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
