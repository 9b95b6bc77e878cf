"""Seeing which JAX transformations enclose the running code, and getting a value out of one that does not return it."""

import contextlib
import contextvars
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import set_current_trace, take_current_trace

# JAX does not export these classes. If it renames one, the tests of `apply` under each transformation fail.
_VMAP = "BatchTrace"
_LOOP_OR_CALL = "DynamicJaxprTrace"
_FORWARD_MODE = "JVPTrace"
_REVERSE_MODE = ("LinearizeTrace", "JaxprTrace")

_may_open_mailboxes = contextvars.ContextVar("may_open_mailboxes", default=True)


class Mailbox:
    """An array that the body of a loop or a call can read and replace. No gradient passes through it."""

    def __init__(self, array: jax.Array, trace: jax.core.Trace) -> None:
        # Otherwise the backward pass of `jax.checkpoint` would read and write it again. JAX 0.12 renamed the option.
        options: dict[str, Any] = {"kind": "no_grad_no_remat"}
        if "reread" in inspect.signature(jax.new_ref).parameters:
            options = {"grad": False, "reread": False}
        with set_current_trace(trace):
            self._reference = jax.new_ref(jax.lax.stop_gradient(array), **options)

    def get(self) -> jax.Array:
        return jax.lax.stop_gradient(self._reference[...])

    def put(self, array: jax.Array) -> None:
        self._reference[...] = jax.lax.stop_gradient(array)


@contextlib.contextmanager
def without_mailboxes() -> Iterator[None]:
    """For a trace that will be cut into several programs, which cannot share a reference."""
    token = _may_open_mailboxes.set(False)
    try:
        yield
    finally:
        _may_open_mailboxes.reset(token)


def current_trace() -> jax.core.Trace:
    with take_current_trace() as trace:
        return trace


def can_reach(outer: jax.core.Trace) -> bool:
    """Whether a mailbox of the `outer` trace can be written from here.

    JAX refuses that from a loop or a call inside a `vmap`. A `vmap` inside them is left by `outside_vmaps`.
    """
    traces = _traces_since(outer)
    if traces is None or not _may_open_mailboxes.get():
        return False
    kinds = list(map(_kind, traces))
    return _LOOP_OR_CALL not in kinds or _VMAP not in kinds[kinds.index(_LOOP_OR_CALL) :]


def loops_and_calls_since(outer: jax.core.Trace) -> list[jax.core.Trace]:
    """The traces of each `scan`, `cond`, `jit` and the like between here and `outer`, innermost first."""
    return [trace for trace in itertools.takewhile(lambda t: t is not outer, _traces()) if _is_staged(trace)]


def vmaps_of_tangents() -> tuple[bool, ...]:
    """For each `vmap` that this code runs directly in, innermost first: whether it maps a `jvp`, as `jacfwd` does."""
    kinds = ["", *map(_kind, itertools.takewhile(lambda trace: not _is_staged(trace), _traces()))]
    return tuple(inner == _FORWARD_MODE for inner, outer in itertools.pairwise(kinds) if outer == _VMAP)


def is_reverse_mode() -> bool:
    """In a derivative rule: whether it is being run for `grad`, and not for `jvp`."""
    kinds = itertools.takewhile(lambda kind: kind != _VMAP, map(_kind, _traces()))
    return any(kind in _REVERSE_MODE for kind in kinds)


def outside_vmaps(use: Callable[[jax.Array], None], array: jax.Array, outer: jax.core.Trace) -> bool:
    """Call `use(array)` from outside the `vmap`s that began after the `outer` trace.

    Returns:
        False, with no call made, if `array` has a value for each element of such a `vmap`.
    """
    vmaps = [trace for trace in _traces_since(outer) or [] if _kind(trace) == _VMAP]
    if not vmaps:
        use(array)
        return True
    array = jax.lax.stop_gradient(array)
    # A value that depends on a `vmap`'s axis is that `vmap`'s tracer, and any other passes through untouched.
    if any(getattr(array, "_trace", None) is trace for trace in vmaps):
        return False
    with set_current_trace(vmaps[-1].parent_trace):  # type: ignore[attr-defined]
        use(array)
    return True


def on_derivative(value: jax.Array, report: Callable[[], None]) -> jax.Array:
    """`value`. JAX calls `report` if and when it differentiates that, which in a loop is after the body is traced."""

    @jax.custom_jvp
    def probe(value: jax.Array) -> jax.Array:
        return value

    @probe.defjvp
    def derivative(values: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        report()
        return values[0], tangents[0]

    return probe(value)


def is_differentiated(value: jax.Array) -> bool:
    """Whether `value` depends on what an enclosing `grad` differentiates."""
    reports = []
    on_derivative(value, lambda: reports.append(True))
    return bool(reports)


def _kind(trace: jax.core.Trace) -> str:
    return type(trace).__name__


def _is_staged(trace: jax.core.Trace) -> bool:
    return _kind(trace) == _LOOP_OR_CALL


def _traces() -> Iterator[jax.core.Trace]:
    """The enclosing traces, innermost first."""
    trace: jax.core.Trace | None = current_trace()
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _traces_since(outer: jax.core.Trace) -> list[jax.core.Trace] | None:
    """The traces between here and `outer`, innermost first; None if they do not lead there."""
    traces = list(_traces())
    return next((traces[:depth] for depth, trace in enumerate(traces) if trace is outer), None)
