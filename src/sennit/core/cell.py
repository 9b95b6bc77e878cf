"""The storage that all uses of one parameter share."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import numpy as np

from sennit.core.sparse import Pattern

if TYPE_CHECKING:
    from sennit.core.running import Claim


class Slot(NamedTuple):
    """The part of a parameter that is structure, and so belongs in the layout."""

    is_state: bool = False
    frozen: bool = False
    pattern: Pattern | None = None
    full_precision: bool = False

    @property
    def trainable(self) -> bool:
        return not (self.is_state or self.frozen)


class NnxIdentity:
    """The identity of an array in a Flax NNX variable. NNX shares by the variable: a clone holds the same arrays."""

    _known: ClassVar[weakref.WeakValueDictionary[tuple[int, int], "NnxIdentity"]] = weakref.WeakValueDictionary()
    _parts: tuple[object, object]

    @classmethod
    def of(cls, variable: object, array: object) -> "NnxIdentity":
        identity = cls._known.setdefault((id(variable), id(array)), cls())
        identity._parts = variable, array  # Keeps those ids from being reused.
        return identity

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


@dataclass(slots=True, eq=False)
class Cell:
    """An array and its identity. Cells with one identity are one parameter.

    A cell never changes. Only a model that is running has cells that can be written; see `running.py`.

    Attributes:
        array: An array, or whatever JAX has put in the place of one, such as a shape or a label.
        precisions: The dtype that it began with, and each one that a cast has since rounded it to.
        is_derived: Whether it comes of taking a model apart and building it again, and not of `Param(...)`.
        ancestors: The identities that it had before `replace`, `tie` or `untie` gave it a new one.
    """

    array: Any
    slot: Slot
    identity: object = field(default_factory=object)
    precisions: tuple[np.dtype, ...] = ()
    is_derived: bool = False
    ancestors: tuple[object, ...] = ()

    @property
    def written(self) -> bool:
        return False

    def read(self) -> Any:
        """The array, for a model to compute with."""
        return self.array

    def claim(self) -> "Claim | None":
        """The link to the `State` of a running model that this cell holds, or holds a copy of."""
        return None

    def holding(self, array: Any, precisions: tuple[np.dtype, ...] | None = None) -> "Cell":
        """The same parameter, moved or cast."""
        return Cell(array, self.slot, self.identity, precisions or self.precisions, self.is_derived, self.ancestors)

    def write(self, array: jax.Array) -> None:
        if not self.slot.is_state:
            raise AttributeError(
                "A Param cannot be assigned to: models are values. Use sn.replace or sn.fmap for a changed model."
            )
        raise RuntimeError(
            "State was written where the new value would be lost. Call the model as "
            "`y, model = sn.apply(model, x)`, train it with sn.Trainer, or put it in sn.testmode."
        )
