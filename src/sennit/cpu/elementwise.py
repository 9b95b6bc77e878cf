"""Elementwise arithmetic and sums of rows on many float32 arrays, as one routine that reads each once, in place.

XLA starts a loop for each result, and so reads an operand again for every result that needs it.
"""

import itertools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from sennit.cpu import ffi
from sennit.devices.processes import count_cores

# Waking another thread costs about as much as this many values do.
_VALUES_PER_THREAD = 1 << 16
_TASKS_PER_THREAD = 4
# Saved values are hardly ever read, so more than these go straight to memory.
_MOST_CACHED_VALUES = 1 << 20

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
_LEAVES = ("array", "row", "scalar", "constant")


class Step(NamedTuple):
    """One value of a loop: one of the `OPERATIONS`, or "row_sum", on earlier values, which are given by their places.

    Or else "array", "row" or "scalar" with the number of one that is passed in; a "row" array has a value for each row.
    Or "constant" with a float and its sign, which tells 0 from −0.
    """

    operation: str
    operands: tuple[int | float, ...]


class Loop(NamedTuple):
    """Arithmetic on arrays of one size.

    Attributes:
        width: The length of a row, or `size` if no step is about rows.
        steps: The values, in order. "array" and "row" count among `inputs`.
        inputs: The numbers of the call's arrays that it reads.
        outputs: For each of the call's results that it writes, the number of that, and the place of its value.
        checked: The places of the values that must be finite.
        saved: For each array whose old value is kept, the number by which `Saved` knows it, and its place.
    """

    size: int
    width: int
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]
    checked: tuple[int, ...]
    saved: tuple[tuple[int, int], ...]


class Saved(NamedTuple):
    """The old values of some arrays, end to end in one buffer. `starts` says where each lies, by its number."""

    values: Array
    starts: dict[int, int]

    def _old(self, number: int, shape: tuple[int, ...]) -> Array:
        return self.values[self.starts[number] : self.starts[number] + math.prod(shape)].reshape(shape)

    def unless(self, is_good: Array, new: Mapping[int, Array]) -> dict[int, Array]:
        """These `new` values of the arrays if `is_good`, which costs no pass over them, or else the old ones."""
        if not new:
            return {}
        lines = [f"define internal void {ffi.TASK} {{", f"%old = {ffi.buffer('inputs', len(new))}"]
        lines += [f"%at = {ffi.buffer('inputs', len(new) + 1)}", "%byte = load i8, ptr %at"]
        lines += ["%good = icmp ne i8 %byte, 0", "br i1 %good, label %end, label %undo", "undo:"]
        for place, (number, array) in enumerate(new.items()):
            lines.append(f"%new{place} = {ffi.buffer('outputs', place)}")
            lines.append(f"%old{place} = getelementptr float, ptr %old, i64 {self.starts[number]}")
            lines.append(
                f"call void @llvm.memcpy.p0.p0.i64(ptr %new{place}, ptr %old{place}, i64 {4 * array.size}, i1 0)"
            )
        routine = ffi.compile_tasks("\n".join([*lines, "br label %end", "end:", "ret void", "}"]), 1, 1)
        if routine is None:
            return {
                number: jax.lax.select(is_good, array, self._old(number, array.shape)) for number, array in new.items()
            }
        types = [jax.ShapeDtypeStruct(array.shape, np.float32) for array in new.values()]
        call = jax.ffi.ffi_call(routine, types, input_output_aliases={place: place for place in range(len(new))})
        return dict(zip(new, call(*new.values(), self.values, is_good)))


def run_loops(
    loops: Sequence[Loop],
    arrays: Sequence[Array],
    scalars: Array,
    shapes: Sequence[tuple[int, ...]],
    reuse: Mapping[int, int],
) -> tuple[list[Array], Saved, Array] | None:
    """The results, which have these `shapes`; what was saved; and an array that is finite if all that is checked is.

    `reuse` says which array's memory may hold which result. None means that there is no room for another routine.
    """
    lanes = ffi.registers(np.dtype(np.float32)).lanes  # type: ignore[union-attr]
    threads, tasks = _shared_out(loops, lanes)
    sizes = {number: math.ceil(loop.size / lanes) * lanes for loop in loops for number, _ in loop.saved}
    *starts, room = itertools.accumulate(sizes.values(), initial=0)
    start_of = dict(zip(sizes, starts))
    bodies = [_function(loop, lanes, bypasses_cache=room > _MOST_CACHED_VALUES) for loop in loops]
    names = {body: f"@loop{number}" for number, body in enumerate(dict.fromkeys(bodies))}

    def calls(number: int, parts: list[tuple[int, int, int]]) -> list[str]:
        lines, total = [f"%t{number}.saved = {ffi.buffer('outputs', len(shapes))}"], "0.0"
        for count, (which, first, last) in enumerate(parts):
            loop, at = loops[which], f"%t{number}.{count}"
            buffers = [("inputs", len(arrays)), *(("inputs", n) for n in loop.inputs)]
            buffers += [("outputs", n) for n, _ in loop.outputs]
            addresses = [ffi.buffer(*each) for each in buffers]
            addresses += [f"getelementptr float, ptr %t{number}.saved, i64 {start_of[n]}" for n, _ in loop.saved]
            lines += [f"{at}.{place} = {address}" for place, address in enumerate(addresses)]
            pointers = ", ".join(f"ptr {at}.{place}" for place in range(len(addresses)))
            lines.append(f"{at} = call float {names[bodies[which]]}(i64 {first}, i64 {last}, {pointers})")
            lines.append(f"{at}.sum = fadd float {total}, {at}")
            total = f"{at}.sum"
        lines.append(f"%t{number}.all = {ffi.buffer('outputs', len(shapes) + 1)}")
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
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (*shapes, (room,), (len(tasks),))]
    *results, saved, sums = jax.ffi.ffi_call(routine, types, input_output_aliases=dict(reuse))(*arrays, scalars)
    return results, Saved(saved, start_of), sums


def _shared_out(loops: Sequence[Loop], lanes: int) -> tuple[int, list[list[tuple[int, int, int]]]]:
    """The number of threads, and each task's parts: a loop, and its first and last place."""
    sizes = [loop.size for loop in loops]
    threads = max(1, min(count_cores(), sum(sizes) // _VALUES_PER_THREAD))
    share = math.ceil(sum(sizes) / (1 if threads == 1 else _TASKS_PER_THREAD * threads))
    tasks: list[list[tuple[int, int, int]]] = [[]]
    room = share
    for which, size in enumerate(sizes):
        first, piece = 0, lanes if loops[which].width == size else loops[which].width
        while first < size:
            if room <= 0:
                tasks.append([])
                room = share
            last = min(size, first + math.ceil(room / piece) * piece)
            tasks[-1].append((which, first, last))
            room, first = room - (last - first), last
    return threads, tasks


def _function(loop: Loop, lanes: int, *, bypasses_cache: bool) -> str:
    """Each row, once for each level of its sums and once to write. It returns 0 if all that is checked is finite."""
    pointers = [f"ptr %in{n}" for n in range(len(loop.inputs))] + [f"ptr %out{n}" for n in range(len(loop.outputs))]
    pointers += [f"ptr %saved{n}" for n in range(len(loop.saved))]
    levels: list[int] = []
    for operation, operands in loop.steps:
        before = [] if operation in _LEAVES else [levels[int(place)] for place in operands]
        levels.append(max(before, default=0) + (operation == "row_sum"))
    passes: list[str] = []
    for level in range(1, max(levels) + 2):
        is_last, name = level > max(levels), f"pass{level}"
        sums = [at for at, step in enumerate(loop.steps) if step.operation == "row_sum" and levels[at] == level]
        bypasses = bypasses_cache and (loop.width % 4 == 0 or loop.width == loop.size)
        passes += _stretch(loop, f"{name}.wide", lanes, "%row.at", sums, writes=is_last, bypasses_cache=bypasses)
        passes += _stretch(loop, f"{name}.narrow", 1, f"%{name}.wide.at", sums, writes=is_last, bypasses_cache=False)
        for total in ["check"] if is_last else sums:
            passes.append(f"%sum.{total} = fadd float %{name}.wide.sum.{total}, %{name}.narrow.sum.{total}")
    return "\n".join([
        f"define internal float @LOOP(i64 %first, i64 %last, {', '.join(['ptr %scalars', *pointers])}) {{",
        "entry:",
        "br label %row.start",
        "row.start:",
        "%row.at = phi i64 [%first, %entry], [%row.end, %row.done]",
        "%before = phi float [0.0, %entry], [%total, %row.done]",
        f"%row = udiv i64 %row.at, {loop.width}",
        f"%row.next = add i64 %row.at, {loop.width}",
        "%row.end = call i64 @llvm.smin.i64(i64 %row.next, i64 %last)",
        *passes,
        "br label %row.done",
        "row.done:",
        "%total = fadd float %before, %sum.check",
        "%is.over = icmp eq i64 %row.end, %last",
        "br i1 %is.over, label %end, label %row.start",
        "end:",
        "ret float %total",
        "}",
    ])  # fmt: skip


def _stretch(
    loop: Loop, name: str, lanes: int, first: str, sums: list[int], *, writes: bool, bypasses_cache: bool
) -> list[str]:
    """As much of a row as fills vectors of `lanes`. It takes the `sums`, or else `writes` and checks."""
    floats, flags, at = f"<{lanes} x float>", f"<{lanes} x i1>", f"%{name}.at"
    start, body = [f"br label %{name}.start", f"{name}.start:"], [f"{name}.body:"]
    temporaries = (f"%{name}.t{number}" for number in itertools.count())

    def emit(lines: list[str], expression: str) -> str:
        lines.append(f"{(result := next(temporaries))} = {expression}")
        return result

    def spread(scalar: str) -> str:
        one = emit(start, f"insertelement <1 x float> poison, float {scalar}, i32 0")
        return emit(start, f"shufflevector <1 x float> {one}, <1 x float> poison, <{lanes} x i32> zeroinitializer")

    def loaded(lines: list[str], kind: str, array: str, index: object) -> str:
        return emit(lines, f"load {kind}, ptr {emit(lines, f'getelementptr float, ptr {array}, i64 {index}')}, align 4")

    summed = {place: int(loop.steps[place].operands[0]) for place in sums}
    wanted = [*loop.checked, *(place for _, place in loop.outputs + loop.saved)] if writes else summed.values()
    values: dict[float, str] = {}
    varying: set[float] = set()
    for place in _needed(loop.steps, wanted):
        operation, operands = loop.steps[place]
        if operation == "array":
            values[place] = loaded(body, floats, f"%in{operands[0]}", at)
            varying.add(place)
        elif operation == "constant":
            values[place] = f"<{', '.join(['float 0x' + struct.pack('>d', math.copysign(*operands)).hex()] * lanes)}>"
        elif operation == "scalar":
            values[place] = spread(loaded(start, "float", "%scalars", operands[0]))
        elif operation == "row":
            values[place] = spread(loaded(start, "float", f"%in{operands[0]}", "%row"))
        elif operation == "row_sum":
            values[place] = spread(f"%sum.{place}")
        elif operation == "div" and operands[0] in varying and operands[1] not in varying:
            # Divisions are what bounds Adam's speed. XLA also takes the inverse of a divisor that does not change.
            inverse = emit(start, f"fdiv {floats} {spread('1.0')}, {values[operands[1]]}")
            values[place] = emit(body, f"fmul {floats} {values[operands[0]]}, {inverse}")
            varying.add(place)
        else:
            varying |= {place} if varying.intersection(operands) else set()
            form = OPERATIONS[operation].replace("F", floats).replace("B", flags).replace("V", f"v{lanes}f32")
            values[place] = emit(body if place in varying else start, form.format(*map(values.get, operands)))

    terms: dict[object, list[str]] = {total: [values[place]] for total, place in summed.items()}
    if writes:
        terms["check"] = [emit(body, f"fsub {floats} {values[place]}, {values[place]}") for place in loop.checked]
        # XLA promises its buffers only this alignment.
        manners = {"out": "align 4", "saved": "align 16, !nontemporal !{i32 1}" if bypasses_cache else "align 4"}
        for kind, stored in {"out": loop.outputs, "saved": loop.saved}.items():
            for number, (_, place) in enumerate(stored):
                address = emit(body, f"getelementptr float, ptr %{kind}{number}, i64 {at}")
                body.append(f"store {floats} {values[place]}, ptr {address}, {manners[kind]}")
    phis, ends = [], []
    for total, vectors in terms.items():
        so_far = latest = f"%{name}.lanes.{total}"
        for vector in vectors:
            latest = emit(body, f"fadd {floats} {latest}, {vector}")
        phis.append(f"{so_far} = phi {floats} [zeroinitializer, %{name}.start], [{latest}, %{name}.body]")
        reduction = f"call reassoc float @llvm.vector.reduce.fadd.v{lanes}f32(float 0.0, {floats} {so_far})"
        ends.append(f"%{name}.sum.{total} = {reduction}")
    return [
        *start,
        f"br label %{name}.test",
        f"{name}.test:",
        f"{at} = phi i64 [{first}, %{name}.start], [%{name}.next, %{name}.body]",
        *phis,
        f"%{name}.next = add i64 {at}, {lanes}",
        f"%{name}.fits = icmp sle i64 %{name}.next, %row.end",
        f"br i1 %{name}.fits, label %{name}.body, label %{name}.end",
        *body,
        f"br label %{name}.test",
        f"{name}.end:",
        *ends,
    ]


def _needed(steps: Sequence[Step], wanted: Iterable[int]) -> list[int]:
    """The places of these values and of what they are computed from, in order. A row's sum is known by then."""
    places = set(wanted)
    for place in reversed(range(len(steps))):
        if place in places and steps[place].operation in OPERATIONS:
            places.update(map(int, steps[place].operands))
    return sorted(places)
