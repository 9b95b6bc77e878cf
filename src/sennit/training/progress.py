"""`Progress`: a run of `train` as its callbacks see it, and as it is returned."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Literal

import numpy as np

from sennit.core.types import Model, PyTree
from sennit.training.feeds import Feed
from sennit.training.loss import StepOutput
from sennit.training.trainer import Trainer

Interval = int | Literal["epoch"] | None
"""A number of steps, each epoch, or whenever `train` pauses."""

# Thousands of one-number device arrays would hold far more memory than their values need.
_MOST_PIECES = 1000


class History:
    """The loss and the metrics of every step, or of every validation."""

    def __init__(self) -> None:
        self._pieces: list[StepOutput] = []

    def add(self, output: StepOutput) -> None:
        """Record one step, or several."""
        self._pieces.append(output)
        if len(self._pieces) > _MOST_PIECES:
            self._join()

    @property
    def losses(self) -> np.ndarray:
        return np.array(self._join().loss)

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self._join().metrics.items()}

    @property
    def latest(self) -> StepOutput:
        last = self._pieces[-1]
        return StepOutput(np.ravel(last.loss)[-1], {name: np.ravel(last.metrics[name])[-1] for name in last.metrics})

    def state(self) -> dict[str, Any]:
        return {"losses": self.losses, "metrics": self.metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self._pieces = [StepOutput(state["losses"], state["metrics"])]

    def _join(self) -> StepOutput:
        """A metric is NaN for the steps that did not report it, such as those before a resume."""
        losses = [np.ravel(piece.loss) for piece in self._pieces]
        metrics = {}
        for name in dict.fromkeys(name for piece in self._pieces for name in piece.metrics):
            parts = [
                np.ravel(piece.metrics[name]) if name in piece.metrics else np.full(len(loss), np.nan, np.float32)
                for piece, loss in zip(self._pieces, losses)
            ]
            metrics[name] = np.concatenate(parts)
        whole = StepOutput(np.concatenate([np.zeros(0, np.float32), *losses]), metrics)  # type: ignore[arg-type]
        self._pieces = [whole]
        return whole


class Validation(History):
    """The results on `train`'s `validation` data.

    Attributes:
        data: The batches; None if the run has none.
        every: When they are due.
        steps: The step of each result.
    """

    def __init__(self, data: Iterable[PyTree] | None, every: Interval) -> None:
        super().__init__()
        if isinstance(data, Iterator):
            raise ValueError("An iterator can be read only once, so it cannot validate. Pass a list or a DataLoader.")
        if data is None and every != "epoch":
            raise ValueError("`validate_every=` needs `validation=` data.")
        self.data = data
        self.every = every
        self.steps: list[int] = []

    def measure(self, trainer: Trainer[Any]) -> StepOutput:
        """The result for the trainer's current model, which is computed only once."""
        assert self.data is not None
        if self.steps[-1:] != [trainer.steps]:
            self.add(StepOutput(*trainer.evaluate(self.data)))  # type: ignore[arg-type]
            self.steps.append(trainer.steps)
        return self.latest

    def state(self) -> dict[str, Any]:
        return {"steps": np.array(self.steps, int), **super().state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.steps = state["steps"].tolist()


class Progress(Generic[Model]):
    """A run of `train`: what callbacks see while it goes on, and its result when it is over.

    Attributes:
        trainer: The `Trainer` that takes the steps.
        total: The number of steps planned, if that is known.
        step: The number of steps taken.
        stopped: Whether a callback ended the run.
        chosen_model: What `model` gives in place of the trainer's, if a callback has set it.
        callbacks: The run's callbacks.
        feed: The position in the data.
        history: The record behind `losses` and `metrics`.
        validation: The record behind `validation_losses` and `validation_metrics`.
    """

    def __init__(
        self,
        trainer: Trainer[Model],
        feed: Feed,
        total: int | None,
        validation: Validation,
        callbacks: Sequence[Callable[..., object]],
    ) -> None:
        self.trainer = trainer
        self.total = total
        self.step = 0
        self.stopped = False
        self.chosen_model: Model | None = None
        self.callbacks = callbacks
        self.feed = feed
        self.history = History()
        self.validation = validation

    @property
    def model(self) -> Model:
        """A copy of the current model, in the mode it was given; after `restore_best`, the best one."""
        return self.trainer.model if self.chosen_model is None else self.chosen_model

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return self.feed.epoch

    @property
    def loss(self) -> float:
        """The loss of the latest step, from before its update."""
        return float(self.history.latest.loss)

    @property
    def losses(self) -> np.ndarray:
        """The loss of every step, `(step,)`."""
        return self.history.losses

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric that the loss returns, at every step: `(step,)`."""
        return self.history.metrics

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The metrics of the latest step."""
        return {name: float(value) for name, value in self.history.latest.metrics.items()}

    @property
    def validation_steps(self) -> np.ndarray:
        """The steps after which the model was run on `train`'s `validation` data, `(checks,)`."""
        return np.array(self.validation.steps, int)

    @property
    def validation_losses(self) -> np.ndarray:
        """The mean loss on the validation data, `(checks,)`."""
        return self.validation.losses

    @property
    def validation_metrics(self) -> dict[str, np.ndarray]:
        """The mean of each metric on the validation data, `(checks,)`."""
        return self.validation.metrics

    def stop(self) -> None:
        """End training before the next step."""
        self.stopped = True
