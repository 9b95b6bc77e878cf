"""`EarlyStopping`, and the record from which it goes on after a checkpoint."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from sennit.core.traversal import flatten, unflatten
from sennit.training.callbacks import Callback, Interval, Progress


class EarlyStopping(Callback):
    """Stop when `metric(model)` has not fallen by more than `min_delta` for `patience` checks in a row.

    Without a metric it watches the mean training loss since the last check. The best value and the model that
    reached it are `.best` and `.best_model`. A `Checkpoint` holds both, and the count of checks.
    """

    def __init__(
        self,
        metric: Callable[[Any], Any] | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        every: Interval = "epoch",
    ) -> None:
        super().__init__(self._check, every)
        if patience < 1:
            raise ValueError(f"patience must be at least 1, got {patience}.")
        self._metric, self._patience, self._min_delta = metric, patience, min_delta
        self._start_at(0)

    def _during(self, progress: Progress) -> AbstractContextManager[Any]:
        self._start_at(progress.step)
        return super()._during(progress)

    def _start_at(self, step: int) -> None:
        self.best, self._waited, self._checked = math.inf, 0, step
        self.best_model: Any = None

    def _check(self, progress: Progress) -> None:
        if progress.step == self._checked:  # A resumed iterable may find its epoch over before it yields a batch.
            return
        value = float(self._metric(progress.model) if self._metric else progress.losses[self._checked :].mean())
        self._checked, self._waited = progress.step, self._waited + 1
        if value < self.best - self._min_delta:
            self.best, self.best_model, self._waited = value, progress.model, 0
        if self._waited >= self._patience:
            progress.stop()

    def _record(self, progress: Progress) -> list[Any]:
        """The counts, then the best model's arrays. The shapes never change, so that processes can exchange it."""
        model = progress.model if self.best_model is None else self.best_model
        return [np.array([self.best, self._waited, self._checked]), *flatten(model).arrays]

    def _resume(self, progress: Progress, record: list[Any]) -> None:
        (best, waited, checked), *arrays = record
        self.best, self._waited, self._checked = float(best), int(waited), int(checked)
        if self.best < math.inf:
            current = flatten(progress.model)
            homes = [array.sharding if array.committed else None for array in current.arrays]
            self.best_model = unflatten(current.layout, jax.device_put(arrays, homes))
        if self._waited >= self._patience:
            progress.stop()
