"""Finding the parameters that an object holds where the traversal cannot see them."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from sennit.core.arrays import is_inexact
from sennit.core.closures import captured_values, global_values
from sennit.core.constants import ATOMS
from sennit.core.containers import Record
from sennit.core.names import name_of
from sennit.core.param import Variable, is_bare


def hidden_params(value: object) -> Iterator[object]:
    """The parameters, modules with parameters and bare arrays that `value` is, or refers to."""
    pending = [value]
    seen: dict[int, object] = {}
    while pending:
        item = pending.pop()
        if isinstance(item, (*ATOMS, float, np.generic)) or name_of(item) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Variable) or is_bare(item) or (isinstance(item, Record) and item._holds_arrays()):
            yield item
        else:
            pending.extend(_references(item))


def _references(value: Any) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        yield from captured_values(value)
        yield from _parts_of_models_among_globals(value)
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


def _parts_of_models_among_globals(function: types.FunctionType) -> Iterator[object]:
    """In a script, `lambda x: layer(x)` reaches its layer as a global, not through a closure."""
    for found in global_values(function):
        if isinstance(found, types.SimpleNamespace):
            found = vars(found)
        for value in jax.tree.leaves(found, lambda item: isinstance(item, Record | Variable)):
            is_weight = isinstance(value, jax.Array) and is_inexact(value)
            is_sibling = isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__
            if is_weight or is_sibling or isinstance(value, Record | Variable):
                yield value
