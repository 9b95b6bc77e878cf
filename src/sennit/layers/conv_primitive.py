"""Cross-correlation and its adjoint, as one JAX primitive whose method is chosen when the device is known.

Its derivatives of every order are the same primitive again, and so is `vmap` of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sennit.cpu.bridge import Operation, runs_llvm
from sennit.cpu.primitives import Rules, Target
from sennit.layers import conv_cpu
from sennit.layers.conv_xla import Correlation, Geometry, Part, by_rearrangement, by_transposition
from sennit.layers.windows import PerAxis


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Images `(n, *lengths, in)` with a kernel `(*size, in / groups, out)`."""
    return _compute(x, kernel, Correlation(x.shape, kernel.shape, geometry, Part.RESPONSES))


def correlate_adjoint(y: Array, kernel: Array, geometry: Geometry, lengths: PerAxis) -> Array:
    """The transpose of `correlate` on images with these lengths."""
    images = (y.shape[0], *lengths, kernel.shape[-2] * geometry.groups)
    return _compute(kernel, y, Correlation(images, kernel.shape, geometry, Part.IMAGES))


def _compute(first: Array, second: Array, task: Correlation) -> Array:
    if not (isinstance(first, Array) and isinstance(second, Array) and first.dtype == second.dtype):
        dtype = jnp.result_type(first, second)
        first, second = jnp.asarray(first, dtype), jnp.asarray(second, dtype)
    if any(map(_has_special_type, (first, second))):
        return by_transposition(first, second, task)
    return _correlation(first, second, task=task, precision=jax.default_matmul_precision.value)


def _has_special_type(array: Array) -> bool:
    """Symbolic lengths, explicit sharding and `shard_map` have rules of their own, which JAX's convolution knows."""
    meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_placed_by_hand = any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    return is_placed_by_hand or any(map(jax.export.is_symbolic_dim, array.shape))


def _in_plain_jax(first: Array, second: Array, *, task: Correlation, precision: str | None) -> Array:
    if task.wanted is Part.RESPONSES:
        return by_transposition(first, second, task)
    methods = {"cpu": by_rearrangement, "default": by_transposition}
    branches = {name: functools.partial(method, task=task) for name, method in methods.items()}
    return jax.lax.platform_dependent(first, second, **branches)


def _result(first: Any, second: Any, *, task: Correlation, precision: str | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(task.shape(task.wanted), first.dtype)


def _lower(target: Target, first: Array, second: Array, *, task: Correlation, precision: str | None) -> Array:
    if 0 in first.shape + second.shape:
        return jnp.zeros(task.shape(task.wanted), first.dtype)
    if runs_llvm(target) and conv_cpu.suits(task, first.dtype):
        return conv_cpu.by_machine_code(first, second, task)
    with jax.default_matmul_precision(precision):
        return (by_rearrangement if target.is_cpu else by_transposition)(first, second, task)


def _transpose(unknown: int, cotangent: Array, *operands: Any, task: Correlation, precision: str | None) -> Array:
    arrays = dict(zip(task.given, operands)) | {task.wanted: cotangent}
    turned = task._replace(wanted=task.given[unknown])
    return _correlation(*(arrays[part] for part in turned.given), task=turned, precision=precision)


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
    result = _correlation(*map(joined, operands, axes, task.given), task=whole, precision=precision)
    shape, place = task.shape(task.wanted), place_of(task.wanted)
    return result.reshape(*shape[:place], count, *shape[place:]), place


_correlation = Operation(
    _in_plain_jax, Rules("convolution", _result, _lower, _batch, _transpose, stands_for="conv_general_dilated")
)
