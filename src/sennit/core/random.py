"""Randomness: the stream from which layers draw their first weights, and the random state that a layer keeps."""

import threading

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import concrete

RANDOM_STATE_SIZE = 4

_lock = threading.Lock()
_seed = 0
_draws = 0
_clones = 0


def seed(n: int) -> None:
    """Restart the stream that layers and trainers draw from when they are given no `key=`.

    A program starts as after `seed(0)`. Threads share the stream, and never get the same draw.

    Args:
        n: Any integer.

    Example:
        >>> sn.seed(1)
        >>> first = sn.Dense(2, 2)
        >>> sn.seed(1)
        >>> bool((sn.Dense(2, 2).weight == first.weight).all())
        True
    """
    resume_stream(int(n), 0)


def stream_position() -> tuple[int, int]:
    with _lock:
        return _seed, _draws


def resume_stream(seed: int, draws: int) -> None:
    global _seed, _draws, _clones
    with _lock:
        _seed, _draws, _clones = seed, draws, 0


def next_key(key: jax.Array | None = None) -> jax.Array:
    """`key` if there is one, or else the next of the stream."""
    global _draws
    if key is not None:
        return key
    with _lock:
        seed, draw = _seed, _draws
        _draws += 1
    return jax.random.fold_in(jax.random.key(seed), draw)


def random_state(key: jax.Array) -> jax.Array:
    """64 random bits as four floats, since `jax.grad` refuses integer leaves. float32 holds 16 bits exactly."""
    return jax.random.bits(key, (RANDOM_STATE_SIZE,), jnp.uint16).astype(jnp.float32)


def key_of(state: jax.Array) -> jax.Array:
    halves = state.astype(jnp.uint32)
    return jax.random.wrap_key_data(halves[:2] << 16 | halves[2:], impl="threefry2x32")


@jax.jit
def branched(states: jax.Array, branch: int | jax.Array) -> jax.Array:
    """For each random state along the last axis, the start of an unrelated stream."""

    def branch_one(state: jax.Array, number: jax.Array) -> jax.Array:
        # The top bit keeps these apart from the keys that `split` gives.
        return random_state(jax.random.fold_in(key_of(state), number | jnp.uint32(1 << 31)))

    rows = states.reshape(-1, RANDOM_STATE_SIZE)
    numbers = jnp.broadcast_to(jnp.asarray(branch, jnp.uint32), len(rows))
    return jax.vmap(branch_one)(rows, numbers).reshape(states.shape).astype(states.dtype)


def branched_for_a_clone(states: jax.Array) -> jax.Array:
    """Clones are counted apart from the draws, so that making one changes no later layer's weights."""
    global _clones
    with _lock:
        _clones += 1
        number = _clones
    return branched(states, (1 << 24) + number)


def made_distinct(states: list[jax.Array]) -> list[jax.Array]:
    """The random states, with each one that repeats an earlier one moved to a stream of its own.

    Copies of a layer, however they were made, would otherwise all drop the same values.
    """
    counts = [state.size // RANDOM_STATE_SIZE for state in states]
    if sum(counts) < 2:
        return states
    known = [concrete(jnp.asarray(state)) for state in states]
    if all(state is not None for state in known):
        # On the host, since the states may lie on several devices.
        rows = np.concatenate([np.reshape(jax.device_get(state), (-1, RANDOM_STATE_SIZE)) for state in known])
        repeats = np.tril((rows[:, None] == rows[None]).all(-1), -1).any(1)
        if not repeats.any():
            return states
    else:
        joined = jnp.concatenate([state.reshape(-1, RANDOM_STATE_SIZE) for state in states])
        repeats = jnp.tril((joined[:, None] == joined[None]).all(-1), -1).any(1)  # type: ignore[assignment]
    result, start = [], 0
    for state, count in zip(states, counts):
        is_repeat = repeats[start : start + count].reshape(*state.shape[:-1], 1)
        result.append(jnp.where(is_repeat, branched(state, np.arange(start, start + count)), state))
        start += count
    return result
