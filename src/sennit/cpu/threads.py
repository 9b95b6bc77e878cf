"""Sharing samples among threads, beside other solvers and in forked processes."""

import collections
import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from threadpoolctl import ThreadpoolController

from sennit.devices.processes import count_cores

_MOST_SPARE_BYTES = 128 << 20
_SECONDS_OF_POLLING = 2.5e-4
# Unlike `os.sched_yield`, this lets go of the GIL, which a step's callbacks need.
_give_way = ctypes.CDLL(None).sched_yield if os.name == "posix" else None


class _Process:
    """What a forked child cannot inherit, because it gets none of its parent's threads."""

    def __init__(self, *, has_lost_jax: bool) -> None:
        self.has_lost_jax = has_lost_jax
        self.lock = threading.Lock()
        self.pools: dict[int, ThreadPoolExecutor] = {}
        self.spares: list[np.ndarray] = []
        self.running_solvers = 0
        self.blas_limit = contextlib.ExitStack()


_process = _Process(has_lost_jax=False)


def _after_fork() -> None:
    global _process
    _process.blas_limit.close()
    # JAX has no public way to ask whether it has started without starting it.
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", lambda: True)
    _process = _Process(has_lost_jax=has_started())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def jax_is_lost() -> bool:
    """Whether this process was forked from one that was running JAX, so that JAX would wait here for ever."""
    return _process.has_lost_jax


def require_jax(user: str) -> None:
    """Raise where JAX would hang."""
    if jax_is_lost():
        raise RuntimeError(
            f"{user} needs JAX, which hangs in a process that was forked after JAX started. Start the workers with "
            'multiprocessing.get_context("spawn"), or use threads.'
        )


def share_out(solve: Callable[[slice], None], count: int, most: int) -> None:
    """Call `solve` on all cores, for slices of at most `most` samples that together cover `count`.

    The threads are our own: Numba's `parallel` would abort if two solvers ran at once, and does not survive a fork.
    """
    cores = count_cores()
    pieces = min(count, cores * math.ceil(count / (cores * max(1, most))))  # As many for each core.
    with _process.lock:
        if cores not in _process.pools:
            _process.pools[cores] = ThreadPoolExecutor(cores, "sennit")
    parts = collections.deque(slice(count * n // pieces, count * (n + 1) // pieces) for n in range(pieces))

    def take_parts() -> None:
        try:
            while (part := _next_of(parts)) is not None:
                solve(part)
        finally:
            parts.clear()  # After an error or Ctrl-C, the other threads stop too.

    # The caller works too, which spares it two trips through the scheduler.
    helpers = [_process.pools[cores].submit(take_parts) for _ in range(min(cores, len(parts)) - 1)]
    try:
        take_parts()
    finally:
        wait(begun := [helper for helper in helpers if not helper.cancel()])
    for helper in begun:
        helper.result()


def _next_of(parts: collections.deque[slice]) -> slice | None:
    try:
        return parts.popleft()
    except IndexError:
        return None


def wait_briefly(is_done: Callable[[], bool]) -> None:
    """Poll for a moment, giving way to other threads. Going to sleep and being woken costs as much as a small step."""
    if _give_way is not None and not is_done():
        end = time.perf_counter() + _SECONDS_OF_POLLING
        while not is_done() and time.perf_counter() < end:
            _give_way()


@contextlib.contextmanager
def borrowed(count: int) -> Iterator[np.ndarray]:
    """Room for `count` 32-bit integers, kept from one call to the next. Fresh memory costs a fault for every page."""
    with _process.lock:
        fits = [place for place, spare in enumerate(_process.spares) if count <= len(spare) <= 2 * count]
        memory = _process.spares.pop(fits[-1]) if fits else np.empty(count, np.int32)
    yield memory[:count]
    with _process.lock:
        _process.spares.append(memory)
        while sum(spare.nbytes for spare in _process.spares) > _MOST_SPARE_BYTES:
            _process.spares.pop(0)


def share_range(work: Callable[[int, int], None], count: int, values: int) -> None:
    """Call `work(first, last)` for parts of `range(count)`: on all cores, if it touches enough `values` to pay."""
    if values < 1 << 18:
        work(0, count)
    else:
        share_out(lambda part: work(part.start, part.stop), count, count)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS's own threads from spinning beside ours.

    The limit holds for the whole process, so the first solver to start sets it and the last to end lifts it.
    """
    process = _process
    with process.lock:
        if not process.running_solvers:
            process.blas_limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        process.running_solvers += 1
    try:
        yield
    finally:
        with process.lock:
            process.running_solvers -= 1
            if not process.running_solvers:
                process.blas_limit.close()


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
