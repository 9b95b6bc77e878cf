"""One tile of a matrix product, held in vector registers. Numba cannot be talked into this, so it is written for LLVM.

A tile is `UNITS` filters by `ROWS` rows. The rows lie along the vectors, so the filters need no transposing.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types

from sennit.cpu.simd import copies, intrinsic

_CHOSEN = getattr(config, "CPU_FEATURES", None)  # By NUMBA_CPU_FEATURES.
_FEATURES = (codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
_HAS_WIDE_REGISTERS = "+avx512bw" in _FEATURES
_LANES = 16 if _HAS_WIDE_REGISTERS else 8
# As many sums as leave a few registers free: AVX-512 has 32, and AVX2 has 16.
UNITS = 12 if _HAS_WIDE_REGISTERS else 6
ROWS = 2 * _LANES
MULTIPLIES_PAIRS = "+avx2" in _FEATURES
"""Whether one instruction multiplies pairs of 16-bit numbers, and so does the work of two on floats."""

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)


@intrinsic
def multiply_tile(_: Any, panel: Any, filters: Any, bias: Any, keys: Any, ahead: Any, stride: Any) -> Any:
    """Set `keys` to integers that sort as `filters @ panel + bias` does, with NaN as the largest.

    Args:
        panel: The rows, transposed: `(width, ROWS)`.
        filters: `(UNITS, at least width)`.
        bias: `(UNITS,)`.
        keys: `(UNITS, ROWS)`.
        ahead: An address from which to fetch memory into the cache meanwhile.
        stride: How many bytes of that to cover for each column.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        arrays = [context.make_array(kind)(context, builder, value) for kind, value in zip(signature.args[:4], args)]
        panel, filters, bias, keys = (array.data for array in arrays)
        width, pitch = builder.extract_value(arrays[0].shape, 0), builder.extract_value(arrays[1].shape, 1)
        index = width.type
        multiply_add = _declare(builder, f"llvm.fmuladd.v{_LANES}f32", _VECTOR, [_VECTOR] * 3)

        starts = [builder.gep(filters, [builder.mul(pitch, index(unit))]) for unit in range(UNITS)]
        sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(2)] for _ in range(UNITS)]
        with cgutils.for_range(builder, width) as loop:
            _prefetch(builder, builder.add(args[4], builder.mul(loop.index, args[5])))
            halves = [builder.load(half, align=4) for half in _halves(builder, panel, loop.index)]
            for start, pair in zip(starts, sums):
                weight = _splat(builder, builder.load(builder.gep(start, [loop.index])))
                for half, total in zip(halves, pair):
                    builder.store(builder.call(multiply_add, [half, weight, builder.load(total)]), total)

        for unit, pair in enumerate(sums):
            offset = _splat(builder, builder.load(builder.gep(bias, [index(unit)])))
            for total, half in zip(pair, _halves(builder, keys, index(unit))):
                builder.store(_sortable(builder, builder.fadd(builder.load(total), offset)), half, align=4)
        return context.get_dummy_value()

    return types.void(panel, filters, bias, keys, types.intp, types.intp), emit


@intrinsic
def bound_tile(_: Any, panel: Any, of_rows: Any, filters: Any, of_units: Any, keys: Any) -> Any:
    """`multiply_tile` in 16-bit whole numbers, which gives the keys of upper bounds on the scores.

    Args:
        panel: The rows, transposed: `(words, ROWS)`, each word holding two numbers.
        of_rows: `(3, ROWS)`: each row's step, the length of its rounding error, and its own length.
        filters: `(UNITS, at least words)`, packed likewise. The next `UNITS` are fetched into the cache meanwhile.
        of_units: `(UNITS, 4)`: those three, and the bias.
        keys: `(UNITS, ROWS)`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        arrays = [context.make_array(kind)(context, builder, value) for kind, value in zip(signature.args, args)]
        panel, of_rows, filters, of_units, keys = (array.data for array in arrays)
        words, pitch = builder.extract_value(arrays[0].shape, 0), builder.extract_value(arrays[2].shape, 1)
        index = words.type

        def of_unit(unit: int, column: int) -> ir.Value:
            return builder.load(builder.gep(of_units, [index(4 * unit + column)]))

        starts = [builder.gep(filters, [builder.mul(pitch, index(unit))]) for unit in range(UNITS)]
        zeros = ir.VectorType(_INT, _LANES)(None)
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(2)] for _ in range(UNITS)]
        ahead = builder.ptrtoint(builder.gep(filters, [builder.mul(pitch, index(UNITS))]), index)
        with cgutils.for_range(builder, words) as loop:
            _prefetch(builder, builder.add(ahead, builder.mul(loop.index, index(4 * UNITS))))
            halves = [builder.load(half, align=4) for half in _halves(builder, panel, loop.index)]
            for start, pair in zip(starts, sums):
                weight = _splat(builder, builder.load(builder.gep(start, [loop.index])))
                for half, total in zip(halves, pair):
                    builder.store(_add_products(builder, builder.load(total), half, weight), total)

        multiply_add = _declare(builder, f"llvm.fmuladd.v{_LANES}f32", _VECTOR, [_VECTOR] * 3)
        for unit, pair in enumerate(sums):
            step, error, length, bias = (_splat(builder, of_unit(unit, column)) for column in range(4))
            for side, (total, half) in enumerate(zip(pair, _halves(builder, keys, index(unit)))):
                row = [builder.load(_halves(builder, of_rows, index(kind))[side], align=4) for kind in range(3)]
                slack = builder.call(multiply_add, [row[1], length, builder.fmul(row[2], error)])
                rounded = builder.sitofp(builder.load(total), _VECTOR)
                bound = builder.call(multiply_add, [rounded, builder.fmul(row[0], step), slack])
                builder.store(_sortable(builder, builder.fadd(bound, bias)), half, align=4)
        return context.get_dummy_value()

    return types.void(panel, of_rows, filters, of_units, keys), emit


def _add_products(builder: ir.IRBuilder, total: ir.Value, rows: ir.Value, weights: ir.Value) -> ir.Value:
    """Add to each lane the products of its two numbers. With VNNI, LLVM makes one instruction of this."""
    name = "llvm.x86.avx512.pmaddw.d.512" if _HAS_WIDE_REGISTERS else "llvm.x86.avx2.pmadd.wd"
    pairs = ir.VectorType(ir.IntType(16), 2 * _LANES)
    operands = [builder.bitcast(operand, pairs) for operand in (rows, weights)]
    return builder.add(total, builder.call(_declare(builder, name, total.type, [pairs, pairs]), operands))


@intrinsic
def fetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Ask for one row of a float32 matrix to be read into the cache."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        width = builder.extract_value(array.shape, 1)
        start = builder.ptrtoint(builder.gep(array.data, [builder.mul(width, args[1])]), width.type)
        with cgutils.for_range(builder, builder.lshr(width, width.type(4))) as loop:
            _prefetch(builder, builder.add(start, builder.shl(loop.index, width.type(6))))
        return context.get_dummy_value()

    return types.void(matrix, types.intp), emit


@intrinsic
def marks_above(_: Any, keys: Any, unit: Any, bounds: Any) -> Any:
    """A bit for each of the `ROWS` entries of `keys[unit]`, which is set if that is above its bound."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        keys, bounds = (context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 2))
        index = args[1].type
        marks = index(0)
        for at, *pair in zip((0, _LANES), _halves(builder, keys, args[1]), _halves(builder, bounds, index(0))):
            is_above = builder.icmp_signed(">", *(builder.load(half, align=4) for half in pair))
            bits = builder.zext(builder.bitcast(is_above, ir.IntType(_LANES)), index)
            marks = builder.or_(marks, builder.shl(bits, index(at)))
        return marks

    return types.intp(keys, types.intp, bounds), emit


def _halves(builder: ir.IRBuilder, data: ir.Value, row: ir.Value) -> list[ir.Value]:
    """Pointers to the two vectors of one row of an array `(..., ROWS)`."""
    kind = ir.VectorType(data.type.pointee, _LANES).as_pointer()
    start = builder.gep(data, [builder.mul(row, row.type(ROWS))])
    return [builder.bitcast(builder.gep(start, [row.type(at)]), kind) for at in (0, _LANES)]


def _sortable(builder: ir.IRBuilder, scores: ir.Value) -> ir.Value:
    """The floats' bits, with all but the sign inverted in the negative ones."""
    integers = ir.VectorType(_INT, _LANES)
    bits, largest = builder.bitcast(scores, integers), integers([0x7FFFFFFF] * _LANES)
    keys = builder.xor(bits, builder.and_(builder.ashr(bits, integers([31] * _LANES)), largest))
    return builder.select(builder.fcmp_unordered("uno", scores, scores), largest, keys)


def _declare(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Type]) -> ir.Function:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)


def _splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return copies(builder, value, _LANES)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Ask for data to be read into the second-level cache. Any address is safe."""
    fetch = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    builder.call(fetch, [builder.inttoptr(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])
