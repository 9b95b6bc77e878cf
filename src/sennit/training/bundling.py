"""Doing elementwise arithmetic on many small arrays as arithmetic on one vector.

XLA's CPU back end compiles and starts a loop for each array, which for a small one costs more than the arithmetic.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from sennit.core.packing import Shapes, join_arrays, split_vector
from sennit.core.types import PyTree

Result = TypeVar("Result")

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min"),
    *("square", "sqrt", "rsqrt", "integer_pow", "pow", "exp", "log"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not", "select_n", "convert_element_type"),
}


class _Piece(NamedTuple):
    """One of the arrays that lie end to end in a vector."""

    vector: Array
    number: int


class _Uniform(NamedTuple):
    """An array with one value throughout."""

    scalar: Array
    shape: tuple[int, ...]


_Value = Array | _Piece | _Uniform


def run_bundled(f: Callable[..., Result], arguments: Sequence[PyTree], bundles: Sequence[Sequence[Array]]) -> Result:
    """Compute `f(*arguments)` under `jit`. Whatever is not elementwise is done array by array, as `f` has it.

    XLA cancels the joining of a vector's own pieces, so a bundle that comes and goes as one buffer is never copied.

    Args:
        f: Any function.
        arguments: Trees of arrays.
        bundles: Lists of those arrays. All lists have the same shapes, and each has one dtype.
    """
    traced, result = jax.make_jaxpr(f, return_shape=True)(*arguments)
    pieces: dict[int, _Value] = {}
    for bundle in bundles:
        vector = join_arrays(bundle)
        pieces |= {id(array): _Piece(vector, number) for number, array in enumerate(bundle)}
    evaluator = _Evaluator(traced.jaxpr, tuple(array.shape for array in bundles[0]))
    leaves: list[Array] = jax.tree.leaves(arguments)
    values = evaluator.run(traced, [pieces.get(id(leaf), leaf) for leaf in leaves])
    return jax.tree.unflatten(jax.tree.structure(result), map(evaluator.array, values))


class _Evaluator:
    """Runs a trace. An operation on one piece is done on its whole vector, where the other pieces then find it."""

    def __init__(self, template: Jaxpr, shapes: Shapes) -> None:
        self._template = template
        self._shapes = shapes
        # The operands are kept too, so that their ids are not reused.
        self._known: dict[Hashable, tuple[Any, Sequence[Any]]] = {}

    def run(self, traced: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        values = dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *arguments]))

        def read(atom: Var | Literal) -> _Value:
            return self._constant(atom) if isinstance(atom, Literal) else values[atom]

        for equation in traced.jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(equation, list(map(read, equation.invars)))))
        return list(map(read, traced.jaxpr.outvars))

    def array(self, value: _Value) -> Array:
        if isinstance(value, _Uniform):
            return jnp.broadcast_to(value.scalar, value.shape)
        if isinstance(value, _Piece):
            dtypes = (value.vector.dtype,) * len(self._shapes)
            split = functools.partial(split_vector, shapes=self._shapes, dtypes=dtypes)
            return self._once("split", split, [value.vector])[value.number]
        return value

    def _results(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        name = equation.primitive.name
        if name == "jit":
            return self.run(equation.params["jaxpr"], operands)
        numbers = {operand.number for operand in operands if isinstance(operand, _Piece)}
        others = [operand for operand in operands if not isinstance(operand, _Piece)]
        scalars = [operand.scalar if isinstance(operand, _Uniform) else operand for operand in others]
        if len(numbers) <= 1 and all(np.ndim(scalar) == 0 for scalar in scalars):
            if name == "broadcast_in_dim" and not numbers:
                return [_Uniform(scalars[0], equation.params["shape"])]
            if name in _ELEMENTWISE:
                return [self._elementwise(equation, operands, *numbers)]
        return self._as_written(equation, operands)

    def _elementwise(self, equation: JaxprEqn, operands: list[_Value], number: int | None = None) -> _Value:
        def compute(*arrays: Array) -> Array:
            return equation.primitive.bind(*jnp.broadcast_arrays(*arrays), **equation.params)

        arrays = [operand[0] if isinstance(operand, _Piece | _Uniform) else operand for operand in operands]
        result = self._once((equation.primitive, *equation.params.items()), compute, arrays)
        if number is not None:
            return _Piece(result, number)
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        return _Uniform(result, shape) if shape else result

    def _as_written(self, equation: JaxprEqn, operands: list[_Value]) -> list[Array]:
        given = {atom: operand for atom, operand in zip(equation.invars, operands) if not isinstance(atom, Literal)}
        alone = self._template.replace(
            constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation], effects=equation.effects
        )
        return jax.core.eval_jaxpr(alone, [], *map(self.array, given.values()))

    def _constant(self, literal: Literal) -> Array:
        """Equal numbers become one object, so that operations with them are seen to be the same."""
        value = np.asarray(literal.val)
        if value.ndim:
            return literal.val
        return self._once((literal.aval, value.tobytes()), lambda: literal.val, [])

    def _once(self, operation: Hashable, compute: Callable[..., Any], operands: Sequence[Array]) -> Any:
        key = operation, *map(id, operands)
        if key not in self._known:
            self._known[key] = compute(*operands), operands
        return self._known[key][0]
