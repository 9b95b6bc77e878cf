"""What a Python function depends on besides its arguments."""

import dataclasses
import functools
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import jax.numpy as jnp
import numpy as np

from sennit.core.names import name_of

_UNCHANGING_PACKAGES = ("einops", "functools", "jax", "math", "numpy", "operator", "optax", "sennit")
_BUILT_INS = "abs all any bool dict enumerate float int isinstance len list map max min range round slice sum tuple zip"
_UNCHANGING_BUILT_INS = frozenset(_BUILT_INS.split())
# What NumPy offers that gives another result each time.
_NUMPYS_INPUTS = frozenset({"fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"})
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, range)


def captured_values(function: types.FunctionType) -> Iterator[Any]:
    """Its default arguments, and the variables of enclosing functions that it uses."""
    yield function.__defaults__
    yield tuple((function.__kwdefaults__ or {}).items())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The enclosing function has not assigned this variable yet.
            yield None


def global_values(function: types.FunctionType) -> list[Any]:
    return [function.__globals__.get(name) for name in _global_names(function.__code__)]


def is_transparent(value: object, parents: tuple[object, ...] = ()) -> bool:
    """Whether all that `value` holds or reads can be written down: numbers, code, and well-known libraries.

    So it is with `lambda x: jnp.tanh(slope * x)`, and not with a function that reads an array or an object's fields.
    """
    if isinstance(value, _PLAIN) or name_of(value) or any(value is parent for parent in parents):
        return True
    parts: list[Any]
    if isinstance(value, types.ModuleType):
        return _is_unchanging(value.__name__)
    if is_from_a_library(value):
        return True
    if isinstance(value, types.FunctionType):
        if vars(value) or not _has_known_inputs(value):
            return False
        parts = [*captured_values(value), *global_values(value)]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *value.keywords.values()]
    elif type(value) is dict:
        parts = list(value.items())
    elif isinstance(value, tuple):
        parts = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return False
    return all(is_transparent(part, (*parents, value)) for part in parts)


def is_from_a_library(value: object) -> bool:
    """Whether `value` is a function or class that a well-known library offers under its own name."""
    home, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(home, str) and isinstance(name, str) and _is_unchanging(home)):
        return False
    return getattr(sys.modules.get(home), name, None) is value and name not in _NUMPYS_INPUTS


def _is_unchanging(module: str) -> bool:
    return module.split(".")[0] in _UNCHANGING_PACKAGES and not module.startswith("numpy.random")


def _has_known_inputs(function: types.FunctionType) -> bool:
    """Whether it reads nothing but its variables: no file, no random numbers, and no module that it imports."""
    code = function.__code__
    global_names = _global_names(code)
    other_names = _names(code).difference(global_names)
    reads_numpy = any(value is np for value in [*global_values(function), *captured_values(function)])
    if reads_numpy and other_names & _NUMPYS_INPUTS:
        return False
    if code.co_name != "<lambda>" and any(_may_be_an_import(name, function) for name in other_names):
        return False
    return all(name in function.__globals__ or name in _UNCHANGING_BUILT_INS for name in global_names)


def _may_be_an_import(name: str, function: types.FunctionType) -> bool:
    """A module that is not loaded yet has not been used; once it is, the function no longer equals any other."""
    is_loaded = not name or name in sys.modules or f"{function.__globals__.get('__package__')}.{name}" in sys.modules
    return is_loaded and (name == "numpy" or not hasattr(jnp, name))


def _names(code: types.CodeType) -> set[str]:
    """The globals, attributes and imports that it mentions."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    """Python does not say which names are globals, but cloudpickle copies a function with only those."""
    names = _names(code)
    closure = tuple(types.CellType(None) for _ in code.co_freevars)
    bare = types.FunctionType(code, {**dict.fromkeys(names), "__name__": "__main__"}, closure=closure)
    return sorted(names.intersection(pickle.loads(cloudpickle.dumps(bare)).__globals__))
