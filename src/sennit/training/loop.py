"""`train`: the one training loop."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import optax

from sennit.training.callbacks import Callback, Progress, ProgressBar
from sennit.training.feeds import feed_for
from sennit.training.stopping import EarlyStopping
from sennit.training.trainer import Trainer

# How long one call to the device should last, so that callbacks and Ctrl-C get their turn.
_SECONDS_PER_CALL = 0.1
# Processes must agree on where to pause, so they cannot go by the clock.
_STEPS_PER_SHARED_CALL = 32


def train(
    loss: Callable[..., Any],
    model: Any,
    data: Iterable[Any],
    optimizer: optax.GradientTransformation,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    callbacks: Sequence[Callable[[Progress], Any]] = (),
    progress_bar: bool | None = None,
    **options: Any,
) -> Progress:
    """Train `model` on the batches of `data`, which are arrays or tuples. The result has `.model` and `.losses`.

    A `DataLoader` or a list of batches runs many steps to each call to the device.

    Args:
        epochs: Passes over the data: one by default, or as many as `steps` needs.
        steps: Stop after this many steps.
        callbacks: Functions of the run's `Progress`; see `Callback`, `throttle`, `EarlyStopping` and `Checkpoint`.
        progress_bar: By default there is one if standard error is a terminal.
        options: `where`, `devices`, `shard` and `curvature`, as for `Trainer`.

    >>> data = sn.DataLoader(jnp.eye(6), batch_size=4, shuffle=True)
    >>> result = sn.train(lambda m, x: sn.losses.mse(m(x), x), sn.Dense(6, 6), data, optax.adam(0.1), epochs=5)
    >>> len(result.losses)
    10
    """
    for name, count in {"epochs": epochs, "steps": steps}.items():
        if count is not None and (count != int(count) or count < 0):
            raise ValueError(f"{name} must be a whole number that is not negative, got {count}.")
    last_epoch = epochs if epochs is not None else 1 if steps is None else math.inf
    if isinstance(data, Iterator):
        if epochs is not None and epochs > 1:
            raise ValueError(
                f"An iterator can be read only once, not for {epochs} epochs. Pass a list or a DataLoader."
            )
        last_epoch = min(last_epoch, 1)
    feed = feed_for(data)
    last_step = min(math.inf if steps is None else steps, last_epoch * feed.length if feed.length else math.inf)
    total = None if last_step == math.inf else int(last_step)
    progress = Progress(Trainer(loss, model, optimizer, **options), feed, total)
    callbacks = [callbacks] if callable(callbacks) else callbacks
    hooks = [callback if isinstance(callback, Callback) else Callback(callback) for callback in callbacks]
    if sys.stderr.isatty() if progress_bar is None else progress_bar:
        hooks.append(ProgressBar())
    progress._callbacks = hooks
    with contextlib.ExitStack() as stack:
        # A checkpoint restores an `EarlyStopping` that has started, and saves what every callback made of the step.
        for hook in sorted(hooks, key=lambda hook: not isinstance(hook, EarlyStopping)):
            stack.enter_context(hook._during(progress))
        _run(progress, sorted(hooks, key=lambda hook: hook._runs_last), last_epoch, last_step)
    return progress


def _run(progress: Progress, hooks: list[Callback], last_epoch: float, last_step: float) -> None:
    trainer, feed = progress.trainer, progress._feed
    intervals = [interval for hook in hooks if (interval := feed.length if hook.every == "epoch" else hook.every)]
    sample = None if 1 in intervals else feed.peek()
    loops = sample is not None and trainer._can_loop(sample)
    pace = 1 if jax.process_count() == 1 else _STEPS_PER_SHARED_CALL
    while not progress.stopped and progress.step < last_step and feed.epoch < last_epoch:
        step, epoch, started = progress.step, feed.epoch, time.perf_counter()
        limit = int(min(pace, last_step - step, *(n - step % n for n in intervals)))  # type: ignore[operator]
        if loops and (stacked := feed.stack(limit)):
            progress._record(trainer._run(*stacked))
            if jax.process_count() == 1:
                pace = math.ceil(_SECONDS_PER_CALL * stacked[1] / (time.perf_counter() - started))
        elif (batch := feed.next()) is not None:
            progress._record(trainer.step(*trainer._read(batch)))
        for hook in hooks:
            hook._at_pause(progress, progress.step > step, feed.epoch > epoch)
    trainer._settle()
