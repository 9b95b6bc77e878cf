"""Elementwise arithmetic on many float32 arrays, as one routine that passes over each of them once, in place.

XLA starts a loop for each result, and so reads an operand again for every result that needs it.
"""

import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from sennit.cpu import ffi
from sennit.devices.processes import count_cores

# Waking another thread costs about as much as this many values do.
_VALUES_PER_THREAD = 1 << 16
_TASKS_PER_THREAD = 4

_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
# Each operation in LLVM. F and B are vectors of floats and of flags, and V is F as a function's name spells it.
OPERATIONS = {
    **{name: f"f{name} F {{0}}, {{1}}" for name in ("add", "sub", "mul", "div")},
    **{name: f"fcmp {kind} F {{0}}, {{1}}" for name, kind in _COMPARISONS.items()},
    **{name: f"{name} B {{0}}, {{1}}" for name in ("and", "or")},
    "neg": "fneg F {0}",
    "abs": "call F @llvm.fabs.V(F {0})",
    "sqrt": "call F @llvm.sqrt.V(F {0})",
    "max": "call F @llvm.maximum.V(F {0}, F {1})",
    "min": "call F @llvm.minimum.V(F {0}, F {1})",
    "select_n": "select B {0}, F {2}, F {1}",
}


class Step(NamedTuple):
    """One value of a loop: one of the `OPERATIONS` on earlier values, which are given by their places.

    Or else "array" or "scalar" with the number of one that is passed in, or "constant" with a float.
    """

    operation: str
    operands: tuple[int | float, ...]


class Loop(NamedTuple):
    """Arithmetic on arrays of one size.

    Attributes:
        steps: The values, in order. "array" counts among `inputs`.
        inputs: The numbers of the call's arrays that it reads.
        outputs: For each of the call's results that it writes, the number of that, and the place of its value.
        checked: The places of the values that must be finite.
    """

    size: int
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]
    checked: tuple[int, ...]


def run_loops(
    loops: Sequence[Loop],
    arrays: Sequence[Array],
    scalars: Array,
    shapes: Sequence[tuple[int, ...]],
    reuse: Mapping[int, int],
) -> tuple[list[Array], Array] | None:
    """The results, which have these `shapes`, and whether all that is checked is finite. None if there is no room.

    `reuse` says which array's memory may hold which result.
    """
    lanes = ffi.registers(np.dtype(np.float32)).lanes  # type: ignore[union-attr]
    threads, tasks = _shared_out([loop.size for loop in loops], lanes)
    bodies = [_function(loop, lanes) for loop in loops]
    names = {body: f"@loop{number}" for number, body in enumerate(dict.fromkeys(bodies))}

    def calls(number: int, parts: list[tuple[int, int, int]]) -> list[str]:
        lines, total = [], "0.0"
        for count, (which, first, last) in enumerate(parts):
            loop, at = loops[which], f"%t{number}.{count}"
            buffers = [("inputs", len(arrays)), *(("inputs", n) for n in loop.inputs)]
            buffers += [("outputs", n) for n, _ in loop.outputs]
            lines += [f"{at}.{place} = {ffi.buffer(*each)}" for place, each in enumerate(buffers)]
            pointers = ", ".join(f"ptr {at}.{place}" for place in range(len(buffers)))
            lines.append(f"{at} = call float {names[bodies[which]]}(i64 {first}, i64 {last}, {pointers})")
            lines.append(f"{at}.sum = fadd float {total}, {at}")
            total = f"{at}.sum"
        lines.append(f"%t{number}.all = {ffi.buffer('outputs', len(shapes))}")
        lines.append(f"%t{number}.own = getelementptr float, ptr %t{number}.all, i64 {number}")
        return [*lines, f"store float {total}, ptr %t{number}.own"]

    cases = " ".join(f"i64 {number}, label %task{number}" for number in range(len(tasks)))
    lines = [f"define internal void {ffi.TASK} {{", f"switch i64 %number, label %task0 [{cases}]"]
    for number, parts in enumerate(tasks):
        lines += [f"task{number}:", *calls(number, parts), "ret void"]
    functions = [body.replace("@LOOP", name) for body, name in names.items()]
    routine = ffi.compile_tasks("\n".join([*functions, *lines, "}"]), len(tasks), threads)
    if routine is None:
        return None
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (*shapes, (len(tasks),))]
    *results, sums = jax.ffi.ffi_call(routine, types, input_output_aliases=dict(reuse))(*arrays, scalars)
    return results, (sums == 0).all()


def unless(is_good: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """Float32 `new` if `is_good`, which costs no pass over it, or else `old`."""
    lines = [
        f"define internal void {ffi.TASK} {{",
        f"%at = {ffi.buffer('inputs', 2 * len(new))}",
        "%byte = load i8, ptr %at",
    ]
    lines += ["%good = icmp ne i8 %byte, 0", "br i1 %good, label %end, label %undo", "undo:"]
    for number, array in enumerate(new):
        lines.append(f"%new{number} = {ffi.buffer('outputs', number)}")
        lines.append(f"%old{number} = {ffi.buffer('inputs', len(new) + number)}")
        lines.append(
            f"call void @llvm.memmove.p0.p0.i64(ptr %new{number}, ptr %old{number}, i64 {4 * array.size}, i1 0)"
        )
    routine = ffi.compile_tasks("\n".join([*lines, "br label %end", "end:", "ret void", "}"]), 1, 1) if new else None
    if routine is None:
        return [jax.lax.select(is_good, *pair) for pair in zip(new, old)]
    types = [jax.ShapeDtypeStruct(array.shape, np.float32) for array in new]
    call = jax.ffi.ffi_call(routine, types, input_output_aliases={number: number for number in range(len(new))})
    return list(call(*new, *old, is_good))


def _shared_out(sizes: Sequence[int], lanes: int) -> tuple[int, list[list[tuple[int, int, int]]]]:
    """The number of threads, and each task's parts: a loop, and its first and last place."""
    threads = max(1, min(count_cores(), sum(sizes) // _VALUES_PER_THREAD))
    share = math.ceil(sum(sizes) / (1 if threads == 1 else _TASKS_PER_THREAD * threads))
    tasks: list[list[tuple[int, int, int]]] = [[]]
    room = share
    for which, size in enumerate(sizes):
        first = 0
        while first < size:
            if room <= 0:
                tasks.append([])
                room = share
            last = min(size, first + math.ceil(room / lanes) * lanes)
            tasks[-1].append((which, first, last))
            room, first = room - (last - first), last
    return threads, tasks


def _function(loop: Loop, lanes: int) -> str:
    """Whole vectors, and then one value at a time. It returns 0 if all that it checks is finite, or else NaN."""
    pointers = [f"ptr %in{n}" for n in range(len(loop.inputs))] + [f"ptr %out{n}" for n in range(len(loop.outputs))]
    lines = [f"define internal float @LOOP(i64 %first, i64 %last, ptr %scalars, {', '.join(pointers)}) {{"]
    lines += ["br label %wide.start", *_stretch(loop, "wide", lanes, "%first"), "br label %narrow.start"]
    lines += [*_stretch(loop, "narrow", 1, "%wide.at"), "%total = fadd float %wide.total, %narrow.total"]
    return "\n".join([*lines, "ret float %total", "}"])


def _stretch(loop: Loop, name: str, lanes: int, first: str) -> list[str]:
    floats, flags, at = f"<{lanes} x float>", f"<{lanes} x i1>", f"%{name}.at"
    start, body = [f"{name}.start:"], [f"{name}.body:"]
    temporaries = (f"%{name}.t{number}" for number in itertools.count())

    def emit(lines: list[str], expression: str) -> str:
        lines.append(f"{(result := next(temporaries))} = {expression}")
        return result

    values: list[str] = []
    for operation, operands in loop.steps:
        if operation == "array":
            address = emit(body, f"getelementptr float, ptr %in{operands[0]}, i64 {at}")
            values.append(emit(body, f"load {floats}, ptr {address}, align 4"))
        elif operation == "constant":
            values.append(f"<{', '.join(['float 0x' + struct.pack('>d', operands[0]).hex()] * lanes)}>")
        elif operation == "scalar":
            address = emit(start, f"getelementptr float, ptr %scalars, i64 {operands[0]}")
            one = emit(start, f"load <1 x float>, ptr {address}, align 4")
            values.append(
                emit(start, f"shufflevector <1 x float> {one}, <1 x float> poison, <{lanes} x i32> zeroinitializer")
            )
        else:
            form = OPERATIONS[operation].replace("F", floats).replace("B", flags).replace("V", f"v{lanes}f32")
            values.append(emit(body, form.format(*(values[int(place)] for place in operands))))
    for number, (_, place) in enumerate(loop.outputs):
        address = emit(body, f"getelementptr float, ptr %out{number}, i64 {at}")
        body.append(f"store {floats} {values[place]}, ptr {address}, align 4")
    check = f"%{name}.check"
    for place in loop.checked:
        check = emit(body, f"fadd {floats} {check}, {emit(body, f'fsub {floats} {values[place]}, {values[place]}')}")
    return [
        *start,
        f"br label %{name}.test",
        f"{name}.test:",
        f"{at} = phi i64 [{first}, %{name}.start], [%{name}.next, %{name}.body]",
        f"%{name}.check = phi {floats} [zeroinitializer, %{name}.start], [{check}, %{name}.body]",
        f"%{name}.next = add i64 {at}, {lanes}",
        f"%{name}.fits = icmp sle i64 %{name}.next, %last",
        f"br i1 %{name}.fits, label %{name}.body, label %{name}.end",
        *body,
        f"br label %{name}.test",
        f"{name}.end:",
        f"%{name}.total = call reassoc float @llvm.vector.reduce.fadd.v{lanes}f32(float 0.0, {floats} %{name}.check)",
    ]
