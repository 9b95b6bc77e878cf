"""The cells of a model while `apply` or a `Trainer` runs it, and the copies that the running code makes of them.

Code that casts a model, maps over it or hands it to `scan` works on a copy. A copy of `State` therefore keeps a
`Claim` on the cell that it came from, so that a write to it either gets back there or raises.
"""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state, set_current_trace

from sennit.core.arrays import committed_device, is_inexact
from sennit.core.cell import Cell, Slot
from sennit.core.random import branched
from sennit.core.tracing import Mailbox, can_reach, current_trace, loops_and_calls_since, on_derivative, outside_vmaps

_FIRST_BRANCH_OF_COPIES = 1 << 26


class Run:
    """One call of a model that may write. Its cells can be written in one trace, until it is over."""

    def __init__(self) -> None:
        self.trace = current_trace()
        self.is_over = False
        self._trace_state = get_opaque_trace_state()
        self._loans: dict[Hashable, list[Loan]] = {}

    @property
    def is_here(self) -> bool:
        """Whether the calling code is under no transformation that began after the run did."""
        return self._trace_state == get_opaque_trace_state()

    def lend(self, claims: dict[int, "Claim"]) -> "Loan":
        """One call of `jit` takes its arguments apart more than once, so equal loans are one object until spent."""
        trace = current_trace()
        loans = self._loans.setdefault((trace, *claims.items()), [])
        if not loans or loans[-1].is_spent:
            loans.append(Loan(claims, trace))
        return loans[-1]

    def end(self) -> None:
        self.is_over = True
        # JAX's caches keep layouts, which must not keep this run's tracers alive.
        for loan in itertools.chain.from_iterable(self._loans.values()):
            loan.claims.clear()
            loan.trace = None


class Claim(NamedTuple):
    """Where a copy of `State` came from.

    Attributes:
        origin: The running model's cell.
        writes: How often that had been written when the copy was made.
        loans: Those by which the copy went into a transformation as an argument, outermost first.
        received_in: The trace of the last such transformation.
    """

    origin: "RunningCell"
    writes: int
    loans: tuple["Loan", ...] = ()
    received_in: jax.core.Trace | None = None

    @property
    def is_argument(self) -> bool:
        return bool(self.loans)

    def forbid_reuse(self) -> None:
        """Have JAX trace those transformations anew next time, since a cached trace would hide a write or a draw."""
        for loan in self.loans:
            loan.is_spent = True


@dataclasses.dataclass(eq=False)
class Loan:
    """The claims, by slot, that go with a layout when a running model is taken apart in `trace`.

    JAX's caches compare layouts. Once `is_spent`, this layout matches no later call, so that call is traced anew.
    """

    claims: dict[int, Claim]
    trace: jax.core.Trace | None
    is_spent: bool = False

    def cell(self, index: int, array: jax.Array, slot: Slot) -> Cell:
        claim = self.claims.get(index)
        if claim is None:
            return Cell(array, slot, is_derived=True)
        if (here := current_trace()) is not self.trace:
            claim = claim._replace(loans=(*claim.loans, self), received_in=here)
        return CopiedCell(array, slot, claim)

    def matches(self, other: "Loan | None") -> bool:
        """A spent loan still matches what the transformation returns, such as the next carry of a `scan`."""
        if not self.is_spent or other is self:
            return True
        is_inner = other is not None and other.trace is not self.trace
        return is_inner and any(self in claim.loans for claim in other.claims.values())  # type: ignore[union-attr]


class RunningCell(Cell):
    """A cell that can be written during a run.

    Attributes:
        path: Names it in errors.
        writes: How often it has been written.
        branches: How many random streams have been started from it, for copies that were arguments.
        was_lent: Whether a copy may have been made of it.
        has_lost_a_write: Whether a copy was written where that could not be passed on.
        was_read_stale: Whether it was read after that, so that a later write cannot make up for the lost one.
        may_repeat_draws: Whether a copy of this random state was used in a loop that cannot advance it.
        was_rounded: Whether it was written through a copy of lower precision.
        keeps_precision: Whether a cast to half precision passes it over.
    """

    __slots__ = (
        "_array",
        "_mailbox",
        "branches",
        "has_lost_a_write",
        "keeps_precision",
        "may_repeat_draws",
        "path",
        "run",
        "was_lent",
        "was_read_stale",
        "was_rounded",
        "writes",
    )

    def __init__(self, array: jax.Array, slot: Slot, run: Run, path: str) -> None:
        self._mailbox: Mailbox | None = None
        super().__init__(array, slot, is_derived=True)
        self.run = run
        self.path = path
        self.writes = 0
        self.branches = 0
        self.was_lent = False
        self.has_lost_a_write = False
        self.was_read_stale = False
        self.may_repeat_draws = False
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
            self._mailbox.put(self.refusing_gradients(array))

    @property
    def written(self) -> bool:
        return self.writes > 0

    def read(self) -> jax.Array:
        self.was_read_stale |= self.has_lost_a_write
        return self.array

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
            self.has_lost_a_write = self.was_read_stale

    def accept(self, array: jax.Array) -> None:
        """Take the value that a copy was given."""
        self.was_rounded |= array.dtype.itemsize < self._array.dtype.itemsize
        self.array = like(array, self._array)
        self.writes += 1

    def open_mailbox(self) -> None:
        """Let code that is being traced for a loop or a call read and write this cell."""
        if self._mailbox is None:
            with set_current_trace(self.run.trace):
                first = self.refusing_gradients(self._array) if self.written else self._array
            self._mailbox = Mailbox(first, self.run.trace)
        self.writes += 1  # Every earlier copy is out of date from the loop's second turn on.

    def refusing_gradients(self, array: jax.Array) -> jax.Array:
        """`array`, about to cross the edge of a transformation, which its gradient cannot do."""

        def refuse() -> NoReturn:
            raise RuntimeError(
                f"The State {self.path} is given a value that has a gradient, and is used inside an inner jit, grad, "
                "vmap, scan or cond, where that gradient would be lost. Write jax.lax.stop_gradient(value) to it, "
                "or return the value from there as an output."
            )

        return on_derivative(array, refuse) if is_inexact(array) else array

    def close_mailbox(self) -> None:
        self._array, self._mailbox = self.array, None


class CopiedCell(Cell):
    """A copy of a running model's `State`, which passes writes on."""

    __slots__ = ("_claim",)

    def __init__(self, array: jax.Array, slot: Slot, claim: Claim) -> None:
        super().__init__(array, slot, is_derived=True)
        self._claim = claim

    def claim(self) -> Claim | None:
        return None if self._claim.origin.run.is_over else self._claim

    def holding(self, array: jax.Array, precisions: tuple[np.dtype, ...] | None = None) -> Cell:
        return _keeping_claim(self, array, precisions)

    def write(self, array: jax.Array) -> None:
        origin = self._claim.origin
        if self._claim.is_argument and not origin.run.is_over:
            raise _inner_write_error()
        is_out_of_date = self._claim.writes != origin.writes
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


def stream_for_a_copy(cell: Cell, state: jax.Array) -> jax.Array:
    """The random state to draw from. A copy that cannot advance the running model's stream starts a new one."""
    claim = cell.claim()
    if claim is None or can_pass_on(cell):
        return state
    claim.forbid_reuse()
    origin = claim.origin
    origin.branches += 1
    state = branched(state, _FIRST_BRANCH_OF_COPIES + origin.branches)
    if all(trace is claim.received_in for trace in loops_and_calls_since(origin.run.trace)):
        return state
    # This code may be run many times with the same copy, so each turn takes a number from the running model.
    if can_reach(origin.run.trace):
        origin.open_mailbox()
        outside_vmaps(origin.accept, branched(origin.array, 0), origin.run.trace)
        high, low = origin.array.ravel()[:2].astype(np.uint32)
        return branched(state, high << 16 | low)
    origin.may_repeat_draws = True
    return state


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
