"""Randomness: the stream from which layers draw their first weights, and the random state that a layer keeps."""

import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sennit.core.arrays import concrete
from sennit.core.tracing import is_reverse_mode, vmaps_of_tangents

RANDOM_STATE_SIZE = 4
_FIRST_BRANCH_OF_CLONES = 1 << 24
_FIRST_BRANCH_OF_ELEMENTS = 1 << 25

_lock = threading.Lock()
_seed = 0
_draws = 0
_clones = 0


def seed(n: int) -> None:
    """Restart the stream that layers and trainers draw from when they are given no `key=`.

    A program starts as after `seed(0)`. Threads share the stream, and never get the same draw. Under `vmap`
    each element gets its own draw. Compiled code cannot draw, so a layer that is built under `jit` needs `key=`.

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
    if key is not None:
        return key
    key = draw_key()
    # `jax.eval_shape` is traced as `jit` is, so the error has to wait until the key is really needed.
    return for_each_element(key) if concrete(key) is not None else _unusable_key.bind(key)


def draw_key() -> jax.Array:
    """The next key of the stream, which is the same for every element of a `vmap`."""
    global _draws
    with _lock:
        seed, draw = _seed, _draws
        _draws += 1
    return jax.random.fold_in(jax.random.key(seed), draw)


def _refuse_fixed_key(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A layer was built without key= under jit, scan or cond, so every call would give it the same random "
        "numbers. Pass it key=, or build it outside."
    )


_unusable_key = Primitive("sennit_unusable_key")
_unusable_key.def_abstract_eval(lambda key: key)
_unusable_key.def_impl(_refuse_fixed_key)
mlir.register_lowering(_unusable_key, _refuse_fixed_key)


def for_each_element(key: jax.Array, *inputs: jax.Array) -> jax.Array:
    """`key`; but under a `vmap` that does not map it, another key for each element.

    The `vmap` by which `jacfwd` tries each tangent is left out, unless it also maps one of the `inputs`.
    """
    return _element_key.bind(key, *inputs, shared=vmaps_of_tangents())


def _element_key_under_vmap(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, shared: tuple[bool, ...]
) -> tuple[jax.Array, int | None]:
    key = _element_key.bind(*operands, shared=shared[1:])  # For any `vmap` further out.
    is_unmapped = all(dim is None for dim in dims)
    if dims[0] is not None or (is_unmapped and (shared[:1] == (True,) or axis.size == 1)):
        return key, dims[0]
    if is_unmapped and not shared:  # A finished trace cannot tell an ensemble from the vmap of a Jacobian.
        raise RuntimeError(
            "A Dropout inside a jit, scan, cond or checkpoint is under a vmap, or a Jacobian, that does not map its "
            "input, so it cannot tell whether the elements should share a mask. For a mask each, repeat the input "
            "along the mapped axis. For one mask, call the layer with key=, or use sn.testmode."
        )
    fold_in = jnp.vectorize(jax.random.fold_in)
    numbers = _FIRST_BRANCH_OF_ELEMENTS + jnp.arange(axis.size)
    return jax.vmap(fold_in, (None, 0))(key, numbers), 0


def _element_key_under_jvp(
    operands: Sequence[jax.Array], _: Sequence[Any], *, shared: tuple[bool, ...]
) -> tuple[jax.Array, ad.Zero]:
    # Nothing is known yet of a `vmap` that is applied to a finished trace.
    key = _element_key.bind(*operands, shared=shared if shared or is_reverse_mode() else (True,))
    return key, ad.Zero(jax.typeof(key).to_tangent_aval())


# Unlike `jax.custom_batching`, a primitive also hears of a `vmap` that maps none of its operands.
_element_key = Primitive("sennit_element_key")
_element_key.def_abstract_eval(lambda key, *_, shared: key)
_element_key.def_impl(lambda key, *_, shared: key)
mlir.register_lowering(_element_key, lambda _, key, *inputs, shared: [key])
batching.fancy_primitive_batchers[_element_key] = _element_key_under_vmap
ad.primitive_jvps[_element_key] = _element_key_under_jvp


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
    return branched(states, _FIRST_BRANCH_OF_CLONES + number)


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
