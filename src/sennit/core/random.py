"""The stream of keys from which layers draw their first weights."""

import jax

_seed = 0
_draws = 0


def seed(n: int) -> None:
    """Restart the stream that layers draw from when they are given no `key=`. It starts as `seed(0)`."""
    resume_stream(int(n), 0)


def stream_position() -> tuple[int, int]:
    return _seed, _draws


def resume_stream(seed: int, draws: int) -> None:
    global _seed, _draws
    _seed, _draws = seed, draws


def next_key(key: jax.Array | None = None) -> jax.Array:
    """`key` if there is one, or else the next of the stream."""
    if key is not None:
        return key
    resume_stream(_seed, _draws + 1)
    return jax.random.fold_in(jax.random.key(_seed), _draws - 1)
