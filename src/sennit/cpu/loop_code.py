"""Writing the loops that a `Plan` describes."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sennit.cpu.llvm_text import Code, Value
from sennit.cpu.loop_plans import Axis, Plan, Steps

Pointers = list[Value]
"""An address in each of `left`, `right` and `out`."""


class _Sum(NamedTuple):
    """One vector of a tile: where it is, and how many of its lanes are in use."""

    place: Steps
    lanes: int


def sums_at_once(plan: Plan) -> bool:
    """Whether each sum is finished while it is in its register."""
    return all(axis.steps.out or block == axis.length for axis, block in zip(plan.axes, plan.blocks))


def write_products(code: Code, plan: Plan, pointers: Pointers, *, adds: bool) -> None:
    """Write code that sets `out` to the sums of products, or adds them to it."""
    # The blocks of a long sum come outermost, so that each is read from memory once.
    order = sorted(range(len(plan.axes)), key=lambda number: plan.axes[number].steps.out != 0)

    def walk(remaining: Sequence[int], pointers: Pointers, sizes: dict[int, int]) -> None:
        if not remaining:
            tile = [Axis(sizes[number], axis.steps) for number, axis in enumerate(plan.axes)]
            _write_tile(code, tile, plan.along, pointers, adds)
            return
        number = remaining[0]
        axis, block = plan.axes[number], plan.blocks[number]
        whole_blocks, rest = divmod(axis.length, block)

        def visit(index: Value, size: int) -> None:
            walk(remaining[1:], _moved(code, pointers, axis.steps, block, index), sizes | {number: size})

        code.loop(whole_blocks, lambda index, _: visit(index, block))
        if rest:
            visit(str(whole_blocks), rest)

    walk(order, pointers, {})


def _write_tile(code: Code, axes: list[Axis], along: int, pointers: Pointers, adds: bool) -> None:
    sums = _sums_of(axes, along, code.lanes)
    vector_steps = axes[along].steps

    def add_up(numbers: Sequence[int], pointers: Pointers, totals: list[Value], lanes: int) -> list[Value]:
        if not numbers:
            return _multiply(code, sums, vector_steps, pointers, totals, lanes)
        axis = axes[numbers[0]]
        width = code.lanes if numbers[0] == along else 1
        turns, rest = divmod(axis.length, width)

        def turn(index: Value, totals: list[Value], lanes: int = lanes) -> list[Value]:
            return add_up(numbers[1:], _moved(code, pointers, axis.steps, width, index), totals, lanes)

        if turns:
            totals = code.loop(turns, turn, totals)
        return turn(str(turns), totals, rest) if rest else totals

    summed = [number for number, axis in enumerate(axes) if not axis.steps.out]
    totals = add_up(summed, pointers, ["zeroinitializer"] * len(sums), code.lanes)
    for (place, lanes), total in zip(sums, totals):
        target = code.moved(pointers[2], place.out)
        if not vector_steps.out:
            code.store_sum(target, total, adds=adds)
        elif adds:
            code.store(target, code.add(code.load(target, lanes), total), lanes)
        else:
            code.store(target, total, lanes)


def _sums_of(axes: list[Axis], along: int, lanes: int) -> list[_Sum]:
    """The tile's vectors, in the order that keeps the fewest operands waiting in registers."""
    kept = {number: axis for number, axis in enumerate(axes) if axis.steps.out}
    sums = []
    for indices in itertools.product(*(range(0, axis.length, lanes if n == along else 1) for n, axis in kept.items())):
        index = dict(zip(kept, indices))
        place = Steps(*(sum(index[n] * axis.steps[side] for n, axis in kept.items()) for side in range(3)))
        sums.append(_Sum(place, min(lanes, axes[along].length - index[along]) if along in kept else lanes))
    varied = max((0, 1), key=lambda side: len({entry.place[side] for entry in sums}))
    return sorted(sums, key=lambda entry: entry.place[varied])


def _multiply(
    code: Code, sums: list[_Sum], vector_steps: Steps, pointers: Pointers, totals: list[Value], most_lanes: int
) -> list[Value]:
    """Add one product to each sum."""

    @functools.cache
    def operand(side: int, offset: int, lanes: int) -> Value:
        address = code.moved(pointers[side], offset)
        return code.load(address, lanes) if lanes else code.broadcast(address)

    def factor(entry: _Sum, side: int) -> Value:
        return operand(side, entry.place[side], vector_steps[side] * min(entry.lanes, most_lanes))

    return [code.multiply_add(factor(entry, 0), factor(entry, 1), total) for entry, total in zip(sums, totals)]


def _moved(code: Code, pointers: Pointers, steps: Steps, block: int, index: Value) -> Pointers:
    return [code.moved(pointer, step * block, index) for pointer, step in zip(pointers, steps)]
