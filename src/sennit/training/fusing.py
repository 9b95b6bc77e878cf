"""Running the elementwise end of any optimiser as one native routine. Whatever comes before it is left to XLA."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from sennit.cpu.elementwise import OPERATIONS, Loop, Saved, Step, run_loops
from sennit.training.guard import are_all_finite

_FLAGS = ("and", "or")
_CONVERSIONS = ("broadcast_in_dim", "convert_element_type")


@dataclasses.dataclass(eq=False)
class _Pending:
    """An elementwise result that nothing has needed so far. `array` is set once XLA has been asked for it."""

    equation: JaxprEqn
    operands: list[Any]
    array: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape  # type: ignore[attr-defined, no-any-return]


def run_fused(
    f: Callable[..., tuple[list[Array], list[Array]]], arguments: Sequence[Array], kept: int
) -> tuple[list[Array], Saved, Array]:
    """Compute `results, checked = f(*arguments)` under `jit`, with each result in the memory of its argument.

    Args:
        f: Its first results are the new values of its first arguments.
        arguments: Arrays.
        kept: How many of the first arguments must not be lost.

    Returns:
        The results; the old values of any kept arguments that were overwritten; and whether all of `checked` is finite.
    """
    traced, (results, _) = jax.make_jaxpr(f, return_shape=True)(*arguments)
    evaluator = _Evaluator(traced.jaxpr)
    values = evaluator.run(traced, arguments)
    results, checked = values[: len(results)], values[len(results) :]

    fused = [number for number, result in enumerate(results) if _is_fusable(result)]
    outputs, saved = (
        [results[number] for number in fused],
        {number: arguments[number] for number in fused if number < kept},
    )
    found = None
    if fused:
        plan = _Plan(outputs, list(filter(_is_fusable, checked)), saved)
        arrays, shapes = [jnp.asarray(array, np.float32) for array in plan.arrays], [each.shape for each in outputs]
        found = run_loops(plan.loops, arrays, plan.scalars(), shapes, plan.reuse([arguments[n] for n in fused]))
    if found is None:
        return list(map(evaluator.array, results)), Saved(None, {}), are_all_finite(list(map(evaluator.array, checked)))
    by_number, is_finite = dict(zip(fused, found[0])), found[2]
    is_finite &= are_all_finite([evaluator.array(value) for value in checked if not _is_fusable(value)])
    return (
        [by_number[n] if n in by_number else evaluator.array(each) for n, each in enumerate(results)],
        found[1],
        is_finite,
    )


def _is_fusable(value: Any) -> bool:
    return isinstance(value, _Pending) and value.array is None and value.equation.outvars[0].aval.dtype == np.float32  # type: ignore[attr-defined]


class _Evaluator:
    """Runs a trace, but puts off each elementwise operation on arrays until another kind needs its result."""

    def __init__(self, template: Jaxpr) -> None:
        self._template = template

    def run(self, traced: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *arguments]))

        def read(atom: Var | Literal) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in traced.jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if equation.primitive.name == "jit":
                results = self.run(equation.params["jaxpr"], operands)
            elif _is_elementwise(equation):
                results = [_Pending(equation, operands)]
            else:
                results = self._as_written(equation, operands)
            values.update(zip(equation.outvars, results))
        return list(map(read, traced.jaxpr.outvars))

    def array(self, value: Any) -> Any:
        if not isinstance(value, _Pending):
            return value
        if value.array is None:
            (value.array,) = self._as_written(value.equation, value.operands)
        return value.array

    def _as_written(self, equation: JaxprEqn, operands: list[Any]) -> list[Array]:
        given = {atom: operand for atom, operand in zip(equation.invars, operands) if not isinstance(atom, Literal)}
        alone = self._template.replace(
            constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation], effects=equation.effects
        )
        return jax.core.eval_jaxpr(alone, [], *map(self.array, given.values()))


def _is_elementwise(equation: JaxprEqn) -> bool:
    """Whether a loop can do it: on float32 arrays of one shape, their comparisons, and scalars."""
    name = equation.primitive.name
    if name not in (*OPERATIONS, *_CONVERSIONS, "square", "integer_pow", "rsqrt", "is_finite"):
        return False
    all_types: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    *types, result = all_types
    if result.size < 2 or any(each.size != 1 and each.shape != result.shape for each in types):
        return False
    dtypes = [each.dtype for each in types]
    if name in _CONVERSIONS:
        return dtypes == [result.dtype] and result.dtype in (np.float32, np.bool_)
    if name == "select_n":
        return dtypes == [np.bool_, np.float32, np.float32]
    return set(dtypes) == {np.dtype(bool if name in _FLAGS else np.float32)} and equation.params.get("y", 2) == 2


class _Plan:
    """The loops that compute some values. Values that share an array share a loop.

    Attributes:
        arrays: What the loops read.
    """

    def __init__(self, outputs: list[Any], checked: list[Any], saved: dict[int, Array]) -> None:
        self.arrays: list[Array] = []
        self._scalars: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._loop_of_output: dict[int, Loop] = {}
        roles = {"output": dict(enumerate(outputs)), "checked": dict(enumerate(checked)), "saved": saved}
        groups: list[tuple[set[int], dict[tuple[str, int], Any]]] = []
        for role, values in roles.items():
            for number, value in values.items():
                reads, members = _arrays_under(value), {(role, number): value}
                for other in [group for group in groups if group[0] & reads]:
                    groups = [group for group in groups if group is not other]
                    reads, members = reads | other[0], other[1] | members
                groups.append((reads, members))
        self.loops = [self._loop(members) for _, members in groups]

    def scalars(self) -> Array:
        return jnp.stack([jnp.asarray(scalar, np.float32).reshape(()) for scalar in self._scalars or [0]])

    def reuse(self, wanted: Sequence[Array]) -> dict[int, int]:
        """From an array to the output that takes its memory. No other loop may be reading it meanwhile."""
        numbers = (self._numbers.get(id(array)) for array in wanted)
        return {
            number: output
            for output, number in enumerate(numbers)
            if wanted[output].size > 1
            and number in self._loop_of_output[output].inputs
            and wanted[output].dtype == np.float32
        }

    def _loop(self, values: dict[tuple[str, int], Any]) -> Loop:
        steps: dict[Step, int] = {}
        inputs: dict[int, int] = {}
        known: dict[int, int] = {}

        def step(operation: str, *operands: float) -> int:
            return steps.setdefault(Step(operation, operands), len(steps))

        def leaf(value: Any) -> int:
            if np.size(value) > 1:
                return step("array", inputs.setdefault(self._number(self.arrays, value), len(inputs)))
            if isinstance(value, jax.core.Tracer):
                return step("scalar", self._number(self._scalars, value))
            return step("constant", float(np.float32(np.asarray(value).item())))

        def place(value: Any) -> int:
            if id(value) not in known:
                known[id(value)] = first_place(value)
            return known[id(value)]

        def first_place(value: Any) -> int:
            if not isinstance(value, _Pending) or value.array is not None:
                array = value.array if isinstance(value, _Pending) else value
                return (
                    step("ne", leaf(array), step("constant", 0.0))
                    if jnp.result_type(array).kind == "b"
                    else leaf(array)
                )
            name, operands = value.equation.primitive.name, list(map(place, value.operands))
            if name in _CONVERSIONS:
                return operands[0]
            if name in ("square", "integer_pow"):
                return step("mul", operands[0], operands[0])
            if name == "rsqrt":
                return step("div", step("constant", 1.0), step("sqrt", *operands))
            if name == "is_finite":
                return step("lt", step("abs", *operands), step("constant", np.inf))
            return step(name, *operands)

        places = {key: place(value) for key, value in values.items()}
        outputs, checked, saved = (
            tuple((number, at) for (own, number), at in places.items() if own == role)
            for role in ("output", "checked", "saved")
        )
        size = int(np.prod(next(iter(values.values())).shape))
        loop = Loop(size, tuple(steps), tuple(inputs), outputs, tuple(at for _, at in checked), saved)
        self._loop_of_output |= {number: loop for number, _ in outputs}
        return loop

    def _number(self, known: list[Any], value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(known)
            known.append(value)
        return self._numbers[id(value)]


def _arrays_under(value: Any) -> set[int]:
    """The ids of the arrays that a value is computed from."""
    found, seen, waiting = set(), set(), [value]
    while waiting:
        if not isinstance(value := waiting.pop(), _Pending):
            found |= {id(value)} if np.size(value) > 1 else set()
        elif value not in seen:
            seen.add(value)
            waiting += value.operands if value.array is None else [value.array]
    return found
