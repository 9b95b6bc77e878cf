"""Constants in a model: when two count as the same, and which ones conceal parameters."""

import dataclasses
import dis
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_inexact
from sennit.core.containers import Record
from sennit.core.names import name_of, named
from sennit.core.param import Variable, is_bare

_ATOMS = (type(None), bool, int, str, bytes, type, types.ModuleType, np.dtype, range)


class Constant:
    """A leaf of a layout that is no array. It compares by type and content."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, _content_key(value, ())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find wrapped functions such as jax.nn.relu by itself.
        value = self.value
        if name := name_of(value):
            return _named_constant, (name,)
        if isinstance(value, functools.partial):
            return _partial_constant, (Constant(value.func), value.args, value.keywords)
        return Constant, (value,)


def _named_constant(name: str) -> Constant:
    return Constant(named(name))


def _partial_constant(function: Constant, args: tuple[Any, ...], keywords: dict[str, Any]) -> Constant:
    return Constant(functools.partial(function.value, *args, **keywords))


class _ByIdentity:
    """A key for something unhashable. Holding it keeps its `id` from being reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


def _content_key(value: Any, parents: tuple[int, ...]) -> Hashable:
    kind: Any = type(value)
    if isinstance(value, _ATOMS) or name_of(value):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # Tells 0.0 from -0.0, and makes NaN equal itself.
    if id(value) in parents:
        return "cycle", parents.index(id(value))
    parts: Any
    if isinstance(value, types.FunctionType):
        kind, parts = (value.__code__, id(value.__globals__)), [*_captured(value), *_plain_globals(value)]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, sorted(value.keywords.items())]
    elif isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, slice):
        parts = [value.start, value.stop, value.step]
    elif dataclasses.is_dataclass(value) and not isinstance(value, Record):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return (kind, value) if is_hashable(value) and not isinstance(value, Variable) else _ByIdentity(value)
    return kind, tuple(_content_key(part, (*parents, id(value))) for part in parts)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return isinstance(value, slice)
    return True


def concealed(value: Any) -> Any:
    """The first parameter, module with parameters, or array that `value` holds out of sight, or None."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if isinstance(item, (*_ATOMS, float, np.generic)) or name_of(item) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Variable) or is_bare(item) or (isinstance(item, Record) and item._holds_arrays()):
            return item
        pending.extend(_references(item))
    return None


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        yield from _captured(value)
        yield from _model_globals(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield value.__self__
    elif isinstance(value, tuple | list | set | frozenset):
        yield from value
    elif isinstance(value, dict):
        yield from value.values()
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    else:
        yield from getattr(value, "__dict__", {}).values()
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))


def _captured(function: types.FunctionType) -> Iterator[Any]:
    yield function.__defaults__
    yield function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The enclosing function has not assigned this variable yet.
            yield None


def _plain_globals(function: types.FunctionType) -> list[Any]:
    """A script's `lambda x: k * x` is another function for each value of `k`."""
    values = map(function.__globals__.get, sorted(_global_names(function.__code__)))
    return [value for value in values if isinstance(value, int | float | complex | str | tuple | np.generic)]


def _model_globals(function: types.FunctionType) -> Iterator[Any]:
    """In a script, `lambda x: layer(x)` reaches its layer as a global, not through a closure."""
    namespace = function.__globals__
    for name in _global_names(function.__code__):
        found = namespace.get(name)
        found = vars(found) if isinstance(found, types.SimpleNamespace) else found
        for value in jax.tree.leaves(found, lambda item: isinstance(item, Record | Variable)):
            is_weight = isinstance(value, jax.Array) and is_inexact(value)
            is_sibling = isinstance(value, types.FunctionType) and value.__globals__ is namespace
            if is_weight or is_sibling or isinstance(value, Record | Variable):
                yield value


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return frozenset(names.union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))))
