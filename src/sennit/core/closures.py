"""What a Python function depends on besides its arguments."""

import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from sennit.core.names import name_of

_UNCHANGING_PACKAGES = ("einops", "functools", "jax", "math", "numpy", "operator", "optax", "sennit")
_BUILT_INS = "abs all any bool dict enumerate float int isinstance len list map max min range round slice sum tuple zip"
_UNCHANGING_BUILT_INS = frozenset(_BUILT_INS.split())
# What NumPy offers that gives another result each time.
_NUMPYS_INPUTS = frozenset({"fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"})
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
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
    code = function.__code__
    if _imports(code):
        return False
    if any(value is np for value in [*global_values(function), *captured_values(function)]) and _reads_inputs(code):
        return False
    return all(name in function.__globals__ or name in _UNCHANGING_BUILT_INS for name in _global_names(code))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return sorted({step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(maxsize=1024)
def _reads_inputs(code: types.CodeType) -> bool:
    return any(step.argval in _NUMPYS_INPUTS for step in _instructions(code) if step.opname.startswith(_ATTRIBUTES))


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> bool:
    return any(step.opname == "IMPORT_NAME" for step in _instructions(code))
