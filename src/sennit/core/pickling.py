"""Pickles that name only public paths, so that moving a class breaks none.

A built-in module is pickled as its public name, such as `sennit.unsup:PSD`, and each inner part of a model as a call
of `sennit._unpickle`. The words in `_MAKERS` and the arguments that go with them are a file format.
"""

import copyreg
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from sennit.core.cell import Cell, Slot
from sennit.core.constants import Constant, _named_constant, _partial_constant
from sennit.core.containers import Kind
from sennit.core.flat import Rebuild
from sennit.core.layout import Branch, Layout, Site
from sennit.core.module import Module
from sennit.core.names import name_of, named
from sennit.core.param import Variable, variable
from sennit.core.running import CopiedCell, RunningCell
from sennit.core.sparse import Pattern
from sennit.core.traversal import Flat
from sennit.core.views import Step

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]

_PUBLIC_MODULES = ("sennit", "sennit.unsup")
_TUPLES = {"slot": Slot, "kind": Kind, "branch": Branch, "site": Site, "step": Step}
_MAKERS: dict[str, Callable[..., Any]] = {
    **_TUPLES,
    "built-in": named,
    "cell": Cell,
    "constant": Constant,
    "layout": Layout,
    "module": lambda layout, cells: Flat(layout, cells).build(),
    "named constant": _named_constant,
    "partial constant": _partial_constant,
    "pattern": Pattern,
    "rebuild": Rebuild,
    "variable": variable,
}


def _unpickle(kind: str, *arguments: Any) -> Any:
    return _MAKERS[kind](*arguments)


_unpickle.__module__ = "sennit"


def _call(kind: str, *arguments: Any) -> Recipe:
    return _unpickle, (kind, *arguments)


def _of_module(module: Module) -> Recipe:
    # Cells, not arrays: modules that are pickled or deep-copied together keep the ties between them.
    return _call("module", *module._flat())


def _of_class(cls: type) -> Recipe | str:
    for path in _PUBLIC_MODULES:
        if vars(sys.modules[path]).get(cls.__name__) is cls:
            return pkgutil.resolve_name, (f"{path}:{cls.__name__}",)
    name = name_of(cls)
    return _call("built-in", name) if name else cls.__qualname__


def _of_constant(constant: Constant) -> Recipe:
    value = constant.value
    if name := name_of(value):  # Pickle cannot find wrapped functions such as jax.nn.relu by itself.
        return _call("named constant", name)
    if isinstance(value, functools.partial):
        return _call("partial constant", Constant(value.func), value.args, value.keywords)
    return _call("constant", value)


def _of_cell(cell: Cell) -> Recipe:
    # The copy gets a copy of the identity, which those made along with it share. It cannot be written.
    return _call("cell", cell.array, cell.slot, cell.identity, cell.precisions)


def _of_variable(parameter: Variable) -> Recipe:
    return _call("variable", parameter._cell, parameter._view)


def _of_tuple(kind: str, value: tuple[Any, ...]) -> Recipe:
    return _call(kind, *value)


def install() -> None:
    """Tell `pickle` and `copy` how to take models apart."""
    recipes: dict[type, Callable[[Any], Any]] = {
        **{cls: functools.partial(_of_tuple, kind) for kind, cls in _TUPLES.items()},
        **dict.fromkeys((Cell, RunningCell, CopiedCell), _of_cell),
        type(Module): _of_class,
        Constant: _of_constant,
        Layout: lambda layout: _call("layout", layout.root, layout.slots),
        Pattern: lambda pattern: _call("pattern", pattern.indices, pattern.shape),
        Rebuild: lambda rebuild: _call("rebuild", rebuild._layout, rebuild._arrays, rebuild._indices),
    }
    for cls, recipe in recipes.items():
        copyreg.pickle(cls, recipe)
    # `copyreg` goes by the exact class, and these have subclasses.
    Module.__reduce__ = _of_module  # type: ignore[method-assign, assignment]
    Variable.__reduce__ = _of_variable  # type: ignore[method-assign, assignment]
