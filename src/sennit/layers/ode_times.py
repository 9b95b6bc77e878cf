"""The times of an ODE: when it saves its state, when inputs overwrite it, and the legs in between."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Two roundings to float32: `0.7`, `7 * 0.1` and an entry of `jnp.linspace` are all meant as one time.
_SAME_TIME = 2.0**-22


class Legs(NamedTuple):
    """The time span cut at the overwrites, with equally many saves in each leg so that one loop runs them all."""

    starts: np.ndarray
    """When each leg starts."""
    saves: np.ndarray
    """For each leg, the save times strictly inside it, padded with its end, which is always last."""
    rows: np.ndarray
    """Where each save time lies among the initial state and then the saves of all legs."""


def cut_into_legs(t0: float, input_times: Sequence[float], save_times: Sequence[float], dtype: np.dtype) -> Legs:
    """The legs from `t0` to the last save, with times of this dtype."""
    edges = np.unique([t0, *input_times, save_times[-1]])
    if (np.diff(edges.astype(dtype)) <= 0).any():
        raise ValueError(f"ODE: {dtype} cannot tell the times {edges.tolist()} apart. Shift them or use float64.")
    times = np.array(save_times)
    inside = [times[(start < times) & (times < end)] for start, end in itertools.pairwise(edges)]
    width = max(map(len, inside)) + 1
    saves = np.repeat(edges[1:, None], width, axis=1)
    for leg, leg_times in enumerate(inside):
        saves[leg, : len(leg_times)] = leg_times
    # The last match for a leg's end is the one that shows the overwrite.
    rows = np.searchsorted([t0, *saves.ravel()], times, side="right") - 1
    return Legs(edges[:-1].astype(dtype), saves.astype(dtype), rows)


def checked_times(name: str, times: Sequence[float], t0: float) -> tuple[float, ...]:
    """The argument `name` of an ODE, if it is a sequence of increasing, finite times from `t0` on."""
    array = np.asarray(times, float)
    is_sequence = array.ndim == 1 and np.isfinite([t0, *array]).all()
    if not is_sequence or (np.diff(array) <= 0).any() or (array < t0).any():
        raise ValueError(f"ODE: {name} must be a sequence of increasing, finite times from t0={t0} on, got {times!r}.")
    return tuple(array.tolist())


def snapped(time: float, input_times: Sequence[float], t0: float) -> float:
    """The input time that `time` equals but for rounding, which must not decide on which side of it a save falls."""
    nearest = min(input_times, key=lambda other: abs(other - time), default=time)
    return nearest if abs(nearest - time) <= _SAME_TIME * (nearest - t0) else time
