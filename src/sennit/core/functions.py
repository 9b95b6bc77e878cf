"""What a Python function depends on besides its arguments."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from sennit.core.names import name_of

_UNCHANGING_PACKAGES = ("jax", "math")
_UNCHANGING_BUILT_INS = frozenset({"abs", "float", "int", "len", "max", "min", "range", "sum", "tuple", "zip"})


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


def is_self_contained(function: types.FunctionType) -> bool:
    """Whether its code alone says what it computes, as with `lambda x: jnp.tanh(x).reshape(len(x), -1)`."""
    if function.__closure__ or vars(function) or _imports(function.__code__):
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not all(value is None or isinstance(value, int | float | str) or name_of(value) for value in defaults):
        return False
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            value = function.__globals__[name]
            if not (isinstance(value, types.ModuleType) and value.__name__.split(".")[0] in _UNCHANGING_PACKAGES):
                return False
        elif name not in _UNCHANGING_BUILT_INS:
            return False
    return True


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return sorted({step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> bool:
    return any(step.opname == "IMPORT_NAME" for step in _instructions(code))
