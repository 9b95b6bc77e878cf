"""Checkpoints: a model file that also holds all that `train` needs to go on."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sennit.core.random import resume_stream, stream_position
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.devices.processes import from_all, from_first
from sennit.files.container import FormatError, interpreting, read_file, write_file
from sennit.files.encoding import decode, decode_array, encode, encode_array
from sennit.files.models import model_from
from sennit.files.writing import PathLike, remove_leftovers
from sennit.training.callbacks import Callback, Interval, Progress
from sennit.training.stopping import EarlyStopping

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Run(NamedTuple):
    model: Any
    optimizer: list[Any]
    losses: Any
    position: list[int]
    early_stopping: list[list[Any]]


class Checkpoint(Callback):
    """A callback that saves the run to one file, from which it resumes as if it had never stopped.

    It saves at the start, at intervals, at the end, and on Ctrl-C or SIGTERM before it lets them through. `sn.load`
    reads the model out of the file. With several processes, only the first touches the file.

    Args:
        every: Save after each multiple of this many steps, or after each `"epoch"`.
        seconds: Save when this long has passed since the last save.
        resume: Go on from the file if it exists. Without this, an existing file is an error.
        settings: Anything JSON can hold that must be the same when the run resumes.
    """

    _runs_last = True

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
        self.path, self._seconds, self._resume, self._settings = Path(path), seconds, resume, settings or {}
        self._signal = 0

    @contextlib.contextmanager
    def _during(self, progress: Progress) -> Iterator[None]:
        exists = bool(from_first(np.array(self.path.exists())))
        if exists and not self._resume:
            raise FileExistsError(f"{self.path} exists. Pass resume=True to go on from it, or remove it.")
        with self._catching_signals():
            self._saved_step = self._restore(progress) if exists else None
            if jax.process_index() == 0:
                remove_leftovers(self.path)
            self._save(progress)
            yield
            self._save(progress)
        self._pass_on(self._signal)

    def _at_pause(self, progress: Progress, stepped: bool, ended_epoch: bool) -> None:
        news = np.array([self._signal, time.monotonic() - self._saved_at >= self._seconds])
        # Saving is collective, so all processes must decide alike.
        number, is_due = from_all(news).max(axis=0)
        if number or is_due:
            self._save(progress)
        elif self.every is not None:
            super()._at_pause(progress, stepped, ended_epoch)
        self._pass_on(int(number))

    def _pass_on(self, number: int) -> None:
        """End the run for a signal that was held back, after any handler that the program had for it."""
        if number:
            if callable(handler := self._handlers.get(number)):
                handler(number, None)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Hold a signal back until the next pause, when the run is in a state that can be saved."""

        def note(number: int, _: Any) -> None:
            if self._signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
                raise KeyboardInterrupt
            self._signal = number

        self._signal = 0
        is_main = threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _save(self, progress: Progress) -> None:
        if self._saved_step != progress.step:
            model, state = progress.model, progress.trainer.optimizer_state
            if jax.process_index() == 0:
                self._write(progress, model, state)
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def _write(self, progress: Progress, model: Any, state: Any) -> None:
        tensors, document = encode(flatten(model))
        names, leaves = _named_leaves(state)
        document["training"] = {
            "position": [int(progress.step), progress._feed.epoch, progress._feed.index, *stream_position()],
            "settings": self._all_settings(progress),
            "losses": encode_array(progress.losses, "training:losses", tensors),
            "optimizer": {name: encode_array(leaf, name, tensors) for name, leaf in zip(names, leaves)},
            "early_stopping": [
                [encode_array(array, f"training:stopping:{n}:{i}", tensors) for i, array in enumerate(record)]
                for n, record in enumerate(stopper._record(progress) for stopper in _stoppers(progress))
            ],
        }
        write_file(self.path, tensors, document)

    def _restore(self, progress: Progress) -> int:
        """Go on from the file, unless another `Checkpoint` has restored a later step. Returns the file's step."""
        model, state = progress.model, progress.trainer.optimizer_state
        # The other processes need only arrays of the right shapes to receive the first one's into.
        run = _Run(model, jax.tree.leaves(state), progress.losses, [0] * 5, [])
        if jax.process_index() == 0:
            run = self._read(progress, model, _named_leaves(state)[0])
        step, epoch, index, *stream = from_first(np.array(run.position, np.int64)).tolist()
        if step < progress.step:
            return step
        flat = flatten(run.model)
        arrays, leaves, losses = from_first((flat.arrays, run.optimizer, np.resize(run.losses, step)))
        progress.trainer.restore(unflatten(flat.layout, arrays), leaves, step)
        progress._feed.epoch, progress._feed.index = epoch, index
        progress.step, progress.stopped, progress._losses = step, False, [losses]
        resume_stream(*stream)
        records = iter(run.early_stopping)
        for stopper in _stoppers(progress):
            stopper._start_at(step)
            # Every process must read the model here, since that gathers it.
            fresh = stopper._record(progress)
            stopper._resume(progress, from_first(next(records, fresh)))
        return step

    def _read(self, progress: Progress, like: Any, names: list[str]) -> _Run:
        tensors, document = contents = read_file(self.path)
        if document is None or "training" not in document:
            raise FormatError(f"{self.path} holds a model but no training state, so there is nothing to resume.")
        with interpreting(self.path):
            training = document["training"]
            saved_settings, position = dict(training["settings"]), list(map(int, training["position"]))
            state = {name: decode_array(entry, tensors) for name, entry in training["optimizer"].items()}
            losses = decode_array(training["losses"], tensors)
            records = [[decode_array(entry, tensors) for entry in one] for one in training.get("early_stopping", [])]
            saved_views = _views(decode(tensors, document))
        settings = self._all_settings(progress)
        if records and (count := len(_stoppers(progress))):
            name = "the number of EarlyStopping callbacks"
            saved_settings[name], settings[name] = len(records), count
        for name in settings | saved_settings:
            if (was := saved_settings.get(name)) != settings.get(name):
                raise ValueError(f"Cannot resume from {self.path}: {name} was {was}, not {settings.get(name)}.")
        model = model_from(self.path, contents, like)
        # The optimiser's state lies as the arrays are stored, which a tie made from its other end would transpose.
        if list(state) != names or _views(flatten(model)) != saved_views:
            raise ValueError(f"Cannot resume from {self.path}: it was written with another optimiser or model.")
        return _Run(model, list(state.values()), losses, position, records)

    def _all_settings(self, progress: Progress) -> dict[str, Any]:
        return json.loads(json.dumps({**self._settings, **progress._feed.identity()}))


def _views(flat: Flat) -> dict[str, Any]:
    return {path: view for index, path in enumerate(flat.layout.paths) if (view := flat.layout.view(index))}


def _stoppers(progress: Progress) -> list[EarlyStopping]:
    return [callback for callback in progress._callbacks if isinstance(callback, EarlyStopping)]


def _named_leaves(state: Any) -> tuple[list[str], list[Any]]:
    pairs = jax.tree.leaves_with_path(state)
    names = [
        f"training:{n}:{jax.tree_util.keystr(path, simple=True, separator='.')}" for n, (path, _) in enumerate(pairs)
    ]
    return names, [leaf for _, leaf in pairs]
