"""What a checkpoint holds: a model file, with all that `train` needs to go on under the key "training"."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sennit.core.random import resume_stream, stream_position
from sennit.core.traversal import Flat, flatten
from sennit.core.types import PyTree
from sennit.devices.processes import from_first, text_from_first
from sennit.files.container import Contents, FormatError, interpreting, read_file
from sennit.files.encoding import decode, decode_array, encode, encode_array
from sennit.files.models import model_from
from sennit.training.callbacks import parts_of
from sennit.training.progress import History, Progress
from sennit.training.saved_states import Resumable, StateReader, StateWriter, resumables_by_kind
from sennit.training.state import StepOutput

Tensors = dict[str, np.ndarray]


def contents_of(progress: Progress[Any], settings: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the document of a checkpoint. Every process must call this, since it gathers the model."""
    trainer = progress.trainer
    tensors, document = encode(flatten(trainer.model))
    optimizer = _named_leaves(trainer.optimizer_state)
    writer = StateWriter(tensors)
    feed = progress._feed.state()
    document["training"] = {
        "position": [int(progress.step), feed["epoch"], feed["index"], *stream_position()],
        "settings": _all_settings(progress, settings),
        "losses": encode_array(progress.losses, "training:losses", tensors),
        "optimizer": {name: encode_array(leaf, name, tensors) for name, leaf in optimizer.items()},
        "metrics": writer.write(progress.metrics, "The loss"),
        "key": writer.write(trainer.key, "Trainer"),
        "data": writer.write(feed["data"], "The data"),
        "callbacks": {
            kind: [writer.write(callback.state(), kind) for callback in callbacks]
            for kind, callbacks in _resumable_callbacks(progress).items()
        },
    }
    return tensors, document


class SavedRun:
    """A checkpoint that has been read. The first process reads it, and hands it to the others."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._contents = _read_for_all(path)
        tensors, document = self._contents
        if document is None or "training" not in document:
            raise FormatError(f"{path} holds a model but no training state, so there is nothing to resume.")
        with interpreting(path):
            training = document["training"]
            self.step, self._epoch, self._index, *self._stream = map(int, training["position"])
            self._settings = dict(training["settings"])
            self._optimizer = {name: decode_array(entry, tensors) for name, entry in training["optimizer"].items()}
            self._losses = decode_array(training["losses"], tensors)
            self._views = _views(decode(tensors, document))
            self._entries = {name: training.get(name) for name in ("metrics", "key", "data")}
            self._callbacks = {**_former_early_stopping(training, tensors), **training.get("callbacks", {})}

    def require_match(self, progress: Progress[Any], settings: dict[str, Any]) -> None:
        """Refuse a run for which the file would mean something else."""
        saved, current = dict(self._settings), _all_settings(progress, settings)
        for kind, callbacks in _resumable_callbacks(progress).items():
            if self._callbacks.get(kind):
                name = f"the number of {kind} callbacks"
                saved[name], current[name] = len(self._callbacks[kind]), len(callbacks)
        for name in current | saved:
            was, now = saved.get(name), current.get(name)
            if was != now:
                raise ValueError(f"Cannot resume from {self._path}: {name} was {was}, not {now}.")
        self._model = model_from(self._path, self._contents, progress.model)
        is_same_optimizer = list(self._optimizer) == list(_named_leaves(progress.trainer._engine.specs.optimizer))
        # The optimiser's state lies as the arrays are stored, which a tie made from its other end would transpose.
        if not is_same_optimizer or _views(flatten(self._model)) != self._views:
            raise ValueError(f"Cannot resume from {self._path}: it was written with another optimiser or model.")

    def restore(self, progress: Progress[Any]) -> None:
        """Put the run where it was. `require_match` comes first."""
        reader = StateReader(self._contents[0], self._model)
        key = reader.read(self._entries["key"], None, "Trainer")
        progress.trainer.restore(self._model, list(self._optimizer.values()), self.step, key)
        progress.step, progress.stopped = self.step, False
        progress._history = History()
        progress._history.add(StepOutput(self._losses, reader.read(self._entries["metrics"], None, "The loss") or {}))  # type: ignore[arg-type]
        data = reader.read(self._entries["data"], progress._feed.state()["data"], "The data")
        progress._feed.restore({"epoch": self._epoch, "index": self._index, "data": data})
        resume_stream(*self._stream)
        for callback in progress._callbacks:
            callback._start(progress)
        for kind, resumables in _resumable_callbacks(progress).items():
            for resumable, entry in zip(resumables, self._callbacks.get(kind, [])):
                resumable.restore(reader.read(entry, resumable.state(), kind))


def _read_for_all(path: Path) -> Contents:
    if jax.process_count() == 1:
        return read_file(path)
    tensors, document = read_file(path) if jax.process_index() == 0 else ({}, None)
    shapes = {name: [array.shape, array.dtype.name] for name, array in tensors.items()}
    shapes, document = json.loads(text_from_first(json.dumps([shapes, document])))
    if jax.process_index() != 0:
        tensors = {name: np.zeros(shape, jax.numpy.dtype(dtype)) for name, (shape, dtype) in shapes.items()}
    return Contents(from_first(tensors), document)


def _resumable_callbacks(progress: Progress[Any]) -> dict[str, list[Resumable]]:
    return resumables_by_kind(part for callback in progress._callbacks for part in parts_of(callback))


def _all_settings(progress: Progress[Any], settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({**settings, **progress._feed.identity()}))


def _views(flat: Flat) -> dict[str, Any]:
    return {path: view for index, path in enumerate(flat.layout.paths) if (view := flat.layout.view(index))}


def _named_leaves(state: PyTree) -> dict[str, Any]:
    return {
        f"training:{number}:{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf
        for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(state))
    }


def _former_early_stopping(training: dict[str, Any], tensors: Tensors) -> dict[str, list[Any]]:
    """The first release stored each `EarlyStopping` as its three numbers in one array, then its model's arrays."""

    def entries() -> Iterator[Any]:
        for numbers, *arrays in training.get("early_stopping", []):
            best, waited, checked = decode_array(numbers, tensors).tolist()
            model = [{"array": array} for array in arrays if best < math.inf]
            fields = {"best": {"float": repr(best)}, "waited": int(waited), "checked": int(checked)}
            yield {"dict": [*fields.items(), ("arrays", {"list": model})]}

    return {"EarlyStopping": list(entries())}
