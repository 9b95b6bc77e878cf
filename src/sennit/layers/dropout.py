"""Dropout, with its own stream of random numbers."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.random import for_each_element, key_of, next_key, random_state
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.layers.weights import require_unstacked


class Dropout(Module):
    """In training mode, zero each value with probability p and scale the rest: y = x · kept / (1 − p).

    Each call advances the layer's random state, so it needs `sn.apply` or a `Trainer`, unless it is given a `key=` of
    its own. Under `vmap`, each element gets its own mask. If a `jit`, `scan` or `checkpoint` lies in between, that
    needs an input that is mapped, and raises otherwise.

    Args:
        p: The probability of dropping a value.
        shared_axes: Axes along which one decision holds. `(1, 2)` drops whole channels of images.
        key: Starts the layer's stream of masks. By default it comes from `sn.seed`'s stream.

    Example:
        >>> y, layer = sn.apply(sn.trainmode(sn.Dropout(0.5)), jnp.ones(100))
        >>> sorted(set(y.tolist()))
        [0.0, 2.0]
    """

    _random_field = "random_state"

    def __init__(self, p: float, *, shared_axes: int | Sequence[int] = (), key: jax.Array | None = None) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: p is the probability of dropping a value, from 0 to 1, but got {p!r}.")
        if not isinstance(shared_axes, Sequence):
            shared_axes = [shared_axes]
        self.random_state = State(random_state(next_key(key)), full_precision=True)
        self.p = float(p)
        self.shared_axes = tuple(map(operator.index, shared_axes))
        self.training = False

    def __call__(self, x: ArrayInput, *, key: jax.Array | None = None) -> jax.Array:
        """Drop values.

        Args:
            x: An array of any shape.
            key: Draw the mask from this, and leave the layer's random state alone.

        Returns:
            An array like `x`; in test mode, `x` itself.
        """
        x = on_device_of(x, self.random_state)
        if not all(-x.ndim <= axis < x.ndim for axis in self.shared_axes):
            raise ValueError(f"Dropout has shared_axes={self.shared_axes}, which shape {x.shape} does not have.")
        if not self.training or self.p == 0:
            return x
        if key is None:
            key = self._draw(x)
        shared = {axis % x.ndim for axis in self.shared_axes}
        shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
        kept = jax.random.uniform(key, shape, jnp.float32) >= self.p
        share_kept = 1 - self.p or 1.0
        return jnp.where(kept, x / share_kept, 0)

    def _draw(self, x: jax.Array) -> jax.Array:
        state = self.random_state.value
        require_unstacked("Dropout", state, 1, "random state")
        self.random_state.value = random_state(jax.random.split(key_of(state))[1])
        return for_each_element(jax.random.split(key_of(state))[0], x)
