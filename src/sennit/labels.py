"""Between labels of any kind and one-hot vectors."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import concrete, is_traced
from sennit.core.param import value_of

Classes = int | Iterable[Any]


def onehot(labels: Any, classes: Classes, *, dtype: Any = float) -> jax.Array:
    """One-hot vectors on a new last axis, in the order of `classes`. An integer `n` means `range(n)`.

    A label that is not among the classes is a `ValueError`. Under `jit` or `vmap`, which cannot raise,
    it gives a row of NaN.

    >>> sn.onehot(["dog", "cat"], ["cat", "dog", "eel"]).tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """
    known, labels = _listed("onehot", classes), value_of(labels)
    if not is_traced(labels):
        positions = _positions(labels, {label: index for index, label in enumerate(known)})
        return jax.nn.one_hot(np.asarray(positions, np.int32), len(known), dtype=dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError("onehot: under jit an unknown label is marked with NaN, so dtype must be floating.")
    matches = labels[..., None] == jnp.expand_dims(_numeric("onehot", known), range(labels.ndim))
    return jnp.where(matches.any(-1, keepdims=True), matches.astype(dtype), jnp.nan)


def onecold(scores: Any, classes: Classes | None = None) -> Any:
    """The class with the highest score along the last axis: its index, or its label if `classes` lists them.

    Labels come as a NumPy array, since JAX has no strings. NaN scores are a `ValueError` outside `jit`.

    >>> sn.onecold(jnp.array([[0.1, 0.7, 0.2]]), ["cat", "dog", "eel"]).tolist()
    ['dog']
    """
    scores = value_of(scores)
    # NumPy scores stay there: rounding to float32 could make two of them equal.
    scores = scores if isinstance(scores, np.ndarray) else jnp.asarray(scores)
    known = None if classes is None else _listed("onecold", classes)
    if scores.ndim == 0 or (known is not None and scores.shape[-1] != len(known)):
        count = "the" if known is None else len(known)
        raise ValueError(f"onecold needs {count} classes on the last axis, got scores of shape {scores.shape}.")
    if not is_traced(scores) and np.isnan(np.asarray(scores)).any():
        raise ValueError("onecold: the scores hold NaN, so no class has the highest.")
    winners = jnp.asarray(scores.argmax(-1))
    if known is None or isinstance(classes, int | np.integer):
        return winners
    if concrete(winners) is None:
        return _numeric("onecold", known)[winners]
    # NumPy would turn mixed labels into strings, and tuples into an axis.
    is_plain = len(set(map(type, known))) == 1 and isinstance(known[0], str | Real)
    return (np.array(known) if is_plain else np.fromiter(known, object))[np.asarray(winners)]


def _listed(function: str, classes: Any) -> list[Any]:
    if isinstance(classes, set | frozenset):
        raise TypeError(f"{function}: classes must have an order, which a set lacks. Pass sorted(classes).")
    classes = _plain(classes)
    known = list(range(classes)) if isinstance(classes, int) else [_plain(label) for label in classes]
    if not known or len(set(known)) != len(known):
        raise ValueError(f"{function}: classes must be one or more distinct labels, got {classes!r}.")
    return known


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _positions(labels: Any, index: dict[Any, int]) -> Any:
    if hasattr(labels, "__array__"):
        array = np.asarray(labels)
        if array.dtype == object:
            return _positions(array.tolist(), index)
        distinct, inverse = np.unique(array, return_inverse=True)
        return np.array(_positions(distinct.tolist(), index), np.int32)[inverse].reshape(array.shape)
    try:
        return index[labels]
    except (KeyError, TypeError):
        pass
    is_label = isinstance(labels, str | bytes) or (isinstance(labels, tuple) and tuple in map(type, index))
    if isinstance(labels, Iterable) and not is_label:
        return [_positions(label, index) for label in labels]
    shown = ", ".join(map(repr, list(index)[:10])) + (", ..." if len(index) > 10 else "")
    raise ValueError(f"onehot: the label {labels!r} is not among the {len(index)} classes {shown}.")


def _numeric(function: str, known: list[Any]) -> jax.Array:
    if not all(isinstance(label, Real) for label in known):
        raise TypeError(f"{function}: under jit the classes must be numbers. Call it outside the compiled function.")
    return jnp.asarray(np.array(known))
