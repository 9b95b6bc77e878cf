"""`Checkpoint`: when a run is saved, and when it is restored."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Self

import jax
import numpy as np

from sennit.devices.processes import from_all, from_first
from sennit.files.container import write_file
from sennit.files.writing import PathLike, remove_leftovers
from sennit.training.callbacks import Callback
from sennit.training.progress import Interval, Progress
from sennit.training.saved_runs import SavedRun, contents_of

_WORK_FOR_A_SAVE = 30


class Checkpoint(Callback):
    """A callback that saves the run to one file, from which it resumes as if it had never stopped.

    It saves at the start, at intervals, at the end, and on Ctrl-C or SIGTERM before it lets them through. The file
    holds the model, which `sn.load` reads; the optimiser's state; the losses, metrics and validation results; the
    random state; the position in the data; and the `state()` of each callback, and of the data, that has one and a
    `restore(state)`. With several checkpoints, a run resumes from the latest. With several processes, only the first
    touches the file.

    Args:
        path: The file.
        every: Save after each multiple of this many steps, or after each `"epoch"`.
        seconds: Save when this long has passed since the last save, and at least 30 times as long as that took.
        resume: Go on from the file if it exists. Without this, an existing file is an error.
        settings: Anything JSON can hold that must be the same when the run resumes.
    """

    runs_last = True

    def __init__(
        self,
        path: PathLike,
        every: Interval = None,
        *,
        seconds: float = 60.0,
        resume: bool = False,
        settings: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(self._save, every)
        self.path = Path(path)
        self._seconds = self._wait = seconds
        self._resume = resume
        self._settings = settings or {}

    @contextlib.contextmanager
    def during_run(self, progress: Progress[Any]) -> Iterator[None]:
        exists = bool(from_first(np.array(self.path.exists())))
        if exists and not self._resume:
            raise FileExistsError(f"{self.path} exists. Pass resume=True to go on from it, or remove it.")
        with _HeldSignals() as self._signals:
            self._saved_step = self.resume(progress) if exists else None
            if jax.process_index() == 0:
                remove_leftovers(self.path)
            self._save(progress)
            yield
            self._save(progress)
        self._signals.release(self._signals.received)

    def at_pause(self, progress: Progress[Any], stepped: bool, ended_epoch: bool) -> None:
        news = np.array([self._signals.received, time.monotonic() - self._saved_at >= self._wait])
        # Saving is collective, so all processes must decide alike.
        received, is_due = from_all(news).max(axis=0)
        if received or is_due:
            self._save(progress)
        elif self.every is not None:
            super().at_pause(progress, stepped, ended_epoch)
        self._signals.release(int(received))

    def _save(self, progress: Progress[Any]) -> None:
        if self._saved_step != progress.step:
            started = time.monotonic()
            write_file(self.path, *contents_of(progress, self._settings), is_writer=jax.process_index() == 0)
            self._wait = max(self._seconds, _WORK_FOR_A_SAVE * (time.monotonic() - started))
        self._saved_step = progress.step
        self._saved_at = time.monotonic()

    def resume(self, progress: Progress[Any]) -> int | None:
        """Go on from the file, unless another `Checkpoint` has restored a later step. Returns the file's step."""
        saved = SavedRun(self.path, progress.model)
        saved.require_match(progress, self._settings)
        if saved.step >= progress.step:
            saved.restore(progress)
        return saved.step


class _HeldSignals:
    """While entered, it notes a signal in place of acting on it. A second Ctrl-C does not wait.

    Attributes:
        received: The number of the signal that is held, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def release(self, number: int) -> None:
        """End the program for a signal, after any handler that it had for it. 0 does nothing."""
        if not number:
            return
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
