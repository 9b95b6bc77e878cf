"""The callback behind `train(..., validation=)`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sennit.core.types import PyTree
from sennit.devices.processes import from_all
from sennit.training.callbacks import Callback, Interval, Progress
from sennit.training.engines import MeshEngine
from sennit.training.evaluation import Evaluation, Evaluator
from sennit.training.progress import History
from sennit.training.state import StepOutput
from sennit.training.trainer import Trainer


class Validation(Callback):
    """Evaluates the training loss on other data: at an interval, when another callback asks, and at the end."""

    def __init__(self, trainer: Trainer[Any], data: Iterable[PyTree], every: Interval) -> None:
        super().__init__(self.measure, every)
        if isinstance(data, Iterator):
            raise ValueError("An iterator can be read only once, so it cannot validate. Pass a list or a DataLoader.")
        self._data = data
        self._evaluator = Evaluator(trainer._step.loss, trainer._layout)
        self._is_shared = isinstance(trainer._engine, MeshEngine) and trainer._engine.row.spans_processes
        self.steps: list[int] = []
        self.history = History()

    def measure(self, progress: Progress[Any]) -> StepOutput:
        """The result for the current model, which is computed only once."""
        if self.steps[-1:] != [progress.step]:
            result, count = self._evaluator(progress.trainer.model, self._data, None, progress.step)
            if self._is_shared:
                result = _mean_over_processes(result, count)
            self.steps.append(progress.step)
            self.history.add(StepOutput(*result))  # type: ignore[arg-type]
        return self.history.latest

    def state(self) -> dict[str, Any]:
        return {"steps": np.array(self.steps, int), "losses": self.history.losses, "metrics": self.history.metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"].tolist()
        self.history = History()
        self.history.add(StepOutput(state["losses"], state["metrics"]))

    @contextlib.contextmanager
    def _during(self, progress: Progress[Any]) -> Iterator[None]:
        yield
        self.measure(progress)


def _mean_over_processes(own: Evaluation, count: int) -> Evaluation:
    """Each process may hold other samples, and all must agree on when to stop."""
    table = from_all(np.array([count, own.loss, *own.metrics.values()], np.float32))
    loss, *metrics = np.average(table[:, 1:], axis=0, weights=table[:, 0]).tolist()
    return Evaluation(loss, dict(zip(own.metrics, metrics)))
