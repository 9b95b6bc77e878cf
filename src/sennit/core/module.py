"""`Module`: an immutable model that flattens at its root, so that plain JAX keeps its ties."""

import abc
import enum
import functools
import inspect
import re
import threading
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax

from sennit.core.cell import Cell
from sennit.core.containers import Record, frozen
from sennit.core.hidden_params import hidden_params
from sennit.core.layout import Branch, Layout
from sennit.core.names import built_in
from sennit.core.param import Variable
from sennit.core.summary import summary
from sennit.core.traversal import Builder, Flat, walk

_set = object.__setattr__
# Two threads that each made the cells of one module would give it two sets of parameters.
_unfolding = threading.RLock()


class _Stage(enum.Enum):
    OPEN = enum.auto()
    """`__init__` is running."""
    FOLDED = enum.auto()
    """It has a layout and leaves, and its fields are not made yet."""
    BUILT = enum.auto()


class _ModuleType(abc.ABCMeta):
    """Seals a module when its `__init__` returns, and lets it hold parameters only in fields."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **kwargs: Any) -> Any:
        if any(isinstance(base, _ModuleType) for base in bases):
            # The traversal reads `__dict__`, so a field in a slot would not be seen.
            namespace = {key: value for key, value in namespace.items() if key != "__slots__"}
        return super().__new__(mcs, name, bases, namespace, **kwargs)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)._seal()

    @property
    def __signature__(cls) -> inspect.Signature:
        """`help` and notebooks would otherwise show the arguments of `__call__` above."""
        return inspect.signature(types.MethodType(cls.__init__, cls))  # type: ignore[misc]


class Module(Record, metaclass=_ModuleType):
    """The base of every model: subclass it, assign fields in `__init__` and write `__call__`.

    A field is a `Param`, a `State`, a module, a tuple, list or dict of those, or a hashable constant.
    Once `__init__` returns, nothing in the module can change. `trainmode` and `testmode` set the
    boolean field `training` of every module that has one.

    Example:
        >>> class Tied(sn.Module):
        ...     def __init__(self):
        ...         self.encoder = sn.Dense(10, 5, jax.nn.relu)
        ...         self.decoder = self.encoder.transposed()
        ...
        ...     def __call__(self, x):
        ...         return self.decoder(self.encoder(x))
        >>> len(jax.tree.leaves(Tied()))
        3
    """

    # A module is its fields, or a layout and leaves, or both: each form is made from the other on demand.
    __slots__ = ("__cells", "__dict__", "__layout", "__leaves", "__stage", "__weakref__")
    __layout: Layout | None
    __cells: Sequence[Cell] | None
    __leaves: Sequence[Any]
    __stage: _Stage

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cls.__blank(_Stage.OPEN)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An annotated attribute may be the default of a dataclass's field. `_seal` finds out.
        annotated = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
        _refuse_hiding_places(cls, fields=annotated)
        jax.tree_util.register_pytree_with_keys(cls, cls.__keyed_leaves, cls._from_leaves, cls.__plain_leaves)
        if _is_sennits(cls):
            built_in(cls)
        elif isinstance(call := vars(cls).get("__call__"), types.FunctionType):
            cls.__call__ = _naming_device_errors(call)  # type: ignore[method-assign]

    def after_step(self) -> None:
        """Override to constrain parameters: a `Trainer` calls this after each update, outer modules first.

        Here, and only here, a `Param` can be written through `.value`. Frozen ones ignore the write.
        """

    # Making a module from each of its forms.

    @classmethod
    def __blank(cls, stage: _Stage, layout: Layout | None = None, cells: Sequence[Cell] | None = None) -> Self:
        module = object.__new__(cls)
        _set(module, "_Module__stage", stage)
        _set(module, "_Module__layout", layout)
        _set(module, "_Module__cells", cells)
        return module

    @classmethod
    def _from_leaves(cls, layout: Layout, leaves: Iterable[Any]) -> Self:
        if layout.loan is not None:
            return cls._from_flat(Flat.of(layout, leaves))
        module = cls.__blank(_Stage.FOLDED, layout)
        _set(module, "_Module__leaves", leaves)
        if layout.shadows_class:
            module._fields()
        return module

    @classmethod
    def _from_flat(cls, flat: Flat) -> Self:
        module = cls.__blank(_Stage.FOLDED, flat.layout, flat.cells)
        if flat.layout.shadows_class:
            module._fields()
        return module

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        module = cls.__blank(_Stage.BUILT)
        vars(module).update(fields)
        return module

    def _seal(self) -> Self:
        if not _is_sennits(type(self)):
            _refuse_hiding_places(type(self), fields=vars(self))
        self.__keep(walk(self, type(self).__name__))
        vars(self).update({name: frozen(value) for name, value in vars(self).items()})
        _set(self, "_Module__stage", _Stage.BUILT)
        return self

    # Getting each form of a module.

    def __plain_leaves(self) -> tuple[Sequence[Any], Layout]:
        if self.__cells is None and self.__layout is not None:
            return self.__leaves, self.__layout
        flat = self._flat()
        return flat.arrays, flat.lent_layout()

    def __keyed_leaves(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Any]], Layout]:
        leaves, layout = self.__plain_leaves()
        return list(zip(map(jax.tree_util.GetAttrKey, layout.paths), leaves)), layout

    def __keep(self, flat: Flat) -> None:
        _set(self, "_Module__cells", flat.cells)
        _set(self, "_Module__layout", flat.layout)

    def _flat(self) -> Flat:
        if self.__stage is _Stage.OPEN:
            return walk(self)
        if self.__layout is None or self.__cells is None:
            with _unfolding:
                if self.__layout is None:
                    self.__keep(walk(self))
                elif self.__cells is None:
                    self.__keep(Flat.of(self.__layout, self.__leaves))
        assert self.__layout is not None
        assert self.__cells is not None
        return Flat(self.__layout, self.__cells)

    def _fields(self) -> dict[str, Any]:
        if self.__stage is _Stage.FOLDED:
            with _unfolding:
                if self.__stage is _Stage.FOLDED:
                    layout, cells = self._flat()
                    assert isinstance(layout.root, Branch)
                    vars(self).update(zip(layout.root.kind.keys, Builder(cells).children(layout.root)))
                    _set(self, "_Module__stage", _Stage.BUILT)
        return vars(self)

    def _holds_arrays(self) -> bool:
        return self.__stage is _Stage.OPEN or bool(self._flat().cells)

    # Behaving as an immutable object.

    def __getattr__(self, name: str) -> Any:
        self._fields()
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__require_open(name)
        _set(self, name, value)

    def __delattr__(self, name: str) -> None:
        self.__require_open(name)
        object.__delattr__(self, name)

    def __require_open(self, name: str) -> None:
        if self.__stage is not _Stage.OPEN:
            raise AttributeError(
                f"Cannot change {type(self).__name__}.{name}: a module is immutable once built. Use "
                f"sn.replace(model, {name!r}, value) for a changed model, or an sn.State for a value that changes."
            )

    def __dir__(self) -> list[str]:
        self._fields()
        return list(super().__dir__())

    def __copy__(self) -> Self:
        flat = self._flat()
        return flat.with_arrays(flat.arrays)

    def __repr__(self) -> str:
        return summary(self)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def _is_sennits(cls: type) -> bool:
    return cls.__module__.startswith("sennit.")


def _refuse_hiding_places(cls: type, fields: Collection[str]) -> None:
    """Only a module's fields are trained, moved and saved."""
    for base in cls.__mro__:
        for name, attribute in vars(base).items():
            if isinstance(attribute, functools.cached_property):
                raise TypeError(
                    f"{cls.__name__}.{name} is a cached_property, which would go stale as the model trains. "
                    "Use a plain property, or assign a field in __init__."
                )
            if name not in fields and not name.startswith("__") and _holds_parameters(attribute):
                raise TypeError(
                    f"{cls.__name__}.{name} is a class attribute, so it would never be trained. "
                    "Assign it as a field in __init__."
                )


def _holds_parameters(attribute: object) -> bool:
    if isinstance(attribute, Record | Variable):
        return True
    is_method = hasattr(type(attribute), "__get__") and not isinstance(attribute, functools.partial)
    return not is_method and any(isinstance(part, Record | Variable) for part in hidden_params(attribute))


def _naming_device_errors(call: Callable[..., Any]) -> Callable[..., Any]:
    """Built-in layers move their inputs. For a user's own arithmetic, JAX names the devices but not the layer."""

    @functools.wraps(call)
    def named_call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(self, *args, **kwargs)
        except ValueError as error:
            if not str(error).startswith("Received incompatible devices"):
                raise
            devices = " and ".join(re.findall(r"device ids \[.*?\] on platform \w+", str(error)))
            raise ValueError(
                f"{type(self).__name__} combines arrays on different devices: {devices}. Move one with "
                "sn.to(x, device), or call the model through sn.jit, which moves them for you."
            ) from error

    return named_call
