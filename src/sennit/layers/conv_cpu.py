"""A correlation or one of its gradients as a sum of products over each image, with the images shared among threads."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import widened
from sennit.cpu import ffi
from sennit.cpu.llvm_text import Code, Value
from sennit.cpu.loop_code import sums_at_once, write_products
from sennit.cpu.loop_plans import Axis, Plan, Steps, best_plan
from sennit.devices.processes import count_cores
from sennit.layers.conv_xla import Correlation, Part

# A thread that starts late still finds work to do.
_TASKS_PER_CORE = 4
# Less work than this is over before another thread wakes.
_LEAST_CYCLES_TO_SHARE = 100_000
# With fewer images than this for each core, XLA is the quicker, since it can split one image.
_LEAST_IMAGES_PER_CORE = 1 / 4
# A padded image of this many values costs nothing to keep.
_SMALL_SCRATCH = 1 << 15


class _Routine(NamedTuple):
    """Compiled code, if there was room for it. Each task has its own scratch, and share of a kernel's gradient."""

    name: str | None
    tasks: int
    has_outputs_first: bool


def suits(task: Correlation, dtype: np.dtype) -> bool:
    """Whether `by_machine_code` can do this, and should. If so, its routine is now compiled."""
    is_real = dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
    crops = min(map(min, task.geometry.pads)) < 0
    has_enough_images = task.images[0] >= _LEAST_IMAGES_PER_CORE * count_cores()
    if not is_real or crops or not has_enough_images or _is_mostly_padding(task):
        return False
    return _routine(task, jnp.promote_types(dtype, jnp.float32)).name is not None


def _is_mostly_padding(task: Correlation) -> bool:
    """A wide dilation or stride leaves most of a padded image unread, and a routine would still store all of it."""
    read = math.prod(task.responses[1:-1]) * math.prod(task.kernel[:-2]) * task.images[-1]
    return math.prod(_padded(task)) > max(read + 2 * math.prod(task.images[1:]), _SMALL_SCRATCH)


def by_machine_code(first: Array, second: Array, task: Correlation) -> Array:
    """The same as `by_transposition`. Half precision is computed in float32."""
    arrays = dict(zip(task.given, map(widened, (first, second))))
    dtype = arrays[task.given[0]].dtype
    routine = _routine(task, dtype)
    assert routine.name is not None
    if routine.has_outputs_first and Part.KERNEL in arrays:
        arrays[Part.KERNEL] = jnp.moveaxis(arrays[Part.KERNEL], -1, 0)

    shape = task.shape(task.wanted)
    if task.wanted is Part.KERNEL:
        shape = (routine.tasks, shape[-1], *shape[:-1]) if routine.has_outputs_first else (routine.tasks, *shape)
    scratch = routine.tasks * math.prod(_padded(task)) if _is_padded(task) else 1
    operands = [arrays[part] for part in task.given]
    result = ffi.call_routine(routine.name, operands[0], operands[1], jax.ShapeDtypeStruct(shape, dtype), scratch)
    if task.wanted is Part.KERNEL:
        result = jnp.moveaxis(result.sum(0), 0, -1) if routine.has_outputs_first else result.sum(0)
    return result.astype(first.dtype)


@functools.lru_cache(1024)
def _routine(task: Correlation, dtype: np.dtype) -> _Routine:
    registers = ffi.registers(dtype)
    assert registers is not None
    plans = {order: best_plan(_axes(task, has_outputs_first=order), registers) for order in (False, True)}
    has_outputs_first = plans[True].cycles < plans[False].cycles
    plan = plans[has_outputs_first]
    tasks = _count_tasks(task, plan)
    code = Code(dtype, plan.lanes)
    _write_task(code, task, plan, tasks)
    return _Routine(ffi.compile_routine(code, tasks, min(tasks, count_cores())), tasks, has_outputs_first)


def _count_tasks(task: Correlation, plan: Plan) -> int:
    images, cores = task.images[0], count_cores()
    if images * plan.cycles < _LEAST_CYCLES_TO_SHARE:
        return 1
    most = _TASKS_PER_CORE * cores
    if task.wanted is Part.KERNEL:  # The tasks' shares must be added up.
        most = min(most, max(cores, math.prod(task.responses) // math.prod(task.kernel) // 4))
    return min(images, most)


def _axes(task: Correlation, *, has_outputs_first: bool) -> list[Axis]:
    """The indices of the sum for one padded image. The kernel is as usual, or has its last axis moved to the front."""
    stride, _, dilation, groups = task.geometry
    *size, n_in, n_out = task.kernel
    counts, outputs = task.responses[1:-1], n_out // groups
    pixels, responses = _strides(_padded(task)), _strides(task.responses[1:])
    *taps, per_input, per_output = _strides(task.kernel)
    if has_outputs_first:
        per_output, *taps, per_input = _strides((n_out, *size, n_in))

    indices = []  # Each has a length, and a step in the images, the kernel and the responses.
    for axis in range(len(size)):
        indices.append((counts[axis], (stride[axis] * pixels[axis], 0, responses[axis])))
        indices.append((size[axis], (dilation[axis] * pixels[axis], taps[axis], 0)))
    indices.append((groups, (n_in, outputs * per_output, outputs)))
    indices.append((n_in, (1, per_input, 0)))
    indices.append((outputs, (0, per_output, 1)))
    order = [*task.given, task.wanted]
    return [Axis(length, Steps(*(steps[part] for part in order))) for length, steps in indices]


def _write_task(code: Code, task: Correlation, plan: Plan, tasks: int) -> None:
    """One task takes a run of images. Where there is padding, each passes through the task's scratch."""
    order = [*task.given, task.wanted]
    starts = dict(zip(order, ["%first", "%second", "%result"]))
    scratch = code.moved("%scratch", math.prod(_padded(task)), "%number")
    adds = task.wanted is not Part.RESPONSES or not sums_at_once(plan)
    if task.wanted is Part.KERNEL:
        starts[Part.KERNEL] = code.moved("%result", math.prod(task.kernel), "%number")
        code.clear(starts[Part.KERNEL], math.prod(task.kernel))
    if _is_padded(task) and task.wanted is not Part.IMAGES:
        code.clear(scratch, math.prod(_padded(task)))

    def first_image(number: Value) -> Value:
        return code.value(f"udiv i64 {code.value(f'mul i64 {number}, {task.images[0]}')}, {tasks}")

    def write_image(index: Value, _: list[Value]) -> None:
        number = code.value(f"add i64 {start}, {index}")
        image = code.moved(starts[Part.IMAGES], math.prod(task.images[1:]), number)
        response = code.moved(starts[Part.RESPONSES], math.prod(task.responses[1:]), number)
        padded = scratch if _is_padded(task) else image
        if task.wanted is Part.IMAGES:
            code.clear(padded, math.prod(_padded(task)))
        elif _is_padded(task):
            _copy_interior(code, task, image, padded, inwards=True)
        if task.wanted is Part.RESPONSES and adds:
            code.clear(response, math.prod(task.responses[1:]))
        pointers = [padded, starts[Part.KERNEL], response]
        write_products(code, plan, [pointers[part] for part in order], adds=adds)
        if task.wanted is Part.IMAGES and _is_padded(task):
            _copy_interior(code, task, image, padded, inwards=False)

    start, stop = first_image("%number"), first_image(code.value("add i64 %number, 1"))
    code.loop(code.value(f"sub i64 {stop}, {start}"), write_image)


def _copy_interior(code: Code, task: Correlation, image: Value, padded: Value, *, inwards: bool) -> None:
    *lengths, width, channels = task.images[1:]
    image_steps, padded_steps = _strides(task.images[1:]), _strides(_padded(task))
    corner = sum(before * step for (before, _), step in zip(task.geometry.pads, padded_steps))

    def copy(axis: int, image: Value, padded: Value) -> None:
        if axis == len(lengths):
            target, source = (padded, image) if inwards else (image, padded)
            code.copy(target, source, width * channels)
            return

        def copy_slice(index: Value, _: list[Value]) -> None:
            copy(axis + 1, code.moved(image, image_steps[axis], index), code.moved(padded, padded_steps[axis], index))

        code.loop(lengths[axis], copy_slice)

    copy(0, image, code.moved(padded, corner))


def _is_padded(task: Correlation) -> bool:
    return any(map(any, task.geometry.pads))


def _padded(task: Correlation) -> tuple[int, ...]:
    """The shape of one image with its padding."""
    return *(length + sum(pad) for length, pad in zip(task.images[1:-1], task.geometry.pads)), task.images[-1]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
