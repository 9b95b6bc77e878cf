"""What a checkpoint holds: a model file, with all that `train` needs to go on under the key "training"."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sennit.core.random import resume_stream, stream_position
from sennit.core.traversal import Flat, flatten
from sennit.core.types import PyTree
from sennit.files.container import FormatError, interpreting
from sennit.files.encoding import decode, decode_array, encode, encode_array
from sennit.files.models import model_from, read_for
from sennit.files.structure import leaf_paths
from sennit.training.callbacks import Callback, parts_of
from sennit.training.progress import Progress
from sennit.training.saved_states import Resumable, StateReader, StateWriter, resumables_by_kind

Tensors = dict[str, np.ndarray]


def contents_of(progress: Progress[Any], settings: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the document of a checkpoint. Every process must call this, since it may gather the model."""
    tensors, document = encode(flatten(progress.trainer.model))
    writer = StateWriter(tensors)
    document["training"] = {
        "state": {name: _encode_field(name, tree, tensors) for name, tree in progress.trainer.state.items()},
        "epoch": progress.feed.epoch,
        "batch": progress.feed.index,
        "random_stream": stream_position(),
        "settings": _all_settings(progress, settings),
        "history": writer.write(progress.history.state(), "The loss"),
        "validation": writer.write(progress.validation.state(), "The loss"),
        "data": writer.write(progress.feed.data_state(), "The data"),
        "callbacks": {
            kind: [writer.write(callback.state(), kind) for callback in callbacks]
            for kind, callbacks in _resumable_callbacks(progress).items()
        },
    }
    return tensors, document


class SavedRun:
    """A checkpoint that has been read. The first process reads it, and hands it to the others."""

    def __init__(self, path: Path, like: PyTree) -> None:
        self._path = path
        self._contents = read_for(path, like, to_resume=True)
        tensors, document = self._contents
        if document is None or "training" not in document:
            raise FormatError(f"{path} holds a model but no training state, so there is nothing to resume.")
        with interpreting(path):
            training = document["training"]
            fields = training["state"].items()
            self._state = {name: [decode_array(entry, tensors) for entry in entries] for name, entries in fields}
            self._paths = {name: [entry["path"] for entry in entries] for name, entries in fields}
            (self.step,) = map(int, self._state["step"])
            self._position = int(training["epoch"]), int(training["batch"])
            self._stream = list(map(int, training["random_stream"]))
            self._settings = dict(training["settings"])
            self._entries = {name: training[name] for name in ("history", "validation", "data")}
            self._callbacks = dict(training["callbacks"])
            self._views = _views(decode(tensors, document, flatten(like).layout))

    def require_match(self, progress: Progress[Any], settings: dict[str, Any]) -> None:
        """Refuse a run for which the file would mean something else."""
        saved, current = dict(self._settings), _all_settings(progress, settings)
        for kind, callbacks in _resumable_callbacks(progress).items():
            if kind in self._callbacks:
                name = f"the number of {kind} callbacks"
                saved[name], current[name] = len(self._callbacks[kind]), len(callbacks)
        for name in current | saved:
            was, now = saved.get(name), current.get(name)
            if was != now:
                raise ValueError(f"Cannot resume from {self._path}: {name} was {was}, not {now}.")
        self._model = model_from(self._path, self._contents, progress.model)
        shapes = progress.trainer.state_shapes
        is_same_state = all(
            self._paths[name] == leaf_paths(shapes[name]) for name in self._paths.keys() & shapes.keys()
        )
        # The optimiser's state lies as the arrays are stored, which a tie made from its other end would transpose.
        if not is_same_state or _views(flatten(self._model)) != self._views:
            raise ValueError(f"Cannot resume from {self._path}: it was written with another optimiser or model.")

    def restore(self, progress: Progress[Any]) -> None:
        """Put the run where it was. `require_match` comes first."""
        trainer, feed = progress.trainer, progress.feed
        in_use = trainer.state_shapes
        trainer.restore_state(self._model, {name: tree for name, tree in self._state.items() if name in in_use})
        progress.step, progress.stopped = self.step, False
        reader = StateReader(self._contents.tensors, self._model)
        progress.history.restore(reader.read(self._entries["history"], None, "The loss"))
        progress.validation.restore(reader.read(self._entries["validation"], None, "The loss"))
        feed.restore(*self._position, reader.read(self._entries["data"], feed.data_state(), "The data"))
        resume_stream(*self._stream)
        for callback in progress.callbacks:
            if isinstance(callback, Callback):
                callback.reset_for(progress)
        for kind, resumables in _resumable_callbacks(progress).items():
            for resumable, entry in zip(resumables, self._callbacks.get(kind, [])):
                resumable.restore(reader.read(entry, resumable.state(), kind))


def _resumable_callbacks(progress: Progress[Any]) -> dict[str, list[Resumable]]:
    return resumables_by_kind(part for callback in progress.callbacks for part in parts_of(callback))


def _all_settings(progress: Progress[Any], settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({**settings, **progress.feed.identity()}))


def _views(flat: Flat) -> dict[str, Any]:
    return {path: view for index, path in enumerate(flat.layout.paths) if (view := flat.layout.view(index))}


def _encode_field(name: str, tree: PyTree, tensors: Tensors) -> list[dict[str, Any]]:
    return [
        {"path": path, **encode_array(leaf, f"training:{name}:{number}:{path}", tensors)}
        for number, (path, leaf) in enumerate(zip(leaf_paths(tree), jax.tree.leaves(tree)))
    ]
