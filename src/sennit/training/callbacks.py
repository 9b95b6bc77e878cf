"""Callbacks for `train`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from sennit.training.progress import Interval, Progress


class Callback:
    """A function of `Progress` that `train` calls at an interval, so that it can run many steps in between.

    A plain function among the callbacks is called after every step. A `Checkpoint` saves and restores any callback
    that has the methods `state()` and `restore(state)`; so too if the object that it calls has them.

    Args:
        function: Gets the run's `Progress`. A subclass may leave it out and override `__call__`.
        every: A number of steps, `"epoch"`, or None for whenever `train` pauses, about ten times a second.

    Attributes:
        runs_last: Whether it runs after the callbacks that do not say so, as a `Checkpoint` does.

    Example:
        >>> seen = []
        >>> data = [jnp.ones((2, 3))] * 10
        >>> log = sn.Callback(lambda progress: seen.append(progress.step), every=4)
        >>> _ = sn.train(lambda m, x: m(x).sum(), sn.Dense(3, 1), data, optax.sgd(0.1), callbacks=[log])
        >>> seen
        [4, 8]
    """

    every: Interval = 1
    runs_last = False

    def __init__(self, function: Callable[..., Any] | None = None, every: Interval = 1) -> None:
        is_count = isinstance(every, int | np.integer) and every >= 1
        if not (is_count or every in (None, "epoch")):
            raise ValueError(f"every must be a positive number of steps, 'epoch' or None, not {every!r}.")
        is_its_own_function = function is None and type(self).__call__ is not Callback.__call__
        if not (callable(function) or is_its_own_function):
            raise TypeError(f"A callback must be a function of the run's Progress, not {function!r}.")
        self.function: Any = function
        self.every = every

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def reset_for(self, progress: Progress[Any]) -> None:
        """Forget any earlier run. This comes before the first step, and again before a checkpoint calls `restore`.

        Args:
            progress: The run.
        """

    def during_run(self, progress: Progress[Any]) -> AbstractContextManager[object]:
        """Override this to act before the first step and after the last.

        Args:
            progress: The run.

        Returns:
            A context manager that surrounds the run. Those of the callbacks are entered in the order given.
        """
        return contextlib.nullcontext()

    def at_pause(self, progress: Progress[Any], stepped: bool, ended_epoch: bool) -> None:
        """Call the callback if it is due. `train` does this after each call to the device.

        Args:
            progress: The run.
            stepped: Whether a step was taken since the last pause.
            ended_epoch: Whether an epoch has ended since then.
        """
        if self.every == "epoch":
            is_due = ended_epoch
        else:
            is_due = stepped and progress.step % (self.every or 1) == 0
        if is_due:
            self(progress)


def throttle(function: Callable[..., Any], seconds: float) -> Callback:
    """Limit how often a function runs. It works outside `train` too.

    Args:
        function: Any function, such as one of `Progress`.
        seconds: The least time between two runs.

    Returns:
        A callback that runs `function` on its first call, and then at most once in `seconds`.
    """
    if not callable(function) or not seconds >= 0:
        raise ValueError("throttle takes a function and then a number of seconds that is not negative.")
    if type(function) is not Callback and isinstance(function, Callback):
        raise TypeError(f"{type(function).__name__} keeps its own interval. Set its every= in place of a throttle.")
    return Callback(_Throttled(function, seconds), every=None if seconds else 1)


class _Throttled:
    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        self.function = function
        self._seconds = seconds
        self._last = -math.inf

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() - self._last < self._seconds:
            return None
        self._last = time.monotonic()
        return self.function(*args, **kwargs)


def parts_of(callback: object) -> Iterator[object]:
    """A callback, what it calls, and so on inwards. Of a bound method, its object."""
    part: object = callback
    while isinstance(part, Callback | _Throttled):
        yield part
        part = getattr(part, "function", None)
    yield getattr(part, "__self__", part)


class AtStart(Callback):
    """Calls `function` once before the first step, after a `Checkpoint` that comes earlier has restored the run."""

    def __init__(self, function: Callable[[Progress[Any]], object]) -> None:
        super().__init__(function, every=None)

    def during_run(self, progress: Progress[Any]) -> AbstractContextManager[object]:
        self(progress)
        return super().during_run(progress)

    def at_pause(self, progress: Progress[Any], stepped: bool, ended_epoch: bool) -> None:
        pass


class ProgressBar(Callback):
    """Shows the step, the loss and the metrics on standard error."""

    def __init__(self) -> None:
        super().__init__(throttle(self._draw, 0.1), every=None)

    @contextlib.contextmanager
    def during_run(self, progress: Progress[Any]) -> Iterator[None]:
        from rich import progress as bars
        from rich.console import Console

        text = bars.TextColumn("{task.description}", markup=False)  # The names of metrics are the user's text.
        columns = (bars.BarColumn(), bars.MofNCompleteColumn(), text, bars.TimeRemainingColumn())
        # Output is redirected above the bar only if it goes to the same screen.
        with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as self._bar:
            self._task = self._bar.add_task("compiling", total=progress.total, completed=progress.step)
            yield
            if progress.step:
                self._draw(progress)

    def _draw(self, progress: Progress[Any]) -> None:
        figures = [("loss", progress.loss), *progress.latest_metrics.items()]
        figures += [("validation", loss) for loss in progress.validation_losses[-1:]]
        description = "  ".join(f"{name} {value:.4g}" for name, value in figures)
        self._bar.update(self._task, completed=progress.step, description=description)
