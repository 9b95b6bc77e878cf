"""Cross-correlation and its adjoint, as one JAX primitive whose method is chosen when the device is known.

Its derivatives of every order are the same primitive again, and so is `vmap` of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sennit.layers.trilinear import Correlation, Geometry, Part, by_rearrangement, by_transposition
from sennit.layers.windows import PerAxis


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Images `(n, *lengths, in)` with a kernel `(*size, in / groups, out)`."""
    return _compute(x, kernel, Correlation(x.shape, kernel.shape, geometry, Part.RESPONSES))


def correlate_adjoint(y: Array, kernel: Array, geometry: Geometry, lengths: PerAxis) -> Array:
    """The transpose of `correlate` on images with these lengths."""
    images = (y.shape[0], *lengths, kernel.shape[-2] * geometry.groups)
    return _compute(kernel, y, Correlation(images, kernel.shape, geometry, Part.IMAGES))


def _compute(first: Array, second: Array, task: Correlation) -> Array:
    dtype = jnp.result_type(first, second)
    first, second = jnp.asarray(first, dtype), jnp.asarray(second, dtype)
    if any(map(_has_special_type, (first, second))):
        return by_transposition(first, second, task)
    return _correlation.bind(first, second, task=task, precision=jax.default_matmul_precision.value)


def _has_special_type(array: Array) -> bool:
    """Symbolic lengths, explicit sharding and `shard_map` have rules of their own, which JAX's convolution knows."""
    meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_placed_by_hand = any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    return is_placed_by_hand or any(map(jax.export.is_symbolic_dim, array.shape))


@functools.partial(jax.jit, static_argnames=("task", "precision"))
def _compiled(first: Array, second: Array, *, task: Correlation, precision: str | None) -> Array:
    return _correlation.bind(first, second, task=task, precision=precision)


def _run(first: Array, second: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _compiled(first, second, **params)


def _type_of_result(first: Any, second: Any, *, task: Correlation, precision: str | None) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(task.shape(task.wanted), first.dtype)


def _lower(context: mlir.LoweringRuleContext, *values: Any, task: Correlation, precision: str | None) -> Any:
    module = context.module_context
    method = by_transposition
    if tuple(module.platforms) == ("cpu",):
        method = by_rearrangement
        # XLA cannot split our own code between devices, and `jax.export` cannot keep it.
        if getattr(module.axis_context, "num_devices", None) == 1 and not module.lowering_parameters.for_export:
            from sennit.layers.native import correlating  # LLVM takes a while to load.

            if correlating.suits(task, context.avals_in[0].dtype):  # type: ignore[attr-defined]
                method = correlating.by_machine_code

    def compute(first: Array, second: Array) -> Array:
        if 0 in first.shape + second.shape:
            return jnp.zeros(task.shape(task.wanted), first.dtype)
        with jax.default_matmul_precision(precision):
            return method(first, second, task)

    return mlir.lower_fun(compute, multiple_results=False)(context, *values)


def _transpose(cotangent: Any, *operands: Any, task: Correlation, precision: str | None) -> list[Array | None]:
    arrays = dict(zip(task.given, operands)) | {task.wanted: ad.instantiate_zeros(cotangent)}

    def gradient(part: Part) -> Array:
        turned = task._replace(wanted=part)
        return _correlation.bind(*(arrays[given] for given in turned.given), task=turned, precision=precision)

    return [gradient(part) if ad.is_undefined_primal(arrays[part]) else None for part in task.given]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, task: Correlation, precision: str | None
) -> tuple[Array, int]:
    """With one kernel for all, the mapped axis joins the batch. Otherwise each entry is a group of channels."""
    count = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    is_kernel_shared = dict(zip(task.given, axes)).get(Part.KERNEL, 0) is None
    if jax.export.is_symbolic_dim(count):
        return jax.vmap(functools.partial(by_transposition, task=task), tuple(axes))(*operands), 0

    def place_of(part: Part) -> int:
        return 0 if is_kernel_shared else len(task.shape(part)) - 1

    def joined_shape(part: Part) -> tuple[int, ...]:
        shape = list(task.shape(part))
        if not (is_kernel_shared and part is Part.KERNEL):
            shape[place_of(part)] *= count
        return tuple(shape)

    def joined(operand: Array, axis: int | None, part: Part) -> Array:
        if is_kernel_shared and part is Part.KERNEL:
            return operand
        if axis is None:
            operand, axis = jnp.broadcast_to(operand, (count, *operand.shape)), 0
        return jnp.moveaxis(operand, axis, place_of(part)).reshape(joined_shape(part))

    groups = task.geometry.groups * (1 if is_kernel_shared else count)
    geometry = task.geometry._replace(groups=groups)
    whole = Correlation(joined_shape(Part.IMAGES), joined_shape(Part.KERNEL), geometry, task.wanted)
    result = _correlation.bind(*map(joined, operands, axes, task.given), task=whole, precision=precision)
    shape, place = task.shape(task.wanted), place_of(task.wanted)
    return result.reshape(*shape[:place], count, *shape[place:]), place


_correlation = Primitive("correlation")
_correlation.def_impl(_run)
_correlation.def_abstract_eval(_type_of_result)
mlir.register_lowering(_correlation, _lower)
ad.defjvp(
    _correlation,
    lambda tangent, _, second, **params: _correlation.bind(tangent, second, **params),
    lambda tangent, first, _, **params: _correlation.bind(first, tangent, **params),
)
ad.primitive_transposes[_correlation] = _transpose
batching.primitive_batchers[_correlation] = _batch
