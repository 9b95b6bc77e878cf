"""Between labels of any kind and one-hot vectors."""

from collections.abc import Hashable, Iterable
from numbers import Real
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sennit.core.arrays import X64_SWITCH, concrete, is_traced, refuse_mask
from sennit.core.param import value_of
from sennit.core.types import ArrayInput

Classes: TypeAlias = int | Iterable[Hashable]
"""The distinct labels in order. An integer `n` means `range(n)`."""

Labels: TypeAlias = Any
"""One label of any hashable kind, or an array or nested lists of them."""

_MOST_SHOWN = 10


def onehot(labels: Labels, classes: Classes, *, dtype: DTypeLike = float) -> Array:
    """Turn labels into vectors with a one at their class and zeros elsewhere.

    A label that is not among the classes is a `ValueError`. Under `jit` or `vmap`, which cannot raise, it gives a
    row of NaN.

    Args:
        labels: A label, or an array or nested lists of them, of shape `(...)`.
        classes: The distinct labels in order. An integer `n` means `range(n)`.
        dtype: The dtype of the result. Under `jit` it must be floating.

    Returns:
        An array of shape `(..., classes)`.

    Example:
        >>> sn.onehot(["dog", "cat"], ["cat", "dog", "eel"]).tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """
    known = _listed("onehot", classes)
    labels = value_of(labels)
    if not is_traced(labels):
        positions = _positions(labels, {label: position for position, label in enumerate(known)})
        return jax.nn.one_hot(np.asarray(positions, np.int32), len(known), dtype=dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError("onehot: under jit an unknown label is marked with NaN, so dtype must be floating.")
    matches = labels[..., None] == jnp.expand_dims(_numeric("onehot", known), range(labels.ndim))
    return jnp.where(matches.any(-1, keepdims=True), matches.astype(dtype), jnp.nan)


def onecold(scores: ArrayInput, classes: Classes | None = None) -> Array | np.ndarray:
    """Find the class with the highest score.

    Args:
        scores: An array of shape `(..., classes)`. Outside `jit`, NaN is a `ValueError`.
        classes: The distinct labels in order.

    Returns:
        An array of shape `(...)`: the winners' indices, or their labels if `classes` lists them. Outside `jit`
        labels come as a NumPy array, since JAX has no strings.

    Example:
        >>> sn.onecold(jnp.array([[0.1, 0.7, 0.2]]), ["cat", "dog", "eel"]).tolist()
        ['dog']
    """
    # NumPy scores stay there: rounding to float32 could make two of them equal.
    array = scores if isinstance(scores, np.ndarray) else jnp.asarray(value_of(scores))
    known = None if classes is None else _listed("onecold", classes)
    if array.ndim == 0 or (known is not None and array.shape[-1] != len(known)):
        count = "the" if known is None else len(known)
        raise ValueError(f"onecold needs {count} classes on the last axis, got scores of shape {array.shape}.")
    if not is_traced(array) and np.isnan(np.asarray(array)).any():
        raise ValueError("onecold: the scores hold NaN, so no class has the highest.")
    winners = jnp.asarray(array.argmax(-1))
    if known is None or isinstance(classes, int | np.integer):
        return winners
    if concrete(winners) is None:
        return _numeric("onecold", known)[winners]
    return _label_array(known)[np.asarray(winners)]


def _listed(function: str, classes: Classes) -> list[Hashable]:
    if isinstance(classes, set | frozenset):
        raise TypeError(f"{function}: classes must have an order, which a set lacks. Pass sorted(classes).")
    classes = _plain(classes)
    known: list[Hashable] = list(range(classes) if isinstance(classes, int) else map(_plain, classes))
    if not known or len(set(known)) != len(known):
        raise ValueError(f"{function}: classes must be one or more distinct labels, got {classes!r}.")
    return known


def _plain(value: Any) -> Any:
    """Python's own numbers and lists in place of NumPy's or JAX's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _positions(labels: Labels, position_of: dict[Hashable, int]) -> ArrayInput:
    """The position of each label among the classes, nested as the labels are."""
    if hasattr(labels, "__array__"):
        refuse_mask(labels)
        array = np.asarray(labels)
        if array.dtype == object:
            return _positions(array.tolist(), position_of)
        distinct, inverse = np.unique(array, return_inverse=True)
        return np.array(_positions(distinct.tolist(), position_of), np.int32)[inverse].reshape(array.shape)
    try:
        return position_of[labels]
    except (KeyError, TypeError):
        pass
    is_tuple_label = isinstance(labels, tuple) and tuple in map(type, position_of)
    if isinstance(labels, Iterable) and not isinstance(labels, str | bytes) and not is_tuple_label:
        return [_positions(label, position_of) for label in labels]
    shown = ", ".join(map(repr, list(position_of)[:_MOST_SHOWN]))
    if len(position_of) > _MOST_SHOWN:
        shown += ", ..."
    raise ValueError(f"onehot: the label {labels!r} is not among the {len(position_of)} classes {shown}.")


def _label_array(known: list[Hashable]) -> np.ndarray:
    # NumPy would turn mixed labels into strings, and tuples into an axis.
    is_plain = len(set(map(type, known))) == 1 and isinstance(known[0], str | Real)
    return np.array(known) if is_plain else np.fromiter(known, object)


def _numeric(function: str, known: list[Hashable]) -> Array:
    """The classes as an array that traced labels can be compared with."""
    if not all(issubclass(kind, Real) for kind in set(map(type, known))):
        raise TypeError(f"{function}: under jit the classes must be numbers. Call it outside the compiled function.")
    exact = np.array(known)
    narrowed = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
    if exact.dtype.kind in "iu" and (narrowed != exact).any():
        raise ValueError(
            f"{function}: under jit the classes must fit {narrowed.dtype}. Renumber them, or {X64_SWITCH}."
        )
    return jnp.asarray(narrowed)
