"""Vectors of eight floats for Numba, which by itself does not vectorise loops as short as a filter's row."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from sennit.cpu.compiling import inner_kernel

LANES = 8

# Numba's annotations count the typing context among an intrinsic's arguments. Its types and LLVM's values have none.
intrinsic: Any = numba.extending.intrinsic


class Vector(types.Type):
    """Numba's type for `LANES` floats in one register."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(element, context.get_value_type(Vector(array_type.dtype)).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Eight values from a flat position of a contiguous array. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=4)

    return Vector(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The inverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.intp, Vector(array.dtype)), emit


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """Eight copies of `value`, in the dtype of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = context.get_value_type(signature.return_type)(ir.Undefined)
        first = builder.insert_element(empty, args[1], cgutils.int32_t(0))
        return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, LANES)([0] * LANES))

    return Vector(like.dtype)(like, like.dtype), emit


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


@inner_kernel
def trial_kernel(values: Any) -> Any:
    """Uses every intrinsic. For 0 to 7 it gives 219: the sum of x² + 2x, and the 23 zeros that end the bits of 1."""
    x = load(values, 0)
    store(values, 0, fma(x, splat(values, 2), multiply(x, x)))
    return total(load(values, 0)) + trailing_zeros(float_bits(values[1] / values[1]))
