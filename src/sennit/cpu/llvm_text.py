"""Writing the text of one LLVM function: its values, loops and vector operations."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

Value = str
"""A name such as `%v7`, or a constant."""

Body = Callable[[Value, list[Value]], Sequence[Value] | None]
"""Writes one turn of a loop. It takes the index and the carried vectors, and returns the vectors for the next turn."""


class Code:
    """The body of a function that works on arrays of one dtype, with vectors of one length."""

    def __init__(self, dtype: np.dtype, lanes: int = 1) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self._bytes = dtype.itemsize
        self._scalar = {4: "float", 8: "double"}[dtype.itemsize]
        self._vector = f"<{lanes} x {self._scalar}>"
        self._suffix = f"v{lanes}f{8 * dtype.itemsize}"
        self._numbers = itertools.count()
        self._block = "entry"

    def value(self, expression: str) -> Value:
        name = self._name()
        self.lines.append(f"{name} = {expression}")
        return name

    def loop(self, count: int | Value, body: Body, carried: Sequence[Value] = ()) -> list[Value]:
        """Run `body` `count` times, which must be at least once. Returns the carried vectors at the end."""
        if count == 1:
            return list(body("0", list(carried)) or ())
        before, start, end = self._block, self._name()[1:], self._name()[1:]
        self.lines.append(f"br label %{start}")
        self._begin(start)
        top = len(self.lines)
        index, *names = (self._name() for _ in range(1 + len(carried)))
        results = list(body(index, names) or ())
        following = self.value(f"add nuw nsw i64 {index}, 1")
        is_last = self.value(f"icmp eq i64 {following}, {count}")
        self.lines.append(f"br i1 {is_last}, label %{end}, label %{start}")
        changing = [(index, "i64", "0", following), *zip(names, itertools.repeat(self._vector), carried, results)]
        self.lines[top:top] = [
            f"{name} = phi {kind} [{first}, %{before}], [{later}, %{self._block}]"
            for name, kind, first, later in changing
        ]
        self._begin(end)
        return results

    def moved(self, pointer: Value, step: int, times: Value = "1") -> Value:
        """The address `times · step` values further on."""
        if step == 0 or times == "0":
            return pointer
        distance = str(step) if times == "1" else self.value(f"mul nsw i64 {times}, {step}")
        return self.value(f"getelementptr {self._scalar}, ptr {pointer}, i64 {distance}")

    def load(self, pointer: Value, count: int) -> Value:
        """A vector of `count` values, and then zeros. No memory beyond those values is touched."""
        if count == self.lanes:
            return self.value(f"load {self._vector}, ptr {pointer}, align {self._bytes}")
        arguments = f"ptr {pointer}, i32 {self._bytes}, {self._mask(count)}, {self._vector} zeroinitializer"
        return self.value(f"call {self._vector} @llvm.masked.load.{self._suffix}.p0({arguments})")

    def store(self, pointer: Value, vector: Value, count: int) -> None:
        """Store the first `count` values."""
        if count == self.lanes:
            self.lines.append(f"store {self._vector} {vector}, ptr {pointer}, align {self._bytes}")
            return
        arguments = f"{self._vector} {vector}, ptr {pointer}, i32 {self._bytes}, {self._mask(count)}"
        self.lines.append(f"call void @llvm.masked.store.{self._suffix}.p0({arguments})")

    def broadcast(self, pointer: Value) -> Value:
        """A vector with one value in every lane."""
        scalar = self.value(f"load {self._scalar}, ptr {pointer}")
        first = self.value(f"insertelement {self._vector} poison, {self._scalar} {scalar}, i32 0")
        return self.value(
            f"shufflevector {self._vector} {first}, {self._vector} poison, <{self.lanes} x i32> zeroinitializer"
        )

    def add(self, first: Value, second: Value) -> Value:
        return self.value(f"fadd {self._vector} {first}, {second}")

    def multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        arguments = ", ".join(f"{self._vector} {vector}" for vector in (first, second, total))
        return self.value(f"call {self._vector} @llvm.fmuladd.{self._suffix}({arguments})")

    def store_sum(self, pointer: Value, vector: Value, *, adds: bool) -> None:
        """Store the sum of a vector's lanes, or add it to what is there."""
        start = self.value(f"load {self._scalar}, ptr {pointer}") if adds else "-0.0"
        arguments = f"{self._scalar} {start}, {self._vector} {vector}"
        total = self.value(f"call reassoc {self._scalar} @llvm.vector.reduce.fadd.{self._suffix}({arguments})")
        self.lines.append(f"store {self._scalar} {total}, ptr {pointer}")

    def clear(self, pointer: Value, count: int) -> None:
        self.lines.append(f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 0, i64 {count * self._bytes}, i1 0)")

    def copy(self, target: Value, source: Value, count: int) -> None:
        arguments = f"ptr {target}, ptr {source}, i64 {count * self._bytes}, i1 0"
        self.lines.append(f"call void @llvm.memcpy.p0.p0.i64({arguments})")

    def function(self, signature: str, before: Sequence[str] = ()) -> str:
        """The whole text. LLVM's parser declares its own intrinsics."""
        return "\n".join([f"define internal void {signature} {{", "entry:", *before, *self.lines, "ret void", "}"])

    def _name(self) -> Value:
        return f"%v{next(self._numbers)}"

    def _begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def _mask(self, count: int) -> str:
        flags = ", ".join(f"i1 {int(lane < count)}" for lane in range(self.lanes))
        return f"<{self.lanes} x i1> <{flags}>"
