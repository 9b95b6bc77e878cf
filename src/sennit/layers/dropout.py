"""Dropout, with its own stream of random numbers."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.random import next_key
from sennit.devices.placement import on_device_of
from sennit.layers.weights import require_unstacked


class Dropout(Module):
    """In training mode, zero each value with probability `p` and scale the rest by `1 / (1 − p)`.

    One decision holds along all of `shared_axes`: `(1, 2)` drops whole channels of images. Each call advances
    the layer's random state, so it needs `sn.apply` or a `Trainer`, unless it is given a `key=` of its own.

    >>> y, layer = sn.apply(sn.trainmode(sn.Dropout(0.5)), jnp.ones(100))
    >>> sorted(set(y.tolist()))
    [0.0, 2.0]
    """

    def __init__(self, p: float, *, shared_axes: int | Sequence[int] = (), key: jax.Array | None = None) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: p is the probability of dropping a value, from 0 to 1, but got {p!r}.")
        self.random_state = State(_new_state(next_key(key)), full_precision=True)
        self.p = float(p)
        self.shared_axes = tuple(
            map(operator.index, shared_axes if isinstance(shared_axes, Sequence) else [shared_axes])
        )
        self.training = False

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        x = on_device_of(x, self.random_state)
        if not all(-x.ndim <= axis < x.ndim for axis in self.shared_axes):
            raise ValueError(f"Dropout has shared_axes={self.shared_axes}, which shape {x.shape} does not have.")
        if not self.training or self.p == 0:
            return x
        if key is None:
            key, following = jax.random.split(_key_of(self.random_state.value))
            self.random_state.value = _new_state(following)
        shared = {axis % x.ndim for axis in self.shared_axes}
        shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
        kept = jax.random.uniform(key, shape, jnp.float32) >= self.p
        return jnp.where(kept, x / (1 - self.p or 1.0), 0)


def _new_state(key: jax.Array) -> jax.Array:
    """64 random bits as four floats, since `jax.grad` refuses integer leaves. float32 holds 16 bits exactly."""
    return jax.random.bits(key, (4,), jnp.uint16).astype(jnp.float32)


def _key_of(state: jax.Array) -> jax.Array:
    require_unstacked("Dropout", state, 1, "random state")
    halves = state.astype(jnp.uint32)
    return jax.random.wrap_key_data(halves[:2] << 16 | halves[2:], impl="threefry2x32")
