"""`train`: the one training loop."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import optax

from sennit.core.types import Model, PyTree
from sennit.training.callbacks import Callback, ProgressBar
from sennit.training.feeds import feed_for
from sennit.training.loss import Loss, StepOutput
from sennit.training.progress import Interval, Progress, Validation
from sennit.training.trainer import Trainer

# How long one call to the device should last, so that callbacks and Ctrl-C get their turn.
_SECONDS_PER_CALL = 0.1
# Processes must agree on where to pause, so they cannot go by the clock.
_STEPS_PER_SHARED_CALL = 32


def train(
    loss: Loss,
    model: Model,
    data: Iterable[PyTree],
    optimizer: optax.GradientTransformation,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    callbacks: Sequence[Callable[[Progress[Model]], object]] = (),
    progress_bar: bool | None = None,
    validation: Iterable[PyTree] | None = None,
    validate_every: Interval = "epoch",
    **options: Any,
) -> Progress[Model]:
    """Train a model on batches.

    Args:
        loss: `loss(model, *batch)`, which may return metrics and take a `key` and a `step`; see `Trainer`.
        model: Any model. It stays valid.
        data: Batches, each an array or a tuple: a `DataLoader`, a list, a generator or PyTorch's loader. The first
            two run many steps in each call to the device, unless a callback needs every step, the model is on two
            devices, or it calls `lax.conv` on a CPU, where a loop is far slower.
        optimizer: Any Optax optimiser.
        epochs: Passes over the data: one by default, or as many as `steps` needs.
        steps: Stop after this many steps.
        callbacks: Functions of the run's `Progress`; see `Callback`, `throttle`, `EarlyStopping` and `Checkpoint`.
        progress_bar: By default there is one if standard error is a terminal.
        validation: Other batches, on which the loss is taken as by `evaluate`.
        validate_every: Validate after this many steps, or after each `"epoch"`; and at the end, and whenever an
            `EarlyStopping` checks.
        **options: `where`, `devices`, `shard`, `curvature` and `key`, as for `Trainer`.

    Returns:
        The finished run, with its `.model`, `.losses`, `.metrics` and `.validation_losses`.

    Example:
        >>> data = sn.DataLoader(jnp.eye(6), batch_size=4, shuffle=True)
        >>> result = sn.train(lambda m, x: sn.losses.mse(m(x), x), sn.Dense(6, 6), data, optax.adam(0.1), epochs=5)
        >>> len(result.losses)
        10
    """
    options |= {"epochs": epochs, "steps": steps, "callbacks": callbacks, "progress_bar": progress_bar}
    options |= {"validation": validation, "validate_every": validate_every}
    with under_way(loss, model, data, optimizer, **options) as (progress, pauses):
        for _ in pauses:
            pass
    if validation is not None:
        _validate(progress)
    return progress


@contextlib.contextmanager
def under_way(
    loss: Loss,
    model: Model,
    data: Iterable[PyTree],
    optimizer: optax.GradientTransformation,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    callbacks: Sequence[Callable[[Progress[Model]], object]] = (),
    progress_bar: bool | None = None,
    validation: Iterable[PyTree] | None = None,
    validate_every: Interval = "epoch",
    **options: Any,
) -> Iterator[tuple[Progress[Model], Iterator[None]]]:
    """`train`, for a caller that lets several runs take turns. Each item of the iterator is one call to the device."""
    last_epoch = _last_epoch(data, epochs, steps)
    feed = feed_for(data)
    last_step = math.inf if steps is None else steps
    if feed.length:
        last_step = min(last_step, last_epoch * feed.length)
    total = None if last_step == math.inf else int(last_step)

    given = [callbacks] if callable(callbacks) else callbacks
    hooks = [callback if isinstance(callback, Callback) else Callback(callback) for callback in given]
    if validation is not None:
        hooks.insert(0, Callback(_validate, validate_every))
    if progress_bar is None:
        progress_bar = sys.stderr.isatty()
    if progress_bar:
        hooks.append(ProgressBar())
    trainer = Trainer(loss, model, optimizer, **options)
    progress = Progress(trainer, feed, total, Validation(validation, validate_every), hooks)

    for hook in hooks:
        hook.reset_for(progress)
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook.during_run(progress))
        # A checkpoint saves what every other callback has made of the step.
        yield progress, _run(progress, sorted(hooks, key=lambda hook: hook.runs_last), last_epoch, last_step)


def _validate(progress: Progress[Any]) -> None:
    progress.validation.measure(progress.trainer)


def _last_epoch(data: Iterable[PyTree], epochs: int | None, steps: int | None) -> float:
    for name, count in {"epochs": epochs, "steps": steps}.items():
        if count is not None and (count != int(count) or count < 0):
            raise ValueError(f"{name} must be a whole number that is not negative, got {count}.")
    is_read_once = isinstance(data, Iterator)
    if epochs is None:
        return 1 if steps is None or is_read_once else math.inf
    if is_read_once and epochs > 1:
        raise ValueError(f"An iterator can be read only once, not for {epochs} epochs. Pass a list or a DataLoader.")
    return epochs


def _run(progress: Progress[Any], hooks: list[Callback], last_epoch: float, last_step: float) -> Iterator[None]:
    trainer, feed = progress.trainer, progress.feed
    intervals = _intervals(hooks, feed.length)
    sample = None if 1 in intervals else feed.peek()
    loops = sample is not None and trainer.can_step_many(sample)
    is_alone = jax.process_count() == 1
    pace = 1 if is_alone else _STEPS_PER_SHARED_CALL
    while not progress.stopped and progress.step < last_step and feed.epoch < last_epoch:
        step, epoch, started = progress.step, feed.epoch, time.perf_counter()
        until_a_callback = [interval - step % interval for interval in intervals]
        limit = int(min(pace, last_step - step, *until_a_callback))
        if loops and (stacked := feed.stack(limit)):
            stack, count = stacked
            progress.history.add(trainer.step_many(stack, count))
            progress.step += count
            if is_alone:
                pace = math.ceil(_SECONDS_PER_CALL * count / (time.perf_counter() - started))
        elif (batch := feed.next()) is not None:
            progress.history.add(StepOutput(trainer.step(*batch), trainer.metrics))
            progress.step += 1
        for hook in hooks:
            hook.at_pause(progress, stepped=progress.step > step, ended_epoch=feed.epoch > epoch)
        yield
    trainer.finish()


def _intervals(hooks: list[Callback], steps_per_epoch: int | None) -> list[int]:
    """The numbers of steps at whose multiples some callback must run."""
    intervals = [steps_per_epoch if hook.every == "epoch" else hook.every for hook in hooks]
    return [int(interval) for interval in intervals if interval]
