"""The cells of a model while `apply` or a `Trainer` runs it, and the copies that the running code makes of them.

Code that casts a model, maps over it or hands it to `scan` works on a copy. A copy of `State` therefore keeps a
`Claim` on the cell that it came from, so that a write to it either gets back there or is reported.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from sennit.core.arrays import committed_device
from sennit.core.cell import Cell, Slot
from sennit.core.random import branched
from sennit.core.tracing import CallCounter, Mailbox, can_reach, current_trace, outside_vmaps

_FIRST_BRANCH_OF_COPIES = 1 << 26


class Run:
    """One call of a model that may write. Its cells can be written in one trace, until it is over."""

    def __init__(self) -> None:
        self.trace = current_trace()
        self.is_over = False
        self._trace_state = get_opaque_trace_state()
        self._loans: list[Loan] = []

    @property
    def is_here(self) -> bool:
        """Whether the calling code is under no transformation that began after the run did."""
        return self._trace_state == get_opaque_trace_state()

    def lend(self, claims: dict[int, "Claim"]) -> "Loan":
        self._loans.append(Loan(claims, get_opaque_trace_state()))
        return self._loans[-1]

    def end(self) -> None:
        self.is_over = True
        # JAX's caches keep layouts, which must not keep this run's tracers alive.
        for loan in self._loans:
            loan.claims.clear()


class Claim(NamedTuple):
    """Where a copy of `State` came from.

    Attributes:
        origin: The running model's cell.
        writes: How often that had been written when the copy was made.
        is_argument: Whether the copy went into a transformation as an argument. JAX may reuse that trace for another
            layer, so nothing in it may refer to the origin.
    """

    origin: "RunningCell"
    writes: int
    is_argument: bool = False


class Loan(NamedTuple):
    """The claims, by slot, that go with a layout when a running model is taken apart."""

    claims: dict[int, Claim]
    trace_state: Hashable

    def cell(self, index: int, array: jax.Array, slot: Slot) -> Cell:
        claim = self.claims.get(index)
        if claim is None:
            return Cell(array, slot, is_derived=True)
        if self.trace_state != get_opaque_trace_state():
            claim = claim._replace(is_argument=True)
        return CopiedCell(array, slot, claim)


class RunningCell(Cell):
    """A cell that can be written during a run.

    Attributes:
        writes: How often it has been written.
        handovers: Counts the calls of JAX that have taken it as an argument.
        was_lent: Whether a copy may have been made of it.
        has_lost_a_write: Whether a copy was written where that could not be passed on.
        was_rounded: Whether it was written through a copy of lower precision.
        keeps_precision: Whether a cast to half precision passes it over.
    """

    __slots__ = (
        "_array",
        "_mailbox",
        "handovers",
        "has_lost_a_write",
        "keeps_precision",
        "run",
        "was_lent",
        "was_rounded",
        "writes",
    )

    def __init__(self, array: jax.Array, slot: Slot, run: Run) -> None:
        self._mailbox: Mailbox | None = None
        super().__init__(array, slot, is_derived=True)
        self.run = run
        self.writes = 0
        self.handovers = CallCounter()
        self.was_lent = False
        self.has_lost_a_write = False
        self.was_rounded = False
        self.keeps_precision = False

    @property
    def array(self) -> jax.Array:
        return self._array if self._mailbox is None else self._mailbox.get()

    @array.setter
    def array(self, array: jax.Array) -> None:
        if self._mailbox is None:
            self._array = array
        else:
            self._mailbox.put(array)

    @property
    def written(self) -> bool:
        return self.writes > 0

    def claim(self) -> Claim | None:
        return Claim(self, self.writes) if self.slot.is_state and not self.run.is_over else None

    def holding(self, array: jax.Array, precisions: tuple[np.dtype, ...] | None = None) -> Cell:
        return _keeping_claim(self, array, precisions)

    def write(self, array: jax.Array) -> None:
        if self.run.is_over:
            super().write(array)
        if not self.run.is_here:
            raise _inner_write_error()
        if not self.slot.frozen:
            self.accept(array)
            self.has_lost_a_write = False

    def accept(self, array: jax.Array) -> None:
        """Take the value that a copy was given."""
        self.was_rounded |= array.dtype.itemsize < self._array.dtype.itemsize
        self.array = like(array, self._array)
        self.writes += 1

    def open_mailbox(self) -> None:
        """Let code that is being traced for a loop or a call read and write this cell."""
        if self._mailbox is None:
            self._mailbox = Mailbox(self._array, self.run.trace)
            self.writes += 1

    def close_mailbox(self) -> None:
        self._array, self._mailbox = self.array, None


class CopiedCell(Cell):
    """A copy of a running model's `State`, which passes writes on."""

    __slots__ = ("_claim", "handovers")

    def __init__(self, array: jax.Array, slot: Slot, claim: Claim) -> None:
        super().__init__(array, slot, is_derived=True)
        self._claim = claim
        self.handovers = CallCounter()

    def claim(self) -> Claim | None:
        return None if self._claim.origin.run.is_over else self._claim

    def holding(self, array: jax.Array, precisions: tuple[np.dtype, ...] | None = None) -> Cell:
        return _keeping_claim(self, array, precisions)

    def write(self, array: jax.Array) -> None:
        origin, writes, is_argument = self._claim
        if is_argument and not origin.run.is_over:
            raise _inner_write_error()
        is_out_of_date = writes != origin.writes
        if origin.run.is_over or is_out_of_date or array.shape != origin.array.shape:
            super().write(array)
        origin.write(array)
        self.array = array
        self._claim = Claim(origin, origin.writes)


def can_pass_on(cell: Cell) -> bool:
    """Whether a write to this cell, from here, can reach the running model."""
    claim = cell.claim()
    if claim is None or claim.is_argument or cell.array.shape != claim.origin.array.shape:
        return False
    return claim.origin.run.is_here or can_reach(claim.origin.run.trace)


def stream_for_a_copy(cell: Cell) -> jax.Array:
    """The random state to hand to JAX: while a model runs, a new stream each time.

    JAX may reuse a trace for the copy, and then none of our code sees it draw.
    """
    claim = cell.claim()
    if claim is None:
        return cell.array
    origin = claim.origin
    counter = cell.handovers if isinstance(cell, CopiedCell) and claim.is_argument else origin.handovers
    is_new_call = counter.count_this_call()
    state = cell.array
    if not origin.run.is_here and can_pass_on(cell):  # In the body of a loop, each turn needs its own.
        origin.open_mailbox()
        state = origin.array
        if is_new_call:
            outside_vmaps(origin.accept, branched(state, 0), origin.run.trace)
    return branched(state, _FIRST_BRANCH_OF_COPIES + counter.calls)


def like(array: jax.Array, other: jax.Array) -> jax.Array:
    """`array` with the dtype of `other`, and on its device."""
    if array.dtype != other.dtype:
        array = array.astype(other.dtype)
    home = committed_device(other)
    if home is not None and committed_device(array) not in (None, home):
        array = jax.device_put(array, home)
    return array


def _keeping_claim(cell: Cell, array: jax.Array, precisions: tuple[np.dtype, ...] | None) -> Cell:
    plain = Cell.holding(cell, array, precisions)
    claim = cell.claim()
    if claim is None:
        return plain
    copy = CopiedCell(array, cell.slot, claim)
    copy.identity, copy.precisions = plain.identity, plain.precisions
    return copy


def _inner_write_error() -> RuntimeError:
    return RuntimeError(
        "State was written inside an inner jit, grad, vmap, scan or cond, where the new value would be lost. "
        "Call the layer there as `y, _ = sn.apply(self.layer, x)`, which carries the new value out."
    )
