"""Running the end of a training step as one native routine. Whatever comes before it is left to XLA.

That end is all the arithmetic on single entries and sums of rows: in the gradient, any optimiser and the constraints.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.types import PyTree
from sennit.cpu.elementwise import Loop, Saved, Step, run_loops
from sennit.training.deferring import CONVERSIONS, Evaluator, Pending, is_pending, shape_of


class Updated(NamedTuple):
    """What an update gives: the new values of its arguments, arrays that must be finite, and anything else."""

    results: list[Array]
    checked: list[Array]
    others: PyTree


def run_fused(update: Callable[..., Updated], arguments: Sequence[Array], kept: int) -> tuple[Updated, Saved | None]:
    """Compute `update(*arguments)` under `jit`, with each result in the memory of its argument.

    Args:
        update: The function.
        arguments: Arrays.
        kept: How many of the first arguments must not be lost.

    Returns:
        What it gives, but in place of any of `checked` something that is finite just if that is; and the old values
        of any kept arguments that were overwritten, or None if XLA did it all.
    """
    traced, shapes = jax.make_jaxpr(update, return_shape=True)(*arguments)
    evaluator = Evaluator(traced.jaxpr)
    results, checked, others = jax.tree.unflatten(jax.tree.structure(shapes), evaluator.run(traced, arguments))
    others = jax.tree.map(evaluator.array, others)
    for value in results + checked:
        for part in _parts(value):  # A loop can sum only its own rows.
            if is_pending(part) and part.sums_rows and shape_of(part.operands[0]) != shape_of(value):
                evaluator.array(part)

    fused = [number for number, result in enumerate(results) if _is_fusable(result)]
    saved = None
    if fused:
        outputs, old = [results[number] for number in fused], {n: arguments[n] for n in fused if n < kept}
        plan = _Plan(outputs, list(filter(_is_fusable, checked)), old)
        arrays, reuse = (
            [jnp.asarray(each, np.float32) for each in plan.arrays],
            plan.reuse([arguments[n] for n in fused]),
        )
        if found := run_loops(plan.loops, arrays, plan.scalars(), list(map(shape_of, outputs)), reuse):
            computed, saved, verdicts = found
            by_number = dict(zip(fused, computed))
            results = [by_number.get(number, result) for number, result in enumerate(results)]
            checked = [verdicts, *(value for value in checked if not _is_fusable(value))]
    return Updated(list(map(evaluator.array, results)), list(map(evaluator.array, checked)), others), saved


def _is_fusable(value: Any) -> bool:
    return is_pending(value) and value.type.dtype == np.float32


class _Plan:
    """The loops that compute some values. Values that share an array of their own shape share a loop.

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
                arrays = [part for part in _parts(value) if not is_pending(part)]
                reads = {id(array) for array in arrays if shape_of(array) == shape_of(value)}
                members = {(role, number): value}
                for other in [group for group in groups if group[0] & reads]:
                    groups = [group for group in groups if group is not other]
                    reads, members = reads | other[0], other[1] | members
                groups.append((reads, members))
        self.loops = [self._loop(members) for _, members in groups]

    def scalars(self) -> Array:
        return jnp.stack([jnp.asarray(scalar, np.float32).reshape(()) for scalar in self._scalars or [0]])

    def reuse(self, wanted: Sequence[Array]) -> dict[int, int]:
        """From an array to the output that takes its memory. No other loop may be reading it meanwhile."""
        readers = collections.Counter(number for loop in self.loops for number in loop.inputs)
        return {
            number: output
            for output, array in enumerate(wanted)
            if array.size > 1
            and array.dtype == np.float32
            and (number := self._numbers.get(id(array), -1)) in self._loop_of_output[output].inputs
            and readers[number] == 1
        }

    def _loop(self, values: dict[tuple[str, int], Any]) -> Loop:
        steps: dict[Step, int] = {}
        inputs: dict[int, int] = {}
        known: dict[int, int] = {}
        shape = shape_of(next(iter(values.values())))

        def step(operation: str, *operands: float) -> int:
            return steps.setdefault(Step(operation, operands), len(steps))

        def constant(value: float) -> int:
            return step("constant", value, math.copysign(1, value))

        def leaf(value: Any) -> int:
            if np.size(value) > 1:
                kind = "array" if np.size(value) == math.prod(shape) else "row"
                return step(kind, inputs.setdefault(self._number(self.arrays, value), len(inputs)))
            if isinstance(value, jax.core.Tracer):
                return step("scalar", self._number(self._scalars, value))
            return constant(float(np.float32(np.asarray(value).item())))

        def place(value: Any) -> int:
            if id(value) not in known:
                known[id(value)] = first_place(value)
            return known[id(value)]

        def first_place(value: Any) -> int:
            if not is_pending(value):
                array = value.array if isinstance(value, Pending) else value
                return step("ne", leaf(array), constant(0.0)) if jnp.result_type(array).kind == "b" else leaf(array)
            name, operands = value.equation.primitive.name, list(map(place, value.operands))
            if value.sums_rows:
                return step("row_sum", *operands)
            if name in (*CONVERSIONS, "reduce_sum") or value.equation.params.get("y") == 1:
                return operands[0]
            if name in ("square", "integer_pow"):
                return step("mul", operands[0], operands[0])
            if name == "rsqrt":
                return step("div", constant(1.0), step("sqrt", *operands))
            if name == "is_finite":
                return step("lt", step("abs", *operands), constant(np.inf))
            return step(name.removesuffix("_any"), *operands)

        places = {key: place(value) for key, value in values.items()}
        outputs, checked, saved = (
            tuple((number, at) for (own, number), at in places.items() if own == role)
            for role in ("output", "checked", "saved")
        )
        width = shape[1] if any(each.operation in ("row", "row_sum") for each in steps) else math.prod(shape)
        loop = Loop(
            math.prod(shape), width, tuple(steps), tuple(inputs), outputs, tuple(at for _, at in checked), saved
        )
        self._loop_of_output |= {number: loop for number, _ in outputs}
        return loop

    def _number(self, known: list[Any], value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(known)
            known.append(value)
        return self._numbers[id(value)]


def _parts(value: Any) -> Iterator[Any]:
    """A value, and each that it is computed from, down to the arrays."""
    seen, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Pending) and part.array is not None:
            part = part.array
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += part.operands if isinstance(part, Pending) else []
