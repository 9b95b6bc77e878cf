"""Planning the loops of a sum of products, `out[…] += left[…] · right[…]`, so that its sums stay in registers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The innermost sum is cut off at about this many steps, so that what it reads stays in the cache.
_LONGEST_SUM = 640
_MOST_VECTORS = 4
# A sum's next product must wait this many cycles for the last.
_LATENCY = 4


class Registers(NamedTuple):
    """A processor's vector registers, and how many values each holds."""

    available: int
    lanes: int


class Steps(NamedTuple):
    """A distance in each of the three arrays, counted in values."""

    left: int = 0
    right: int = 0
    out: int = 0


class Axis(NamedTuple):
    """One index of the sum. It is summed over if it makes no step in `out`."""

    length: int
    steps: Steps


class Plan(NamedTuple):
    """How to run the loops.

    Attributes:
        axes: From the outermost to the innermost.
        blocks: How much of each axis is handled together: in registers, or by the innermost sum.
        along: The axis along which vectors lie.
        lanes: The length of a vector.
        cycles: An estimate of the time that it takes.
    """

    axes: tuple[Axis, ...]
    blocks: tuple[int, ...]
    along: int
    lanes: int
    cycles: float


def best_plan(axes: Sequence[Axis], registers: Registers) -> Plan:
    """The quickest of the likely plans."""
    # An axis of one value makes sure that vectors have something to lie along.
    axes = (*_merged(axes), Axis(1, Steps(1, 1, 1)))
    contiguous = [number for number, axis in enumerate(axes) if max(axis.steps) == 1]
    plans = (plan for along in contiguous for plan in _plans(axes, along, registers))
    return min(plans, key=lambda plan: plan.cycles)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Two axes are one if the first starts where the second ends, in every array."""
    axes = [axis for axis in axes if axis.length > 1]
    for (place, outer), (inner_place, inner) in itertools.combinations(enumerate(axes), 2):
        if outer.steps == tuple(inner.length * step for step in inner.steps):
            axes[inner_place] = Axis(outer.length * inner.length, inner.steps)
            return _merged(axes[:place] + axes[place + 1 :])
    return axes


def _plans(axes: tuple[Axis, ...], along: int, registers: Registers) -> Iterator[Plan]:
    """A tile of sums covers a few vectors, and up to two other axes."""
    length = axes[along].length
    lanes = min(registers.lanes, max(4, 1 << (length - 1).bit_length()))
    sums = _sum_blocks(axes, along, lanes)
    others = [number for number, axis in enumerate(axes) if axis.steps.out and number != along]
    pairs = [(), *zip(others), *itertools.permutations(others, 2)]
    most_vectors = min(_MOST_VECTORS, math.ceil(length / lanes)) if axes[along].steps.out else 1
    for vectors, pair in itertools.product(range(1, most_vectors + 1), pairs):
        room = (registers.available - vectors - 1) // vectors
        blocks = list(sums)
        if axes[along].steps.out:
            blocks[along] = min(length, vectors * lanes)
        for number in pair:
            blocks[number] = _even_block(axes[number].length, room)
            room //= blocks[number]
        plan = Plan(axes, tuple(blocks), along, lanes, 0)
        yield plan._replace(cycles=_cycles(plan, registers))


def _sum_blocks(axes: tuple[Axis, ...], along: int, lanes: int) -> list[int]:
    blocks, room = [1] * len(axes), _LONGEST_SUM
    for number, axis in reversed(list(enumerate(axes))):
        if not axis.steps.out:
            width = lanes if number == along else 1
            steps = _even_block(math.ceil(axis.length / width), room)
            blocks[number] = min(axis.length, steps * width)
            room //= steps
    return blocks


def _even_block(length: int, most: int) -> int:
    """The block of at most `most` that leaves the last one as full as can be."""
    return math.ceil(length / math.ceil(length / most))


def _cycles(plan: Plan, registers: Registers) -> float:
    """A core starts two products and two loads in a cycle. Vectors come from its slower, second cache."""
    sizes = [math.ceil(block / plan.lanes) if n == plan.along else block for n, block in enumerate(plan.blocks)]
    tile = [(size, axis.steps) for size, axis in zip(sizes, plan.axes) if axis.steps.out]
    products = math.prod(size for size, _ in tile)
    loads = [math.prod(size for size, steps in tile if steps[side]) for side in (0, 1)]
    if products + min(loads) + 1 > registers.available:
        return math.inf
    vector_steps = plan.axes[plan.along].steps
    loading = sum(count * (1.5 if vector_steps[side] else 0.5) for side, count in enumerate(loads))
    each_step = max(products / 2, loading, _LATENCY) + 0.1 * loading + 0.5
    storing = products * (3 if vector_steps.out else 8)
    # A vector that overlaps one just stored must wait until that has reached the cache.
    if vector_steps.out and any(size > 1 and 1 < steps.out < plan.blocks[plan.along] for size, steps in tile):
        storing *= 4
    tiles = math.prod(math.ceil(axis.length / block) for axis, block in zip(plan.axes, plan.blocks))
    return tiles * (math.prod(sizes) / products * each_step + storing)
