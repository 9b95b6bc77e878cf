"""`Module`: an immutable model that flattens at its root, so that plain JAX keeps its ties."""

import abc
import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax

from sennit.core.cell import Cell
from sennit.core.containers import Record, frozen
from sennit.core.layout import Branch, Layout
from sennit.core.names import built_in
from sennit.core.summary import summary
from sennit.core.traversal import Builder, Flat, unflatten, walk

_set = object.__setattr__


class _SealAfterInit(abc.ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)._seal()

    @property
    def __signature__(cls) -> inspect.Signature:
        """`help` and notebooks would otherwise show the arguments of `__call__` above."""
        return inspect.signature(types.MethodType(cls.__init__, cls))  # type: ignore[misc]


def _naming_device_errors(call: Callable[..., Any]) -> Callable[..., Any]:
    """Built-in layers move their inputs. For a user's own arithmetic, JAX names the devices but not the layer."""

    @functools.wraps(call)
    def named_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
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


class Module(Record, metaclass=_SealAfterInit):
    """The base of every model: subclass it, assign fields in `__init__` and write `__call__`.

    A field is a `Param`, a `State`, a module, a tuple, list or dict of those, or a hashable constant.
    Once `__init__` returns, nothing in the module can change. `trainmode` and `testmode` set the
    boolean field `training` of every module that has one.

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
    __stage: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cls.__blank("open")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            for name, attribute in vars(base).items():
                if isinstance(attribute, functools.cached_property):
                    raise TypeError(
                        f"{cls.__name__}.{name} is a cached_property, which would go stale as the model trains. "
                        "Use a plain property, or assign a field in __init__."
                    )
                if isinstance(attribute, Module) or hasattr(attribute, "__jax_array__"):
                    raise TypeError(
                        f"{cls.__name__}.{name} is a class attribute, so it would never be trained. "
                        "Assign it as a field in __init__."
                    )
        jax.tree_util.register_pytree_with_keys(cls, cls.__keyed_leaves, cls._from_leaves, cls.__plain_leaves)
        if cls.__module__.startswith("sennit."):
            built_in(cls)
        elif isinstance(call := vars(cls).get("__call__"), types.FunctionType):
            cls.__call__ = _naming_device_errors(call)  # type: ignore[method-assign]

    def after_step(self) -> None:
        """Override to constrain parameters: a `Trainer` calls this after each update, outer modules first.

        Here, and only here, a `Param` can be written through `.value`. Frozen ones ignore the write.
        """

    @classmethod
    def __blank(cls, stage: str, layout: Layout | None = None, cells: Sequence[Cell] | None = None) -> Self:
        module = object.__new__(cls)
        _set(module, "_Module__stage", stage)
        _set(module, "_Module__layout", layout)
        _set(module, "_Module__cells", cells)
        return module

    @classmethod
    def _from_leaves(cls, layout: Any, leaves: Any) -> Self:
        module = cls.__blank("lazy", layout)
        _set(module, "_Module__leaves", leaves)
        if layout.shadows_class:
            module._fields()
        return module

    def __plain_leaves(self) -> tuple[Sequence[Any], Layout]:
        if self.__cells is None and self.__layout is not None:
            return self.__leaves, self.__layout
        flat = self._flat()
        return flat.arrays, flat.layout

    def __keyed_leaves(self) -> tuple[list[tuple[Any, Any]], Layout]:
        leaves, layout = self.__plain_leaves()
        return list(zip(map(jax.tree_util.GetAttrKey, layout.paths), leaves)), layout

    @classmethod
    def _from_flat(cls, flat: Flat) -> Self:
        module = cls.__blank("lazy", *flat)
        if flat.layout.shadows_class:
            module._fields()
        return module

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        module = cls.__blank("built")
        vars(module).update(fields)
        return module

    def _seal(self) -> Self:
        self.__keep(walk(self, type(self).__name__))
        vars(self).update({name: frozen(value) for name, value in vars(self).items()})
        _set(self, "_Module__stage", "built")
        return self

    def __keep(self, flat: Flat) -> Flat:
        _set(self, "_Module__cells", flat.cells)
        _set(self, "_Module__layout", flat.layout)
        return flat

    def _flat(self) -> Flat:
        if self.__stage == "open":
            return walk(self)
        if self.__layout is None:
            return self.__keep(walk(self))
        if self.__cells is None:
            return self.__keep(Flat.of(self.__layout, self.__leaves))
        return Flat(self.__layout, self.__cells)

    def _fields(self) -> dict[str, Any]:
        if self.__stage == "lazy":
            layout, cells = self._flat()
            assert isinstance(layout.root, Branch)
            vars(self).update(zip(layout.root.kind.keys, Builder(cells).children(layout.root)))
            _set(self, "_Module__stage", "built")
        return vars(self)

    def _holds_arrays(self) -> bool:
        return self.__stage == "open" or bool(self._flat().cells)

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
        if self.__stage != "open":
            raise AttributeError(
                f"Cannot change {type(self).__name__}.{name}: a module is immutable once built. Use "
                f"sn.replace(model, {name!r}, value) for a changed model, or an sn.State for a value that changes."
            )

    def __dir__(self) -> list[str]:
        self._fields()
        return list(super().__dir__())

    def __reduce__(self) -> tuple[Any, ...]:
        # Cells, not arrays: modules that are pickled or deep-copied together keep the ties between them.
        return Flat.build, (self._flat(),)

    def __copy__(self) -> Self:
        flat = self._flat()
        return unflatten(flat.layout, flat.arrays)

    def __repr__(self) -> str:
        return summary(self)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
