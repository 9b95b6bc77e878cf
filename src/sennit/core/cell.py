"""The storage that all uses of one parameter share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import get_opaque_trace_state

from sennit.core.sparse import Pattern


class Slot(NamedTuple):
    """The part of a parameter that is structure, and so belongs in the layout."""

    is_state: bool = False
    frozen: bool = False
    pattern: Pattern | None = None
    full_precision: bool = False

    @property
    def trainable(self) -> bool:
        return not (self.is_state or self.frozen)


class Scope:
    """Permission to write, which holds in one trace until it is closed."""

    def __init__(self, *, parameters: bool = False) -> None:
        self.trace = get_opaque_trace_state()
        self.parameters = parameters
        self.open = True


@dataclass(slots=True, eq=False)
class Cell:
    """An array and its identity. Cells with one identity are one parameter.

    `precisions` lists the dtype it began with and each one that a cast has since rounded it to.
    """

    array: Any
    slot: Slot
    identity: object = field(default_factory=object)
    precisions: tuple[Any, ...] = ()
    scope: Scope | None = None
    written: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy gets a copy of the identity, which those made along with it share. It cannot be written.
        return Cell, (self.array, self.slot, self.identity, self.precisions)

    @property
    def is_private(self) -> bool:
        """Whether this belongs to the copy that an enclosing `apply` or `Trainer` is running."""
        return self.scope is not None and self.scope.open and self.scope.trace == get_opaque_trace_state()

    def write(self, array: Any) -> None:
        scope = self.scope
        if not self.slot.is_state and not (scope and scope.parameters):
            raise AttributeError(
                "A Param cannot be assigned to: models are values. Use sn.replace or sn.fmap for a changed model."
            )
        if scope is None or not scope.open:
            raise RuntimeError(
                "State was written where the new value would be lost. Call the model as "
                "`y, model = sn.apply(model, x)`, train it with sn.Trainer, or put it in sn.testmode."
            )
        if scope.trace != get_opaque_trace_state():
            raise RuntimeError(
                "State was written inside an inner jit, grad, vmap, scan or cond, where the new value would be "
                "lost. Call sn.apply inside that transformation and return the model from it."
            )
        if not self.slot.frozen:
            self.array, self.written = array, True
