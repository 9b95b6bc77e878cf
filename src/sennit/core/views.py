"""Views: invertible rearrangements through which one parameter is used in several shapes.

Axes count from the end, so a view still means the same when an ensemble stacks the parameter.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Step(NamedTuple):
    """One rearrangement. `argument` is negative axes or a new shape; `source` is the shape before a reshape."""

    name: str
    argument: tuple[int, ...]
    source: tuple[int, ...] = ()


View = tuple[Step, ...]


def view_shape(shape: tuple[int, ...], view: View) -> tuple[int, ...]:
    for name, argument, source in view:
        if name == "transpose":
            shape = (*shape[: len(shape) - len(argument)], *(shape[axis] for axis in argument))
        elif name == "reshape":
            shape = (*shape[: len(shape) - len(source)], *argument)
    return tuple(shape)


def apply_view(array: Any, view: View) -> Any:
    for step in view:
        if step.name == "transpose":
            stacked = range(array.ndim - len(step.argument))
            array = array.transpose((*stacked, *(array.ndim + axis for axis in step.argument)))
        elif step.name == "reshape":
            array = array.reshape(view_shape(array.shape, (step,)))
        else:
            flip = np.flip if isinstance(array, np.ndarray) else jnp.flip
            array = flip(array, step.argument)
    return array


def invert(view: View) -> View:
    return tuple(_invert_step(step) for step in reversed(view))


def compose(first: View, second: View) -> View:
    """`first`, then `second`, less the steps that undo each other, so that `w.T.T` is `w` again."""
    for step in second:
        undoes_the_last = bool(first) and first[-1] == _invert_step(step)
        first = first[:-1] if undoes_the_last else (*first, step)
    return first


def describe_view(view: View) -> str:
    """The view as a user would write it."""
    return "".join(map(_describe_step, view))


def _describe_step(step: Step) -> str:
    if step.name == "transpose" and step.argument == (-1, -2):
        return ".T"
    return f".{step.name}{step.argument}"


def _invert_step(step: Step) -> Step:
    if step.name == "transpose":
        rank = len(step.argument)
        return Step("transpose", tuple(step.argument.index(axis) - rank for axis in range(-rank, 0)))
    return Step("reshape", step.source, step.argument) if step.name == "reshape" else step
