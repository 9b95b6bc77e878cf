"""The `training` part of a checkpoint of format 1, in today's form. `docs/format.md` describes that form."""

import math
from typing import Any

import numpy as np

from sennit.files.container import JsonObject, Tensors
from sennit.files.encoding import decode_array, encode_array

_STOPPING_FIELDS = {"best", "waited", "checked", "arrays"}


def migrate_checkpoint(tensors: Tensors, document: JsonObject) -> tuple[Tensors, JsonObject]:
    """The tensors and the document as they would be written today. The arguments are left as they are.

    The first release wrote no `metrics`, `key`, `data` or `callbacks`, and had `early_stopping`.
    """
    old, tensors = document["training"], dict(tensors)
    step, epoch, batch, *random_stream = old["position"]

    def new_entry(name: str, array: np.ndarray) -> JsonObject:
        return encode_array(array, f"training:migrated:{name}", tensors)

    state = {
        "optimizer": [{"path": name.split(":", 2)[2], **entry} for name, entry in old["optimizer"].items()],
        "step": [{"path": "", **new_entry("step", np.array(step, np.int32))}],
    }
    if key := old.get("key"):  # The tensor is the key's data, which is what the trainer's state holds.
        state["key"] = [{"path": "", "tensor": key["array"]["tensor"], "numpy": False}]

    callbacks = {kind: _with_aims(states) for kind, states in old.get("callbacks", {}).items()}
    if records := old.get("early_stopping"):
        callbacks["EarlyStopping"] = [_early_stopping(record, tensors) for record in records]
    validation = _take_validation(callbacks)
    if validation is None:
        steps, losses = new_entry("steps", np.zeros(0, int)), new_entry("losses", np.zeros(0, np.float32))
        validation = _dict(steps=_array(steps), losses=_array(losses), metrics=_dict())

    training = {
        "state": state,
        "epoch": epoch,
        "batch": batch,
        "random_stream": random_stream,
        "settings": old["settings"],
        "history": _dict(losses=_array(old["losses"]), metrics=old.get("metrics", _dict())),
        "validation": validation,
        "data": old.get("data"),
        "callbacks": callbacks,
    }
    return tensors, {**document, "training": training}


def _take_validation(callbacks: JsonObject) -> JsonObject | None:
    """Validation results were the first state of the kind `Validation`, which a user's class may share."""
    first, *others = callbacks.get("Validation", [None])
    if _keys(first) != {"steps", "losses", "metrics"}:
        return None
    del callbacks["Validation"]
    if others:
        callbacks["Validation"] = others
    return first


def _early_stopping(record: list[JsonObject], tensors: Tensors) -> JsonObject:
    """From three numbers in one array, followed by the best model's arrays."""
    numbers, *arrays = record
    best, waited, checked = decode_array(numbers, tensors).tolist()
    model = {"list": [_array(entry) for entry in arrays if best < math.inf]}
    return _dict(aim=None, best={"float": repr(best)}, waited=int(waited), checked=int(checked), arrays=model)


def _with_aims(state: Any) -> Any:
    """`EarlyStopping` did not record what it watched. A subclass may keep that state anywhere within its own."""
    if isinstance(state, list):
        return list(map(_with_aims, state))
    if _keys(state) >= _STOPPING_FIELDS:
        return {"dict": [["aim", None], *state["dict"]]}
    return {name: _with_aims(part) for name, part in state.items()} if isinstance(state, dict) else state


def _keys(state: Any) -> set[str]:
    pairs = state.get("dict", []) if isinstance(state, dict) else []
    return {key for key, _ in pairs if isinstance(key, str)}


def _dict(**states: Any) -> JsonObject:
    return {"dict": [list(pair) for pair in states.items()]}


def _array(entry: JsonObject) -> JsonObject:
    return {"array": entry, "scalar": False}
