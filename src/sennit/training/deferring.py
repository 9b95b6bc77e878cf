"""Running a trace, but putting off each operation that a native loop can do until another kind needs its result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from sennit.cpu.elementwise import OPERATIONS

_FLAGS = ("and", "or")
CONVERSIONS = ("broadcast_in_dim", "convert_element_type", "reshape")
# A longer chain of operations is begun by XLA, so that Python's recursion stays shallow.
_LONGEST_CHAIN = 100
# A shorter row would not fill the vectors.
_LEAST_WIDTH = 32


@dataclasses.dataclass(eq=False)
class Pending:
    """A result that nothing has needed so far. `array` is set once XLA has been asked for it."""

    equation: JaxprEqn
    operands: list[Any]
    depth: int
    array: Array | None = None

    @property
    def type(self) -> Any:
        return self.equation.outvars[0].aval

    @property
    def sums_rows(self) -> bool:
        """The sum over an axis of length 1 does not count."""
        return self.equation.primitive.name == "reduce_sum" and shape_of(self.operands[0])[1] > 1


def is_pending(value: Any) -> bool:
    return isinstance(value, Pending) and value.array is None


def shape_of(value: Any) -> tuple[int, ...]:
    return value.type.shape if isinstance(value, Pending) else np.shape(value)  # type: ignore[no-any-return]


class Evaluator:
    """Gives each result of a trace as an array or as a `Pending`."""

    def __init__(self, template: Jaxpr) -> None:
        self._template = template
        # The results of scatters and pads. XLA never makes them in full, if it is left to add them to a gradient.
        self._mostly_zeros: dict[int, Array] = {}

    def run(self, traced: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *arguments]))

        def read(atom: Var | Literal) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in traced.jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if _is_plain_function(equation):
                results = self.run(equation.params["jaxpr"], operands)
            elif _can_wait(equation) and not self._adds_mostly_zeros(equation, operands):
                results = [
                    Pending(equation, operands, 1 + max(each.depth if is_pending(each) else 0 for each in operands))
                ]
                if results[0].depth > _LONGEST_CHAIN:
                    self.array(results[0])
            else:
                results = self._as_written(equation, operands)
                if equation.primitive.name in ("scatter-add", "pad"):
                    self._mostly_zeros[id(results[0])] = results[0]
            values.update(zip(equation.outvars, results))
        return list(map(read, traced.jaxpr.outvars))

    def array(self, value: Any) -> Any:
        """Have XLA compute it."""
        if not isinstance(value, Pending):
            return value
        if value.array is None:
            (value.array,) = self._as_written(value.equation, value.operands)
        return value.array

    def _adds_mostly_zeros(self, equation: JaxprEqn, operands: list[Any]) -> bool:
        return equation.primitive.name == "add_any" and any(id(operand) in self._mostly_zeros for operand in operands)

    def _as_written(self, equation: JaxprEqn, operands: list[Any]) -> list[Array]:
        given = {atom: operand for atom, operand in zip(equation.invars, operands) if not isinstance(atom, Literal)}
        alone = self._template.replace(
            constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation], effects=equation.effects
        )
        return jax.core.eval_jaxpr(alone, [], *map(self.array, given.values()))


def _is_plain_function(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` whose every operation can wait, or is on scalars alone."""
    return equation.primitive.name == "jit" and all(
        _can_wait(inner) or _is_plain_function(inner) or all(each.size == 1 for each in _types(inner))
        for inner in equation.params["jaxpr"].eqns
    )


def _types(equation: JaxprEqn) -> list[Any]:
    return [atom.aval for atom in (*equation.invars, *equation.outvars) if hasattr(atom.aval, "shape")]


def _can_wait(equation: JaxprEqn) -> bool:
    """Whether a loop can do it: on float32 arrays of one shape, their comparisons, a value a row, and scalars."""
    name = equation.primitive.name
    if name not in (*OPERATIONS, *CONVERSIONS, "add_any", "square", "integer_pow", "rsqrt", "is_finite", "reduce_sum"):
        return False
    *types, result = _types(equation)
    if result.size < 2 or not all(_lines_up(equation, each.shape, result.shape) for each in types):
        return False
    dtypes = [each.dtype for each in types]
    if name in CONVERSIONS:
        return dtypes == [result.dtype] and result.dtype in (np.float32, np.bool_)
    if name == "select_n":
        return dtypes == [np.bool_, np.float32, np.float32]
    return set(dtypes) == {np.dtype(bool if name in _FLAGS else np.float32)} and equation.params.get("y", 1) in (1, 2)


def _lines_up(equation: JaxprEqn, operand: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether each entry of the result comes from the same place in the operand, or from the same row."""
    name, rows = equation.primitive.name, result[0]
    if name == "reduce_sum":
        return len(operand) == 2 and equation.params["axes"] == (1,) and _suits_a_row(operand[1])
    if name == "reshape":
        return {operand, result} == {(rows,), (rows, 1)}
    if np.prod(operand) == 1:
        return True
    if tuple(equation.params.get("broadcast_dimensions", range(len(operand)))) != tuple(range(len(operand))):
        return False
    has_rows = len(result) == 2 and _suits_a_row(result[1])
    return operand == result or (has_rows and operand in ((rows,), (rows, 1)))


def _suits_a_row(width: int) -> bool:
    return width == 1 or width >= _LEAST_WIDTH
