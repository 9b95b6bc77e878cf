"""Pickles that are as stable as files: they carry the format's version, and name only public paths.

A class is pickled as its public name, such as `sennit.unsup:PSD`, and each inner part of a model as a call of
`sennit._unpickle`. The words in `_MAKERS` and the arguments that go with them are a file format.
"""

import copyreg
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from sennit.core.cell import Cell, Slot
from sennit.core.constants import Constant
from sennit.core.containers import Kind
from sennit.core.flat import Rebuild
from sennit.core.layout import Branch, Layout, Site
from sennit.core.module import Module
from sennit.core.names import name_of
from sennit.core.param import Variable, variable
from sennit.core.running import CopiedCell, RunningCell
from sennit.core.sparse import Pattern
from sennit.core.traversal import Flat
from sennit.core.views import Step
from sennit.files import version1
from sennit.files.container import FORMAT_VERSION, interpreting, require_known_version
from sennit.files.migrate import migrate_model
from sennit.files.structure import built_in_named, with_field_names, with_stored_names

Class = TypeVar("Class", bound=type)
Recipe = tuple[Any, ...]

_PUBLIC_MODULES = ("sennit", "sennit.unsup", "sennit.data")
_VERSION_KEY = "_format_version"


class _Version(int):
    """It comes first among a call's arguments, so that a newer pickle is refused before any of its parts is made."""

    def __reduce__(self) -> Recipe:
        return _call("version", int(self))


_CURRENT = _Version(FORMAT_VERSION)


def _known(version: int) -> int:
    require_known_version("This pickle", version)
    return version


def restored_model(version: int, layout: Layout, cells: list[Cell]) -> Module:
    if version < FORMAT_VERSION:
        return migrate_model(Flat(layout, cells)).flat.build()
    return Flat(with_field_names(layout), cells).build()


def restored_rebuild(version: int, layout: Layout, arrays: list[Any], indices: list[int]) -> Rebuild:
    if version < FORMAT_VERSION:
        flat, origins = migrate_model(Flat.of(layout, arrays))
        # The parameters keep their order in the vector.
        return Rebuild(flat.layout, flat.arrays, [origins.index(index) for index in indices])
    return Rebuild(with_field_names(layout), arrays, indices)


def _restored_object(version: int, name: str, is_called: bool, *arguments: Any) -> object:
    cls = pkgutil.resolve_name(name)
    return cls(*arguments) if is_called else cls.__new__(cls, *arguments)


def _built_in(name: str) -> Any:
    with interpreting("This pickle"):
        return built_in_named(name)


def named_constant(name: str) -> Constant:
    return Constant(_built_in(name))


def partial_constant(function: Constant, args: tuple[Any, ...], keywords: dict[str, Any]) -> Constant:
    return Constant(functools.partial(function.value, *args, **keywords))


_TUPLES = {"slot": Slot, "kind": Kind, "branch": Branch, "site": Site, "step": Step}
_MAKERS: dict[str, Callable[..., Any]] = {
    **_TUPLES,
    "built-in": _built_in,
    "cell": Cell,
    "constant": Constant,
    "layout": Layout,
    "model": restored_model,
    "named constant": named_constant,
    "object": _restored_object,
    "partial constant": partial_constant,
    "pattern": Pattern,
    "rebuilder": restored_rebuild,
    "variable": variable,
    "version": _known,
    # Version 1 had no mark.
    "module": functools.partial(restored_model, 1),
    "rebuild": functools.partial(restored_rebuild, 1),
}


def _unpickle(kind: str, *arguments: Any) -> Any:
    return _MAKERS[kind](*arguments)


_unpickle.__module__ = "sennit"


def _call(kind: str, *arguments: Any) -> Recipe:
    return _unpickle, (kind, *arguments)


def _public_name(cls: type) -> str | None:
    name = cls.__name__
    paths = [path for path in _PUBLIC_MODULES if name in sys.modules[path].__all__]
    return next((f"{path}:{name}" for path in paths if getattr(sys.modules[path], name) is cls), None)


def _of_module(module: Module) -> Recipe:
    # Cells, not arrays: modules that are pickled or deep-copied together keep the ties between them.
    layout, cells = module._flat()
    return _call("model", _CURRENT, with_stored_names(layout), cells)


def _of_rebuild(rebuild: Rebuild) -> Recipe:
    return _call("rebuilder", _CURRENT, with_stored_names(rebuild._layout), rebuild._arrays, rebuild._indices)


def _of_class(cls: type) -> Recipe | str:
    if name := name_of(cls):
        return _call("built-in", name)
    return (pkgutil.resolve_name, ("sennit:Module",)) if cls is Module else cls.__qualname__


def _of_object(value: object) -> Recipe:
    default: Any = value.__reduce_ex__(2)
    make, arguments, *rest = default
    is_called = make is type(value)  # As an exception is. Other objects are made blank, and then filled.
    arguments = arguments if is_called else arguments[1:]
    return *_call("object", _CURRENT, _public_name(type(value)), is_called, *arguments), *rest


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


def stable_pickles(cls: Class) -> Class:
    """Pickle a public class's objects under its public name, and migrate old ones if `version1` has a row for it.

    `install` does this for every public class, except those that are imported only on demand.
    """
    copyreg.pickle(cls, _of_object)
    row = version1.OBJECTS.get(cls.__name__)
    if row is None:
        return cls
    get_state: Any = cls.__getstate__

    def set_state(self: object, state: dict[str, Any]) -> None:
        state = dict(state)
        if state.pop(_VERSION_KEY, 1) < FORMAT_VERSION:
            row(state)
        vars(self).update(state)

    cls.__getstate__ = lambda self: {_VERSION_KEY: _CURRENT, **(get_state(self) or {})}  # type: ignore[method-assign, assignment, misc]
    cls.__setstate__ = set_state  # type: ignore[attr-defined]
    return cls


def install() -> None:
    """Tell `pickle` and `copy` how to take Sennit's objects apart."""
    for path in _PUBLIC_MODULES:
        public = sys.modules[path]
        for cls in map(vars(public).get, public.__all__):
            if isinstance(cls, type) and not issubclass(cls, Module | Variable):
                stable_pickles(cls)
    recipes: dict[type, Callable[[Any], Any]] = {
        **{cls: functools.partial(_of_tuple, kind) for kind, cls in _TUPLES.items()},
        **dict.fromkeys((Cell, RunningCell, CopiedCell), _of_cell),
        type(Module): _of_class,
        Constant: _of_constant,
        Layout: lambda layout: _call("layout", layout.root, layout.slots),
        Pattern: lambda pattern: _call("pattern", pattern.indices, pattern.shape),
        Rebuild: _of_rebuild,
    }
    for cls, recipe in recipes.items():
        copyreg.pickle(cls, recipe)
    # `copyreg` goes by the exact class, and these have subclasses.
    Module.__reduce__ = _of_module  # type: ignore[method-assign, assignment]
    Variable.__reduce__ = _of_variable  # type: ignore[method-assign, assignment]
