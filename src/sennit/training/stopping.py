"""`EarlyStopping`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, SupportsFloat

import jax
import numpy as np

from sennit.core.traversal import flatten, unflatten
from sennit.core.types import PyTree
from sennit.training.callbacks import Callback
from sennit.training.progress import Interval, Progress


class EarlyStopping(Callback):
    """A callback that stops the run when a value has not improved for several checks in a row.

    A run that it has ended stays ended when resumed, unless `patience` is raised. Resuming with another metric or mode
    is an error.

    Args:
        metric: What to watch. By default the loss; or the name of a metric that the loss returns; or a function of
            the model. The first two are taken on `train`'s `validation` data if there is any, and are otherwise the
            mean over the steps since the last check.
        patience: How many checks may pass without improvement.
        min_delta: The least change that counts as one.
        every: Check after this many steps, or after each `"epoch"`. By default it is `train`'s `validate_every`.
        mode: `"max"` for a value that should rise, such as an accuracy.
        restore_best: Make `best_model` the `.model` of `train`'s result.

    Attributes:
        best: The best value so far.
        best_model: The model that reached it.

    Example:
        >>> loss = lambda m, target: (m["w"] - target).mean() ** 2
        >>> stop = sn.EarlyStopping(patience=2, restore_best=True)
        >>> model, data, held_out = {"w": jnp.zeros(())}, [jnp.array([8.0])], [jnp.array([6.0])]
        >>> result = sn.train(loss, model, data, optax.sgd(0.25), epochs=99, validation=held_out, callbacks=[stop])
        >>> result.step, float(result.model["w"])
        (4, 6.0)
    """

    best_model: PyTree

    def __init__(
        self,
        metric: Callable[[Any], SupportsFloat] | str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        every: Interval | Literal["validation"] = "validation",
        mode: Literal["min", "max"] = "min",
        restore_best: bool = False,
    ) -> None:
        super().__init__(self._check, "epoch" if every == "validation" else every)
        if patience < 1:
            raise ValueError(f"patience must be at least 1, got {patience}.")
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
        self._follows_validation = every == "validation"
        self._metric = metric
        self._patience = patience
        self._min_delta = min_delta
        self._sign = 1 if mode == "min" else -1
        self._restore_best = restore_best
        self._forget(step=0)

    def state(self) -> dict[str, Any]:
        """What a `Checkpoint` saves.

        Returns:
            What is watched, its best value, the counts, and the arrays of the best model.
        """
        arrays = [] if self.best_model is None else flatten(self.best_model).arrays
        return {"aim": self._aim, "best": self.best, "waited": self._waited, "checked": self._checked, "arrays": arrays}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint. A run that was stopped stays stopped, unless `patience` has been raised.

        Args:
            state: What `state()` returned.
        """
        if state["aim"] not in (None, self._aim):
            raise ValueError(
                f"Cannot resume: EarlyStopping looked for {state['aim']}, not {self._aim or 'that of a function'}."
            )
        self.best, self._waited, self._checked = state["best"], state["waited"], state["checked"]
        current = flatten(self._progress.model)
        if state["arrays"]:
            homes = [array.sharding if array.committed else None for array in current.arrays]
            self.best_model = unflatten(current.layout, jax.device_put(state["arrays"], homes))
        if self._waited >= self._patience:
            self._progress.stop()

    def reset_for(self, progress: Progress[Any]) -> None:
        if self._follows_validation:
            self.every = progress.validation.every
        self._progress = progress
        self._forget(progress.step)

    @contextlib.contextmanager
    def during_run(self, progress: Progress[Any]) -> Iterator[None]:
        yield
        if self._restore_best:
            # Steps since the last check may have found a better model still.
            self._consider(progress)
            progress.chosen_model = self.best_model

    @property
    def _aim(self) -> str | None:
        """What is looked for, in words. A function has no name that would last from one run to the next."""
        return (
            None if callable(self._metric) else f"the {'min' if self._sign > 0 else 'max'} of {self._metric or 'loss'}"
        )

    def _forget(self, step: int) -> None:
        self.best = self._sign * math.inf
        self.best_model = None
        self._waited = 0
        self._checked = step

    def _check(self, progress: Progress[Any]) -> None:
        if progress.step == self._checked:  # A resumed iterable may find its epoch over before it yields a batch.
            return
        has_improved = self._consider(progress)
        self._waited = 0 if has_improved else self._waited + 1
        self._checked = progress.step
        if self._waited >= self._patience:
            progress.stop()

    def _consider(self, progress: Progress[Any]) -> bool:
        """Keep the current model if it is the best so far, and say whether it is."""
        if progress.step == self._checked:
            return False
        value = self._measure(progress)
        is_best = self._sign * value < self._sign * self.best - self._min_delta
        if is_best:
            self.best, self.best_model = value, progress.trainer.model
        return is_best

    def _measure(self, progress: Progress[Any]) -> float:
        if callable(self._metric):
            return float(self._metric(progress.trainer.model))
        if progress.validation.data is not None:
            return float(self._pick(*progress.validation.measure(progress.trainer)))
        since = slice(self._checked, None)
        values = self._pick(progress.losses, progress.metrics)[since]
        values = values[np.isfinite(values)]  # The optimiser may have skipped some steps.
        return float(values.mean()) if values.size else math.nan

    def _pick(self, loss: Any, metrics: dict[str, Any]) -> Any:
        if self._metric in metrics:
            return metrics[self._metric]  # type: ignore[index]
        if self._metric in (None, "loss"):
            return loss
        raise ValueError(f"EarlyStopping watches {self._metric!r}, but the loss returns only {['loss', *metrics]}.")
