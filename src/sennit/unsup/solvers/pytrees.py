"""A base for the parts of a problem, through which JAX finds their arrays."""

import abc
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef


class _Skeleton(NamedTuple):
    """An object without its arrays. `constants` holds its other leaves, and None in the place of each array."""

    structure: PyTreeDef
    constants: tuple[object, ...]


class ArrayHolder(abc.ABC):
    """An ordinary object that is a pytree: the arrays among its attributes are leaves, and all else is static.

    A `Module` would not do here, because these arrays may be plain values under `grad`, such as a λ for each atom.
    """

    _slot_names: ClassVar[list[str]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._slot_names = [name for name, _ in inspect.getmembers(cls, inspect.ismemberdescriptor)]
        jax.tree_util.register_pytree_node(cls, cls._take_apart, cls._put_together)

    def _attributes(self) -> dict[str, Any]:
        return vars(self) | {name: getattr(self, name) for name in self._slot_names}

    @classmethod
    def _from_attributes(cls, attributes: dict[str, Any]) -> Self:
        holder = object.__new__(cls)
        for name, value in attributes.items():
            object.__setattr__(holder, name, value)
        return holder

    def _take_apart(self) -> tuple[list[Any], _Skeleton]:
        attributes = self._attributes()
        if "_stand_ins" in attributes:
            return attributes["_stand_ins"]
        leaves, structure = jax.tree.flatten(attributes)
        constants = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return list(filter(_is_array, leaves)), _Skeleton(structure, constants)

    @classmethod
    def _put_together(cls, skeleton: _Skeleton, arrays: Iterable[Any]) -> Self:
        arrays = list(arrays)
        remaining = iter(arrays)
        leaves = [next(remaining) if constant is None else constant for constant in skeleton.constants]
        holder = cls._from_attributes(skeleton.structure.unflatten(leaves))
        if not all(map(_is_array, arrays)):
            # JAX also builds trees of shapes, axes and placeholders, which must not be taken for constants.
            vars(holder)["_stand_ins"] = arrays, skeleton
        return holder


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.floating)
