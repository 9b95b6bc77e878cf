"""Connection tables: which input channels of a convolution feed which output channels."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental.sparse import BCOO

from sennit.core.errors import require_sizes
from sennit.core.param import Param
from sennit.core.random import next_key

Table = Iterable[tuple[int, int]]


def full_table(n_in: int, n_out: int) -> list[tuple[int, int]]:
    """Every `(input, output)` pair of channels."""
    require_sizes("full_table", n_in=n_in, n_out=n_out)
    return list(itertools.product(range(n_in), range(n_out)))


def one_to_one_table(n: int) -> list[tuple[int, int]]:
    """Each channel to itself."""
    require_sizes("one_to_one_table", n=n)
    return [(channel, channel) for channel in range(n)]


def random_table(n_in: int, n_out: int, fan_in: int, *, key: jax.Array | None = None) -> list[tuple[int, int]]:
    """`fan_in` inputs for each output. Outputs take disjoint groups of inputs, reshuffled when those run out."""
    require_sizes("random_table", n_in=n_in, n_out=n_out, fan_in=fan_in)
    if fan_in > n_in:
        raise ValueError(f"random_table: fan_in is {fan_in}, but there are only {n_in} inputs.")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(next_key(key))))
    groups: list[list[int]] = []
    while len(groups) < n_out:
        groups += rng.permutation(n_in)[: n_in - n_in % fan_in].reshape(-1, fan_in).tolist()
    return sorted((source, output) for output in range(n_out) for source in groups[output])


def connected(layer: str, kernel: Any, table: Table) -> Param:
    """A sparse parameter with the entries of `kernel` that the table connects."""
    rows, channels = list(table), kernel.shape[-2:]
    if any(np.shape(row) != (2,) for row in rows) or (pairs := np.array(rows)).dtype.kind not in "iu":
        raise ValueError(f"{layer}: a table is a list of one or more (input, output) pairs of channels.")
    if (pairs < 0).any() or (pairs >= channels).any() or len(np.unique(pairs, axis=0)) < len(pairs):
        raise ValueError(f"{layer}: the table's pairs must be distinct, and lie within {channels} channels.")
    is_connected = np.zeros(kernel.shape, bool)
    is_connected[..., pairs[:, 0], pairs[:, 1]] = True
    with jax.ensure_compile_time_eval():
        indices = jax.numpy.asarray(np.argwhere(is_connected))
    return Param(BCOO((kernel[is_connected], indices), shape=kernel.shape))
