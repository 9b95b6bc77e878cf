"""Connection tables: which input channels of a convolution feed which output channels."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.param import Param
from sennit.core.random import draw_key

Table: TypeAlias = Iterable[tuple[int, int]]
"""The `(input, output)` pairs of channels that are connected."""


def full_table(n_in: int, n_out: int) -> list[tuple[int, int]]:
    """Connect every input channel to every output channel.

    Args:
        n_in: The number of input channels.
        n_out: The number of output channels.

    Returns:
        The `n_in·n_out` pairs `(input, output)`, for the `table=` of a convolution.
    """
    require_sizes("full_table", n_in=n_in, n_out=n_out)
    return list(itertools.product(range(n_in), range(n_out)))


def one_to_one_table(n: int) -> list[tuple[int, int]]:
    """Connect each channel to itself.

    Args:
        n: The number of channels.

    Returns:
        The `n` pairs `(channel, channel)`, for the `table=` of a convolution.
    """
    require_sizes("one_to_one_table", n=n)
    return [(channel, channel) for channel in range(n)]


def random_table(n_in: int, n_out: int, fan_in: int, *, key: Array | None = None) -> list[tuple[int, int]]:
    """Connect each output channel to a few input channels, chosen at random.

    Outputs take disjoint groups of inputs, which are shuffled again when they run out.

    Args:
        n_in: The number of input channels.
        n_out: The number of output channels.
        fan_in: How many inputs each output reads.
        key: A random key. By default, the next of `sn.seed`'s stream.

    Returns:
        The `n_out·fan_in` pairs `(input, output)` in order, for the `table=` of a convolution.

    Example:
        >>> len(sn.random_table(6, 16, fan_in=2))
        32
    """
    require_sizes("random_table", n_in=n_in, n_out=n_out, fan_in=fan_in)
    if fan_in > n_in:
        raise ValueError(f"random_table: fan_in is {fan_in}, but there are only {n_in} inputs.")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(draw_key() if key is None else key)))
    in_whole_groups = n_in - n_in % fan_in
    groups: list[list[int]] = []
    while len(groups) < n_out:
        groups += rng.permutation(n_in)[:in_whole_groups].reshape(-1, fan_in).tolist()
    return sorted((source, output) for output in range(n_out) for source in groups[output])


def connected(layer: str, kernel: Array, table: Table) -> Param:
    """A sparse parameter with the entries of `kernel` that the table connects."""
    from jax.experimental.sparse import BCOO

    inputs, outputs = _checked_pairs(layer, table, kernel.shape[-2:]).T
    is_connected = np.zeros(kernel.shape, bool)
    is_connected[..., inputs, outputs] = True
    with jax.ensure_compile_time_eval():
        indices = jnp.asarray(np.argwhere(is_connected))
    return Param(BCOO((kernel[is_connected], indices), shape=kernel.shape))


def _checked_pairs(layer: str, table: Table, channels: tuple[int, ...]) -> np.ndarray:
    rows = list(table)
    are_pairs = all(np.shape(row) == (2,) for row in rows)
    if not are_pairs or np.array(rows).dtype.kind not in "iu":
        raise ValueError(f"{layer}: a table is a list of one or more (input, output) pairs of channels.")
    pairs = np.array(rows)
    has_repeats = len(np.unique(pairs, axis=0)) < len(pairs)
    if has_repeats or (pairs < 0).any() or (pairs >= channels).any():
        raise ValueError(f"{layer}: the table's pairs must be distinct, and lie within {channels} channels.")
    return pairs
