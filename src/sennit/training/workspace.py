"""Memory for a large step's intermediate results on the CPU, kept from one step to the next.

XLA allocates them in one block at every call. Past 32 MiB, glibc maps such a block afresh, and the page faults can take
half of the step's time. But XLA also puts intermediate results in an output that is not yet written. So the step gets
some donated buffers that it never reads, and ends with an operation that claims to write them.
"""

import bisect
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from sennit.cpu.bridge import runs_llvm
from sennit.cpu.ffi import unwritten
from sennit.cpu.primitives import ONE_CPU

# Less than this in all, the allocator keeps for itself.
_LEAST_BYTES = 24 << 20
_LEAST_BYTES_EACH = 64 << 10
_MOST_BYTES = 4 << 30


def workspace_for(step: Jaxpr, after: Sequence[Array]) -> list[Array]:
    """Room for what `step` holds at once, on the device of `after`. What XLA leaves unused is never paged in."""
    pool = _Pool()
    pool.run(step)
    # The trace may have a huge result that XLA never forms, because it fuses it into a sum.
    totals = itertools.accumulate(pool.free)
    sizes = [size for size, total in zip(pool.free, totals) if total <= _MOST_BYTES]
    if sum(sizes) < _LEAST_BYTES or len(sizes) < 2 or not runs_llvm(ONE_CPU):
        return []
    # XLA places the largest arrays first, so these must be a little larger than those that are to go in them.
    return unwritten([jax.ShapeDtypeStruct((size + 1,), np.uint8) for size in sizes], after)


class _Pool:
    """Plays through a trace, and gives each large result the smallest free buffer that fits, or else a new one.

    Attributes:
        free: The sizes of the buffers that are not in use, in order.
    """

    def __init__(self) -> None:
        self.free: list[int] = []

    def run(self, jaxpr: Jaxpr) -> None:
        last_use = {atom: equation for equation in jaxpr.eqns for atom in equation.invars if isinstance(atom, Var)}
        results = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
        held: dict[Var, int] = {}
        for equation in jaxpr.eqns:
            for inner in jaxprs_in_params(equation.params):
                self.run(inner)
            for result in equation.outvars:
                if result in last_use and result not in results and _bytes(result) >= _LEAST_BYTES_EACH:
                    held[result] = self._take(_bytes(result))
            for atom in equation.invars:
                if isinstance(atom, Var) and atom in held and last_use[atom] is equation:
                    bisect.insort(self.free, held.pop(atom))

    def _take(self, size: int) -> int:
        place = bisect.bisect_left(self.free, size)
        return self.free.pop(place) if place < len(self.free) else size


def _bytes(variable: Var) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if isinstance(aval, jax.core.ShapedArray) else 0
