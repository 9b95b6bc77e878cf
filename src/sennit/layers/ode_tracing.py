"""Fresh traces of a user's function, so that a costly compilation around it is reused only while it still holds.

`jax.jit` recognises a function by its identity, and so misses a change to a global that the function reads. Tracing a
small function takes milliseconds, and compiling a solver around it takes seconds. So the function is traced at every
call, and the trace goes into the compiled function as an argument.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from sennit.core.arrays import is_key, is_traced
from sennit.core.types import PyTree


@dataclass(frozen=True)
class _Program:
    """Operations that compare equal when they read the same and hold the same numbers."""

    jaxpr: Jaxpr = field(compare=False, repr=False)
    text: str = field(repr=False)
    numbers: tuple[Hashable, ...] = field(repr=False)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["constants"], meta_fields=["program"])
@dataclass
class Trace:
    """What a function with one array as its result computed when it was traced."""

    program: _Program
    constants: list[Array]

    @classmethod
    def of(cls, function: Callable[..., Array], *args: PyTree) -> "Trace":
        """Run `function` on placeholders with the shapes and dtypes of `args`."""
        # A new function each time, since JAX would remember the trace of one that it has seen.
        closed = jax.make_jaxpr(lambda *args: function(*args))(*args)
        program = _Program(closed.jaxpr, str(closed.jaxpr), tuple(map(_key_of, _numbers_in(closed.jaxpr))))
        return cls(program, list(closed.consts))

    def __call__(self, *args: PyTree) -> Array:
        (result,) = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        return result


def _numbers_in(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Array]:
    """The values that are part of a trace, which its text rounds or leaves out."""
    operands = [operand for equation in jaxpr.eqns for operand in equation.invars]
    for operand in (*operands, *jaxpr.outvars):
        if isinstance(operand, Literal):
            yield operand.val
    for equation in jaxpr.eqns:
        for part in jax.tree.leaves(list(equation.params.values())):
            if hasattr(part, "eqns"):
                yield from getattr(part, "consts", ())
                yield from _numbers_in(part)


def _key_of(value: Array) -> Hashable:
    if is_traced(value):
        return object()  # Its value is not known, so it equals nothing.
    return np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()
