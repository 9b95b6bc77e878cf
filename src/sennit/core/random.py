"""The stream of keys from which layers draw their first weights."""

import itertools

import jax

_seed = 0
_draws = itertools.count()


def seed(n: int) -> None:
    """Restart the stream that layers draw from when they are given no `key=`. It starts as `seed(0)`."""
    global _seed, _draws
    _seed, _draws = int(n), itertools.count()


def next_key(key: jax.Array | None = None) -> jax.Array:
    """`key` if there is one, or else the next of the stream."""
    return jax.random.fold_in(jax.random.key(_seed), next(_draws)) if key is None else key
