"""The terms of an autoencoder's loss. Each takes a `Pass` and returns one number."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State
from sennit.unsup.sae.passes import Pass, mean_of_sums
from sennit.unsup.sae.sparse_codes import is_plain_dense

Term: TypeAlias = Callable[[Pass], Array | float]


class Nested(Module):
    """A loss term that asks the first units to reconstruct on their own: Σⱼ misfit(d(z[:sizes[j]])).

    It orders a dictionary from general features to specific ones. This is also called a Matryoshka loss.

    Args:
        sizes: How many units each of the smaller dictionaries has, in rising order.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        require_sizes("Nested", **{f"sizes[{number}]": size for number, size in enumerate(sizes)})
        if any(first >= second for first, second in itertools.pairwise(sizes)):
            raise ValueError(f"Nested: sizes must rise, but they are {list(sizes)}.")
        self.sizes = tuple(map(int, sizes))

    def __call__(self, batch: Pass) -> Array | float:
        return sum(batch.misfit(batch.decode(batch.first_units(size))) for size in self.sizes)


class DeadUnits(Module):
    """A loss term that has dead units explain what the live ones leave: weight · ½‖d(max(dead scores, 0)) + error‖².

    Each step takes as many dead units as half the target's width, in turn, and costs next to nothing while there are
    none. It counts only in training mode, and needs a plain `Dense` encoder and decoder.

    Args:
        n_code: The number of units.
        after: A unit is dead when it has been zero for this many steps.
        weight: The term's weight. It is scaled down while there are fewer dead units than a step could take.
    """

    def __init__(self, n_code: int, *, after: int = 100, weight: float = 1 / 32) -> None:
        require_sizes("DeadUnits", n_code=n_code, after=after)
        self.idle = State(jnp.zeros(n_code), full_precision=True)
        self.turn = State(0.0, full_precision=True)
        self.after = int(after)
        self.weight = float(weight)
        self.training = False

    def __call__(self, batch: Pass) -> Array | float:
        encoder, decoder = batch.model.encoder, batch.model.decoder
        if not (is_plain_dense(encoder) and is_plain_dense(decoder)):
            raise TypeError("DeadUnits needs an encoder and a decoder that are each a Dense with no activation.")
        if not self.training:
            return 0.0
        self.idle.value = jnp.where(batch.is_active, 0, self.idle.value + 1)
        units, is_dead = self._take_turn(max(1, min(batch.target.shape[-1] // 2, self.idle.size)))
        bias = jnp.zeros(len(units)) if encoder.bias is None else encoder.bias.value[units]
        filters, atoms = encoder.weight.T.value[units], decoder.weight.value[units]
        x, error = jax.lax.stop_gradient((batch.model._centred(batch.input), batch.error))

        def misfit() -> Array:
            codes = jnp.where(is_dead[None], jax.nn.relu(x @ filters.T + bias[None]), 0)
            return mean_of_sums(jnp.square(codes @ atoms + error)).astype(error.dtype) / 2

        return self.weight * is_dead.mean() * jax.lax.cond(is_dead.any(), misfit, lambda: jnp.zeros((), error.dtype))

    def _take_turn(self, count: int) -> tuple[Array, Array]:
        """The next `count` dead units, going round, and which of them are real."""
        n_code = self.idle.size
        order = (jnp.arange(n_code) + self.turn.value.astype(jnp.int32)) % n_code
        is_dead = self.idle.value[order] >= self.after
        (places,) = jnp.nonzero(is_dead, size=count)
        units = order[places]
        self.turn.value = (units[-1] + 1).astype(jnp.float32)
        return units, jnp.arange(count) < is_dead.sum()
