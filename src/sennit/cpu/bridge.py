"""The one way from a JAX program to native code of ours.

An `Operation` is a function in plain JAX, and a rule for computing it when the program is compiled, which is when its
device is known. The rule asks `runs_numba` or `runs_llvm`, and then uses `call_numpy` or `ffi.call_routine`.
`jax.lax.platform_dependent` would trace every alternative, and cannot tell that a program is being exported.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from sennit.core.types import PyTree
from sennit.cpu import ffi
from sennit.cpu.primitives import Rules, Target, new_primitive, primitives_work
from sennit.cpu.switch import assumption, is_switched_off, require

# Without a primitive, a function is traced before its target is known.
_UNKNOWN_TARGET = Target(is_cpu=False, is_one_device=False, is_exported=False)


class Operation:
    """`plain(*arrays, **options)`, computed by `rules` unless the switch is off or JAX differs."""

    def __init__(self, plain: Callable[..., Any], rules: Rules) -> None:
        self._plain = plain
        self._rules = rules

    def __call__(self, *arrays: Array, **options: Any) -> Any:
        if is_switched_off() or not primitives_work():
            return self._plain(*arrays, **options)
        return self._primitive.bind(*arrays, **options)

    @functools.cached_property
    def _primitive(self) -> Any:
        return new_primitive(self._rules)


def kernel_operation(name: str, plain: Callable[..., Any], fill: Callable[..., None], **rules: Any) -> Operation:
    """An operation that is `fill(result, *arrays)` in float32 on one CPU, and `plain` elsewhere and under `vmap`.

    `rules` are the optional fields of `Rules`.
    """

    def result(*types: Any, **options: Any) -> PyTree:
        shapes = (jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in types)
        return jax.eval_shape(functools.partial(plain, **options), *shapes)

    def lower(target: Target, *arrays: Array, **options: Any) -> PyTree:
        if arrays[0].dtype == np.float32 and target.is_one_device and runs_numba(target) and arrays[0].size > 0:
            return call_numpy(fill, result(*arrays, **options), *arrays)
        return plain(*arrays, **options)

    def batch(arrays: Sequence[Array], axes: Sequence[int | None], **options: Any) -> tuple[PyTree, PyTree]:
        results = jax.vmap(functools.partial(plain, **options), tuple(axes))(*arrays)
        return results, jax.tree.map(lambda _: 0, results)

    return Operation(plain, Rules(name, result, lower, batch, **rules))


def runs_numba(target: Target) -> bool:
    """Whether a program may call a Numba kernel by `call_numpy`."""
    return _may_be_native(target) and numba_works() and _callbacks_work()


def runs_llvm(target: Target) -> bool:
    """Whether a program may use `ffi.call_routine`. XLA cannot split such a call between devices."""
    return _may_be_native(target) and target.is_one_device and ffi.is_available()


def may_call_host() -> bool:
    """Whether a program for another device may send its arrays to a Numba kernel."""
    return not is_switched_off() and primitives_work() and numba_works()


def _may_be_native(target: Target) -> bool:
    return target.is_cpu and not target.is_exported and not is_switched_off()


def call_numpy(fill: Callable[..., None], like: PyTree, *arguments: PyTree) -> PyTree:
    """Run `fill(results, *arguments)` on XLA's own buffers, as NumPy arrays. `like` has the results' shapes and dtypes.

    `jax.pure_callback` has XLA's threads copy its arguments, and waits for ever if they are all in callbacks.
    """
    from jax.experimental.buffer_callback import buffer_callback

    arrays, structure = jax.tree.flatten(arguments)

    def on_buffers(_: object, results: PyTree, *buffers: Any) -> None:
        fill(jax.tree.map(np.asarray, results), *jax.tree.unflatten(structure, map(np.asarray, buffers)))

    return buffer_callback(on_buffers, like, vmap_method="sequential")(*arrays)


def call_for_target(function: Callable[..., PyTree], like: PyTree, *arguments: PyTree) -> PyTree:
    """`function(target, *arguments)` on trees of arrays, whose result has the shapes and dtypes of `like`.

    The function is traced late, so it must close over no traced value. It has no derivative.
    """
    if not primitives_work():
        return function(_UNKNOWN_TARGET, *arguments)
    inputs, input_structure = jax.tree.flatten(arguments)
    outputs, output_structure = jax.tree.flatten(like)

    def on_leaves(target: Target, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(function(target, *jax.tree.unflatten(input_structure, arrays)))

    shapes = tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs)
    return jax.tree.unflatten(output_structure, _late_call().bind(*inputs, function=on_leaves, shapes=shapes))


@functools.cache
def _late_call() -> Any:
    def batch(arrays: Sequence[Array], axes: Sequence[int | None], *, function: Any, shapes: Any) -> tuple[Any, Any]:
        def mapped(target: Target, *arrays: Array) -> list[Array]:
            return jax.vmap(functools.partial(function, target), tuple(axes))(*arrays)

        size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
        shapes = tuple(jax.ShapeDtypeStruct((size, *shape.shape), shape.dtype) for shape in shapes)
        return _late_call().bind(*arrays, function=mapped, shapes=shapes), [0] * len(shapes)

    rules = Rules(
        "call_for_target",
        result=lambda *_, function, shapes: list(shapes),
        lower=lambda target, *arrays, function, shapes: function(target, *arrays),
        batch=batch,
        has_many_results=True,
    )
    return new_primitive(rules)


@assumption("Numba")
def numba_works() -> None:
    """Whether Numba compiles the kernels' options and vector instructions, which rest on its internals."""
    from sennit.cpu.simd import LANES, trial_kernel

    values = np.arange(LANES, dtype=np.float32)
    require(trial_kernel(values) == 219, "a trial kernel gave a wrong result")


@assumption("JAX's buffer_callback")
def _callbacks_work() -> None:
    values = jax.device_put(np.array([1, 2], np.float32), jax.local_devices(backend="cpu")[0])
    like = jax.ShapeDtypeStruct((2,), np.float32)
    negated = jax.jit(functools.partial(call_numpy, lambda out, x: np.copyto(out, -x), like))(values)
    require(negated.tolist() == [-1, -2], "a trial call gave a wrong result")
