"""`Progress`: a run of `train` as its callbacks see it, and as it is returned."""

from typing import TYPE_CHECKING, Generic

import numpy as np

from sennit.core.types import Model
from sennit.training.feeds import Feed
from sennit.training.state import StepOutput
from sennit.training.trainer import Trainer

if TYPE_CHECKING:
    from sennit.training.callbacks import Callback
    from sennit.training.validation import Validation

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


class Progress(Generic[Model]):
    """A run of `train`: what callbacks see while it goes on, and its result when it is over.

    Attributes:
        trainer: The `Trainer` that takes the steps.
        total: The number of steps planned, if that is known.
        step: The number of steps taken.
        stopped: Whether a callback ended the run.
    """

    def __init__(self, trainer: Trainer[Model], feed: Feed, total: int | None) -> None:
        self.trainer = trainer
        self.total = total
        self.step = 0
        self.stopped = False
        self._feed = feed
        self._history = History()
        self._callbacks: list[Callback] = []
        self._validation: Validation | None = None
        self._chosen_model: Model | None = None

    @property
    def model(self) -> Model:
        """The current model, which stays valid as training goes on; after `restore_best`, the best one."""
        return self.trainer.model if self._chosen_model is None else self._chosen_model

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return self._feed.epoch

    @property
    def loss(self) -> float:
        """The loss of the latest step."""
        return float(self._history.latest.loss)

    @property
    def losses(self) -> np.ndarray:
        """The loss of every step, `(step,)`."""
        return self._history.losses

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric that the loss returns, at every step: `(step,)`."""
        return self._history.metrics

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The metrics of the latest step."""
        return {name: float(value) for name, value in self._history.latest.metrics.items()}

    @property
    def validation_steps(self) -> np.ndarray:
        """The steps after which the model was run on `train`'s `validation` data, `(checks,)`."""
        return np.array(self._validation.steps if self._validation else [], int)

    @property
    def validation_losses(self) -> np.ndarray:
        """The mean loss on the validation data, `(checks,)`."""
        return self._validation_history.losses

    @property
    def validation_metrics(self) -> dict[str, np.ndarray]:
        """The mean of each metric on the validation data, `(checks,)`."""
        return self._validation_history.metrics

    def stop(self) -> None:
        """End training before the next step."""
        self.stopped = True

    @property
    def _validation_history(self) -> History:
        return self._validation.history if self._validation else History()

    def _record(self, output: StepOutput) -> None:
        self._history.add(output)
        self.step += output.loss.size
