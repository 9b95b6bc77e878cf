"""Vectors of floats for Numba, which by itself does not vectorise loops as short as a filter's row."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from sennit.cpu.compiling import inlined_kernel, inner_kernel, kernel

LANES = 8
# A block fills two of AVX-512's registers, or four of AVX2's.
BLOCK = 32

# Numba's annotations count the typing context among an intrinsic's arguments. Its types and LLVM's values have none.
intrinsic: Any = numba.extending.intrinsic


class Vector(types.Type):
    """Numba's type for floats in registers."""

    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _address(context: Any, builder: Any, vector: Vector, array_type: Any, array: Any, index: Any) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(element, context.get_value_type(vector).as_pointer())


def _loading(array: Any, lanes: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature.return_type, array, *args), align=4)

    return Vector(array.dtype, lanes)(array, types.intp), emit


def copies(builder: Any, value: Any, lanes: int) -> Any:
    """For an intrinsic: a vector with one of LLVM's values in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, lanes)(None))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`LANES` values from a flat position of a contiguous array. Bounds are not checked."""
    return _loading(array, LANES)


@intrinsic
def load_block(_: Any, array: Any, index: Any) -> Any:
    """`load` for `BLOCK` values."""
    return _loading(array, BLOCK)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The inverse of `load` or `load_block`."""
    kind = Vector(array.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, kind, array, *args[:2]), align=4)

    return types.void(array, types.intp, kind), emit


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """`LANES` copies of `value`, in the dtype of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return copies(builder, args[1], LANES)

    return Vector(like.dtype)(like, like.dtype), emit


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor × vector, for one number as the factor."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(copies(builder, args[1], total.lanes), args[2], flags=["contract"])
        return builder.fadd(product, args[0], flags=["contract"])

    return total(total, total.dtype, total), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["contract"]), args[2], flags=["contract"])

    return a(a, b, c), emit


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> Any:
    """a × b."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(*args)

    return a(a, b), emit


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The greater in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[1], args[0]), args[1], args[0])

    return a(a, b), emit


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The lesser in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[1], args[0]), args[1], args[0])

    return a(a, b), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for distance in (4, 2, 1):
            partners = ir.VectorType(cgutils.int32_t, LANES)([lane ^ distance for lane in range(LANES)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.dtype(vector), emit


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    """The bits of a float32. Positive floats sort as these integers do."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], cgutils.int32_t)

    return types.int32(types.float32), emit


@intrinsic
def trailing_zeros(_: Any, value: Any) -> Any:
    """The place of an integer's lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.intp(types.intp), emit


@kernel
def aligned_zeros(count: int, dtype: Any) -> np.ndarray:
    """Zeros that start on a line of the cache."""
    memory = np.zeros(count + 16, dtype)
    start = -np.intp(memory.ctypes.data) % 64 // memory.itemsize
    return memory[start : start + count]


@inlined_kernel
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Into the start of `target`. Numba's assignment to a slice does not vectorise."""
    for index in range(len(source)):
        target[index] = source[index]


@inner_kernel
def trial_kernel(values: Any) -> Any:
    """Uses each kind of intrinsic. For 0 to 7 it gives 219: the sum of x² + 2x, and the 23 zeros that end 1.0."""
    x = load(values, 0)
    store(values, 0, fma(x, splat(values, 2), multiply(x, x)))
    return total(load(values, 0)) + trailing_zeros(float_bits(values[1] / values[1]))
