"""Choosing between implementations when a program is compiled, which is when its device is known.

`jax.lax.platform_dependent` would trace every implementation, and cannot tell that a program is being exported, in
which case it must not call back into Python.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from sennit.core.types import PyTree


class Target(NamedTuple):
    """What a program is compiled for."""

    is_cpu: bool
    is_exported: bool


Chooser: TypeAlias = Callable[[Target], Callable[..., PyTree]]
Shapes: TypeAlias = tuple[jax.core.ShapedArray, ...]


def call_for_target(choose: Chooser, like: PyTree, *arguments: PyTree) -> PyTree:
    """`choose(target)(*arguments)`, whose result has the shapes and dtypes of `like`.

    The function is traced late, so it must close over no traced value. It has no derivative.
    """
    inputs, input_structure = jax.tree.flatten(arguments)
    outputs, output_structure = jax.tree.flatten(like)

    def choose_flat(target: Target) -> Callable[..., list[jax.Array]]:
        return lambda *arrays: jax.tree.leaves(choose(target)(*jax.tree.unflatten(input_structure, arrays)))

    shapes = tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in outputs)
    return jax.tree.unflatten(output_structure, _call.bind(*inputs, choose=choose_flat, shapes=shapes))


def _run(*arrays: jax.Array, choose: Chooser, shapes: Shapes) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call.bind, choose=choose, shapes=shapes))(*arrays)


def _lower(context: mlir.LoweringRuleContext, *values: Any, choose: Chooser, shapes: Shapes) -> Any:
    module = context.module_context
    target = Target(is_cpu=tuple(module.platforms) == ("cpu",), is_exported=module.lowering_parameters.for_export)
    return mlir.lower_fun(choose(target), multiple_results=True)(context, *values)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, choose: Chooser, shapes: Shapes
) -> tuple[list[jax.Array], list[int]]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
    batched = tuple(jax.core.ShapedArray((size, *shape.shape), shape.dtype) for shape in shapes)
    results = _call.bind(*arrays, choose=lambda target: jax.vmap(choose(target), tuple(axes)), shapes=batched)
    return results, [0] * len(results)


_call = Primitive("call_for_target")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(lambda *_, choose, shapes: shapes)
mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
