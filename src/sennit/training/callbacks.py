"""Callbacks for `train`, and the `Progress` that they are shown."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np

from sennit.training.feeds import Feed
from sennit.training.trainer import Trainer

Interval = int | Literal["epoch"] | None


class Progress:
    """A run of `train`: what callbacks see while it goes on, and its result when it is over."""

    def __init__(self, trainer: Trainer, feed: Feed, total: int | None) -> None:
        self.trainer = trainer
        self.total = total
        """The number of steps planned, if that is known."""
        self.step = 0
        """The number of steps taken."""
        self.stopped = False
        """Whether a callback ended the run."""
        self._feed = feed
        self._callbacks: list[Callback] = []
        self._losses: list[Any] = []

    @property
    def model(self) -> Any:
        """The current model, which stays valid as training goes on."""
        return self.trainer.model

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return self._feed.epoch

    @property
    def loss(self) -> float:
        """The loss of the latest step."""
        return float(np.ravel(self._losses[-1])[-1])

    @property
    def losses(self) -> np.ndarray:
        """The loss of every step."""
        self._losses = [np.concatenate([np.zeros(0, np.float32), *map(np.ravel, self._losses)])]
        return self._losses[0].copy()

    def stop(self) -> None:
        """End training before the next step."""
        self.stopped = True

    def _record(self, losses: Any) -> None:
        self._losses.append(losses)
        self.step += np.size(losses)
        if len(self._losses) > 1000:  # Thousands of one-number device arrays would hold far more memory.
            self._losses = [np.concatenate(list(map(np.ravel, self._losses)))]


class Callback:
    """A function of `Progress` that `train` calls at an interval, so that it can run many steps in between.

    `every` is a number of steps, `"epoch"`, or None for whenever `train` pauses, about ten times a second.
    A plain function among the callbacks is called after every step.

    >>> seen = []
    >>> data = [jnp.ones((2, 3))] * 10
    >>> log = sn.Callback(lambda progress: seen.append(progress.step), every=4)
    >>> _ = sn.train(lambda m, x: m(x).sum(), sn.Dense(3, 1), data, optax.sgd(0.1), callbacks=[log])
    >>> seen
    [4, 8]
    """

    _runs_last = False

    def __init__(self, function: Callable[..., Any], every: Interval = 1) -> None:
        if not (every in (None, "epoch") or (isinstance(every, int) and every >= 1)):
            raise ValueError(f"every must be a positive number of steps, 'epoch' or None, not {every!r}.")
        if not callable(function):
            raise TypeError(f"A callback must be a function of the run's Progress, not {function!r}.")
        self.function, self.every = function, every

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _during(self, progress: Progress) -> AbstractContextManager[Any]:
        """What surrounds the whole run."""
        return contextlib.nullcontext()

    def _at_pause(self, progress: Progress, stepped: bool, ended_epoch: bool) -> None:
        if ended_epoch if self.every == "epoch" else stepped and progress.step % (self.every or 1) == 0:
            self(progress)


def throttle(function: Callable[..., Any], seconds: float) -> Callback:
    """`function`, run on the first call and then at most once in `seconds`. It works outside `train` too."""
    if not callable(function) or not seconds >= 0:
        raise ValueError("throttle takes a function and then a number of seconds that is not negative.")
    if type(function) is not Callback and isinstance(function, Callback):
        raise TypeError(f"{type(function).__name__} keeps its own interval. Set its every= in place of a throttle.")
    last = -math.inf

    def throttled(*args: Any, **kwargs: Any) -> Any:
        nonlocal last
        if time.monotonic() - last < seconds:
            return None
        last = time.monotonic()
        return function(*args, **kwargs)

    return Callback(throttled, every=None if seconds else 1)


class AtStart(Callback):
    """Calls `function` once before the first step, after a `Checkpoint` that comes earlier has restored the run."""

    def __init__(self, function: Callable[[Progress], Any]) -> None:
        super().__init__(function, every=None)

    def _during(self, progress: Progress) -> AbstractContextManager[Any]:
        self(progress)
        return super()._during(progress)

    def _at_pause(self, progress: Progress, stepped: bool, ended_epoch: bool) -> None:
        pass


class ProgressBar(Callback):
    def __init__(self) -> None:
        super().__init__(throttle(self._draw, 0.1), every=None)

    @contextlib.contextmanager
    def _during(self, progress: Progress) -> Iterator[None]:
        from rich import progress as bars
        from rich.console import Console

        columns = (bars.BarColumn(), bars.MofNCompleteColumn(), "{task.description}", bars.TimeRemainingColumn())
        # Output is redirected above the bar only if it goes to the same screen.
        with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as self._bar:
            self._task = self._bar.add_task("compiling", total=progress.total, completed=progress.step)
            yield
            if progress.step:
                self._draw(progress)

    def _draw(self, progress: Progress) -> None:
        self._bar.update(self._task, completed=progress.step, description=f"loss {progress.loss:.4g}")
